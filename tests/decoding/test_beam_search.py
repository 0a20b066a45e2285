"""Beam search and its logits processors, on tiny random networks."""

import math
from itertools import islice
from typing import NamedTuple

import pytest
import torch
from factories import ARCHS, LEFT, RIGHT, make_batch, make_detections, make_embedding, make_model, make_model_inputs

from nbt.data.regions import ModelInput
from nbt.decoding.beam_search import SearchSettings, run_beam_search
from nbt.decoding.constraint_tensors import build_constraint_tensors
from nbt.decoding.constraints import RegionConstraint, SearchSpace
from nbt.decoding.grammar import build_grammar_tables
from nbt.decoding.logits_processors import ConstraintPositionProcessor
from nbt.decoding.request import TopDetectionConstraints
from nbt.decoding.step import NO_REGION
from nbt.metrics.diagnostics import has_repetition
from nbt.text.vocabulary import END, UNKNOWN

DEFAULT_SETTINGS = SearchSettings(beam_width=3, max_words=20, word_bonus=0.6)
EXHAUSTIVE_SETTINGS = SearchSettings(beam_width=100, max_words=3, word_bonus=0)
DOG_AND_CAT = ModelInput(make_detections(("dog", LEFT), ("cat", RIGHT)), make_embedding())
EMPTY_INPUT = ModelInput(make_detections(), None)


class ScoredSequence(NamedTuple):
    score: float
    tokens: list[int]
    regions: list[int]


def search_top(network, inputs, settings=DEFAULT_SETTINGS, top=1, constraint_count=0, ground_objects=True):
    """Return the `top` best sequences of each input, whose `constraint_count` best labels are required."""
    spaces = []
    for model_input in inputs:
        groups = TopDetectionConstraints(constraint_count).select_region_groups(model_input.regions)
        spaces.append(SearchSpace(model_input.regions, tuple(map(RegionConstraint, groups))))
    constraints = build_constraint_tensors(network, spaces, ground_objects)
    grammar = build_grammar_tables(network.vocabulary, network.device)
    results = run_beam_search(
        network, make_batch(network, *inputs), constraints, grammar, settings, [top] * len(inputs)
    )
    return [list(map(convert_hypothesis, islice(hypotheses, top))) for hypotheses in results]


def search_best(*arguments, **options):
    return [sequences[0] for sequences in search_top(*arguments, **options)]


def convert_hypothesis(hypothesis):
    return ScoredSequence(hypothesis.score, hypothesis.tokens, [step.region for step in hypothesis.steps])


def assert_same_sequence(actual, expected):
    assert actual == (pytest.approx(expected.score, abs=1e-4), expected.tokens, expected.regions)


@torch.no_grad()
def make_low_entropy_network(text, seed, arch="nbt"):
    """Build a random network with peaked distributions, which rarely ends a caption at once."""
    network = make_model(text, seed, arch)
    network.word_vectors *= 4
    if network.has_pointer:
        network.pointer.weight *= 4
    return network


@torch.no_grad()
def set_word_bias(network, word_id, bias):
    network.word_bias[word_id] = bias


def set_pointer_logits(monkeypatch, network, logits):
    def get_logits(queries, *_):
        return torch.tensor(logits).expand(len(queries), 1, len(logits))

    monkeypatch.setattr(network.pointer, "forward", get_logits)


@torch.no_grad()
def iterate_all_sequences(network, model_input, settings, ground_objects=True):
    """Yield every legal sequence. Each prefix is scored from the start, so no decoder state is reused."""
    vocabulary = network.vocabulary
    labels = model_input.regions.labels
    encoder_output = network.encode(make_batch(network, model_input))
    allowed_words = set(range(len(vocabulary.words))) - {END, UNKNOWN}
    if ground_objects:
        allowed_words -= set(vocabulary.object_word_ids)

    def extend_prefix(score, tokens, regions):
        decoded = network(encoder_output, torch.tensor([[END, *tokens]]), network.init_state(encoder_output))
        hidden = decoded.output[:, -1]
        used_labels = {labels[region] for region in regions if region != NO_REGION}
        free_regions = [region for region, label in enumerate(labels) if label not in used_labels]
        pointer_logits = decoded.pointer[0, -1, [0, *(1 + region for region in free_regions)]]
        sentinel_log_prob, *region_log_probs = pointer_logits.log_softmax(0).tolist()
        word_log_probs = (sentinel_log_prob + network.compute_word_log_probs(hidden[0])).tolist()

        if tokens and word_log_probs[END] >= math.log(0.01):
            yield ScoredSequence(score + word_log_probs[END], tokens, regions)
        if len(tokens) == settings.max_words:
            return
        score += settings.word_bonus
        for word in allowed_words - set(tokens):
            yield from extend_prefix(score + word_log_probs[word], [*tokens, word], [*regions, NO_REGION])
        for region, log_prob in zip(free_regions, region_log_probs, strict=True):
            region_features = encoder_output.regions[:, region]
            plurality, names = network.refine_slots(hidden, region_features, encoder_output.label_ids[:, region])
            token = vocabulary.encode_slots(int(names.argmax()), int(plurality.argmax()))
            yield from extend_prefix(score + log_prob, [*tokens, token], [*regions, region])

    yield from extend_prefix(0.0, [], [])


