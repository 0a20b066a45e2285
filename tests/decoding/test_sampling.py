"""Sampling for self-critical training, on tiny random networks."""

from collections import Counter

import pytest
import torch
from factories import ARCHS, make_batch, make_model, make_model_inputs

from nbt.decoding.sampling import sample_captions
from nbt.decoding.step import NO_REGION
from nbt.text.vocabulary import END, UNKNOWN


def sample_test_inputs(network, count, temperature=1.0, max_words=4):
    inputs = make_model_inputs()
    regions = [model_input.regions for model_input in inputs]
    return sample_captions(network, make_batch(network, *inputs), regions, count, temperature, max_words)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("temperature", [0.5, 1])
def test_sample_captions_frequencies_match_log_probs(arch, temperature):
    count = 8000
    with torch.no_grad():
        samples = sample_test_inputs(make_model("one sees", arch=arch), count, temperature, max_words=1)
    all_sequences = torch.cat([samples.tokens, samples.regions], 1)
    for image_sequences, log_probs in zip(all_sequences.split(count), samples.log_prob.split(count), strict=True):
        sequences = list(map(tuple, image_sequences.tolist()))
        probabilities = dict(zip(sequences, log_probs.exp().tolist(), strict=True))
        frequencies = {sequence: occurrences / count for sequence, occurrences in Counter(sequences).items()}
        assert frequencies == pytest.approx(probabilities, abs=0.02)
        assert sum(probabilities.values()) == pytest.approx(1, abs=0.02)


def test_sample_captions_applies_masks_and_uses_each_label_once():
    count = 200
    network = make_model()
    samples = sample_test_inputs(network, count)
    assert set(samples.tokens.flatten().tolist()).isdisjoint({UNKNOWN, *network.vocabulary.object_word_ids})
    assert torch.equal(samples.regions != NO_REGION, samples.tokens >= network.vocabulary.first_slot_id)
    assert not ((samples.tokens[:, :-1] == END) & (samples.tokens[:, 1:] != END)).any()
    for model_input, image_regions in zip(make_model_inputs(), samples.regions.split(count), strict=True):
        sampled_labels = set()
        for regions in image_regions.tolist():
            labels = [model_input.regions.labels[region] for region in regions if region != NO_REGION]
            assert len(set(labels)) == len(labels)
            sampled_labels.update(labels)
        assert sampled_labels == set(model_input.regions.labels)


def test_sample_captions_gradient_reaches_pointer_and_refinement_heads():
    network = make_model()
    sample_test_inputs(network, 20).log_prob.sum().backward()
    parameters = (network.word_vectors, network.pointer.weight, network.plurality.weight, network.name_query.weight)
    for parameter in parameters:
        assert parameter.grad.abs().sum() > 0
