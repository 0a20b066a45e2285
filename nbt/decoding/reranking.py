"""Minimum Bayes risk reranking of a search's hypotheses by their expected CIDEr."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbt.decoding.constraints import SearchSpace
from nbt.decoding.detokenization import decode_text
from nbt.decoding.hypotheses import Hypothesis
from nbt.decoding.step import NO_REGION
from nbt.postprocessing.consensus import HALLUCINATION_PENALTY, ConsensusReranker
from nbt.text.vocabulary import Vocabulary

_HALLUCINATION_CIDER_PENALTY = 100 * HALLUCINATION_PENALTY  # One unit of the training reward is 100 CIDEr points.
_TOTAL_REFERENCE_WEIGHT = 0.04  # The hypotheses are also pseudo-references, with this weight in total.
_REFERENCE_TEMPERATURE = 2  # of the softmax over scores that divides that weight


def rerank_hypotheses(
    hypotheses: Sequence[Hypothesis],
    space: SearchSpace,
    global_embedding: np.ndarray,
    reranker: ConsensusReranker,
    vocabulary: Vocabulary,
) -> list[Hypothesis]:
    """Add each hypothesis's weighted utility to its score, and sort by the new scores.

    Hypotheses that finished after the top-1 stopping step get zero reference weight, and their scores are capped at
    the best earlier score. The first result therefore does not depend on `top`.

    Args:
        hypotheses: All hypotheses of one request.
        space: The request's search space.
        global_embedding: The image's embedding [C].
        reranker: The estimator of expected CIDEr.
        vocabulary: The vocabulary that defines the hypotheses' tokens.
    """
    if len(hypotheses) < 2:
        return list(hypotheses)
    sentences = [decode_text(vocabulary, hypothesis.tokens).split() for hypothesis in hypotheses]
    scores = np.array([hypothesis.score for hypothesis in hypotheses])
    is_late = np.array([hypothesis.is_late for hypothesis in hypotheses])

    reference_weights = _compute_reference_weights(scores, is_late)
    regions = replace(space.regions, labels=tuple(map(vocabulary.get_category, space.regions.labels)))
    expected_cider = reranker.estimate_cider(global_embedding, regions, sentences, reference_weights)
    penalties = _HALLUCINATION_CIDER_PENALTY * _estimate_hallucination_counts(hypotheses, space)
    scores = scores + reranker.weight * (expected_cider - penalties)
    if not is_late.all():
        scores = scores.clip(max=scores[~is_late].max())
    return [hypotheses[index]._replace(score=float(scores[index])) for index in np.lexsort((is_late, -scores))]


def _compute_reference_weights(scores: np.ndarray, is_late: np.ndarray) -> np.ndarray:
    """Return the weight of each hypothesis as a pseudo-reference."""
    weights = np.where(is_late, 0, np.exp((scores - scores.max()) / _REFERENCE_TEMPERATURE))
    return np.asarray(_TOTAL_REFERENCE_WEIGHT * weights / (weights.sum() or 1))


def _estimate_hallucination_counts(hypotheses: Sequence[Hypothesis], space: SearchSpace) -> np.ndarray:
    """Sum `1 - score / max_score` over each hypothesis's regions. The ratio removes the detector's score scale."""
    scores = space.input_regions.scores
    error_probs = 1 - scores / scores.max(initial=1e-6)
    counts = []
    for hypothesis in hypotheses:
        counts.append(sum(error_probs[step.region] for step in hypothesis.steps if step.region != NO_REGION))
    return np.array(counts)
