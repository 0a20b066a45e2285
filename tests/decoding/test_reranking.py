"""Reranking, with a reranker whose expected CIDEr is fixed for each one-word caption."""

from dataclasses import replace
from unittest.mock import create_autospec

import numpy as np
from factories import LEFT, make_detections, make_embedding, make_model

from nbt.decoding.constraints import SearchSpace
from nbt.decoding.hypotheses import DecodedStep, Hypothesis
from nbt.decoding.reranking import rerank_hypotheses
from nbt.decoding.step import NO_REGION
from nbt.postprocessing.consensus import ConsensusReranker

SPACE = SearchSpace(make_detections(("dog", LEFT), ("cat", LEFT), scores=[0.5, 0.25]))
REGION_INDICES = {"dog": 0, "cat": 1}


def rerank_words(scores, expected_cider, late_words=(), space=SPACE):
    """Rerank one-word hypotheses. `scores` and `expected_cider` map each word to a number."""
    vocabulary = make_model().vocabulary
    hypotheses = []
    for word, score in scores.items():
        step = DecodedStep(vocabulary.word_ids[word], REGION_INDICES.get(word, NO_REGION), 1, 1, [], [])
        hypotheses.append(Hypothesis([step], score, is_late=word in late_words))

    def estimate_cider(_embedding, _regions, sentences, _reference_weights):
        return np.array([expected_cider[word] for (word,) in sentences])

    reranker = create_autospec(ConsensusReranker, instance=True)
    reranker.weight = 0.5
    reranker.estimate_cider.side_effect = estimate_cider
    reranked = rerank_hypotheses(hypotheses, space, make_embedding().global_embedding, reranker, vocabulary)
    return [(vocabulary.words[hypothesis.tokens[0]], hypothesis.score) for hypothesis in reranked]


def test_rerank_hypotheses_adds_weighted_expected_cider():
    reranked = rerank_words({"a": -1, "sees": -2, "one": -3}, {"a": 0, "sees": 6, "one": 2})
    assert reranked == [("sees", 1), ("a", -1), ("one", -2)]


def test_rerank_hypotheses_ranks_late_hypothesis_at_most_second():
    reranked = rerank_words({"one": -0.5, "a": -1, "sees": -2}, {"a": 0, "sees": 0, "one": 20}, late_words={"one"})
    assert reranked == [("a", -1), ("one", -1), ("sees", -2)]


def test_rerank_hypotheses_penalizes_weak_detection_unless_user_confirmed():
    scores = {"cat": -1, "dog": -2}
    expected_cider = {"cat": 0, "dog": 0}
    assert rerank_words(scores, expected_cider) == [("dog", -2), ("cat", -38.5)]
    confirmed_space = replace(SPACE, user_confirmed_indices=(0, 1))
    assert rerank_words(scores, expected_cider, space=confirmed_space) == list(scores.items())