@pytest.mark.parametrize(("word_bonus", "ground_objects"), [(0, True), (2.5, True), (2.5, False)])
def test_beam_search_with_wide_beam_equals_exhaustive_search(word_bonus, ground_objects):
    settings = EXHAUSTIVE_SETTINGS._replace(word_bonus=word_bonus)
    region_patterns = set()
    for seed in range(8):
        network = make_low_entropy_network("one sees dog", seed)
        expected = max(iterate_all_sequences(network, DOG_AND_CAT, settings, ground_objects))
        (actual,) = search_best(network, [DOG_AND_CAT], settings, ground_objects=ground_objects)
        assert_same_sequence(actual, expected)
        region_patterns.add(tuple(expected.regions))
    assert len(region_patterns) > 2


@pytest.mark.parametrize("constraint_count", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_beam_search_with_constraints_equals_exhaustive_search(constraint_count, seed, monkeypatch):
    monkeypatch.setattr(ConstraintPositionProcessor, "process_step", lambda *_: None)
    network = make_low_entropy_network("one sees", seed)
    inputs = make_model_inputs()
    results = search_best(network, inputs, EXHAUSTIVE_SETTINGS, constraint_count=constraint_count)
    for model_input, actual in zip(inputs, results, strict=True):
        labels = model_input.regions.labels
        required_labels = set(list(dict.fromkeys(labels))[:constraint_count])
        satisfying_sequences = []
        for sequence in iterate_all_sequences(network, model_input, EXHAUSTIVE_SETTINGS):
            if required_labels <= {labels[region] for region in sequence.regions if region != NO_REGION}:
                satisfying_sequences.append(sequence)
        assert_same_sequence(actual, max(satisfying_sequences))


@pytest.mark.parametrize("seed", range(3))
def test_beam_search_returns_best_distinct_sequences(seed):
    network = make_low_entropy_network("one sees", seed)
    model_input = make_model_inputs()[0]
    best_scores = {}
    for sequence in sorted(iterate_all_sequences(network, model_input, EXHAUSTIVE_SETTINGS), reverse=True):
        best_scores.setdefault(tuple(sequence.tokens), sequence.score)
    (sequences,) = search_top(network, [model_input], EXHAUSTIVE_SETTINGS, top=5)
    actual = {tuple(sequence.tokens): sequence.score for sequence in sequences}
    assert actual == pytest.approx(dict(islice(best_scores.items(), 5)), abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("beam_width", [1, 3])
@pytest.mark.parametrize("arch", ARCHS)
def test_beam_search_on_batch_equals_single_searches(seed, beam_width, arch):
    network = make_low_entropy_network("a dog sees one big cat", seed, arch)
    settings = SearchSettings(beam_width, max_words=8, word_bonus=1)
    inputs = make_model_inputs()
    for model_input, actual in zip(inputs, search_best(network, inputs, settings), strict=True):
        (expected,) = search_best(network, [model_input], settings)
        assert_same_sequence(actual, expected)


def test_mask_processor_allows_each_label_once(monkeypatch):
    network = make_model()
    set_pointer_logits(monkeypatch, network, [0.0, 40, 30, 20])
    (sequence,) = search_best(network, make_model_inputs()[:1])
    assert [region for region in sequence.regions if region != NO_REGION] == [0, 1]


@pytest.mark.parametrize("preferred_word", ["<unknown>", "dog", "a"])
def test_beam_search_excludes_unknown_word_ungrounded_object_and_final_article(preferred_word):
    network = make_model()
    word_ids = network.vocabulary.word_ids
    set_word_bias(network, word_ids[preferred_word], 20)
    (sequence,) = search_best(network, [ModelInput(make_detections(), make_embedding())])
    assert not {UNKNOWN, word_ids["dog"]} & set(sequence.tokens)
    assert sequence.tokens[-1] != word_ids["a"]


def test_mask_processor_allows_object_words_without_ground_objects():
    network = make_model()
    dog = network.vocabulary.word_ids["dog"]
    set_word_bias(network, dog, 20)
    (sequence,) = search_best(network, [EMPTY_INPUT], ground_objects=False)
    assert dog in sequence.tokens


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("seed", range(4))
def test_repetition_penalties_prevent_repeated_words_and_trigrams(arch, seed):
    network = make_low_entropy_network("a red and white shirt near big trees", seed, arch)
    settings = SearchSettings(beam_width=3, max_words=12, word_bonus=4)
    captions = []
    for sequences in search_top(network, make_model_inputs(), settings, top=3):
        captions += [list(map(network.vocabulary.get_token, sequence.tokens)) for sequence in sequences]
    assert max(map(len, captions)) > 5
    assert not any(map(has_repetition, captions))


def test_end_penalty_prevents_ending_at_low_end_probability(monkeypatch):
    network = make_model("red one sees")
    red = network.vocabulary.word_ids["red"]
    end_probs = iter([0.005, 0.005, 0.005, 0.02])

    def compute_word_log_probs(hidden):
        probs = torch.full((len(hidden), len(network.vocabulary.words)), 1e-9)
        probs[:, red] = 0.01
        probs[:, END] = next(end_probs, 0)
        return probs.log()

    monkeypatch.setattr(network, "compute_word_log_probs", compute_word_log_probs)
    (sequence,) = search_best(network, [EMPTY_INPUT])
    assert sequence.tokens == [red] * 3


def test_constraint_position_penalty_separates_required_slots(monkeypatch):
    network = make_model()
    set_pointer_logits(monkeypatch, network, [0.0, 9, 9])
    (unconstrained,) = search_best(network, [DOG_AND_CAT])
    assert unconstrained.regions[:2] in ([0, 1], [1, 0])

    set_word_bias(network, END, -9)
    (constrained,) = search_best(network, [DOG_AND_CAT], constraint_count=2)
    assert abs(constrained.regions.index(0) - constrained.regions.index(1)) > 1
