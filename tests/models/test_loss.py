import math

import numpy as np
import pytest
import torch
from factories import (
    LEFT,
    LEXICON,
    RIGHT,
    TOP,
    make_batch,
    make_detections,
    make_embedding,
    make_model,
    make_model_inputs,
)
from torch.nn import functional as F

from nbt.data.regions import ModelInput
from nbt.data.targets import collate_targets, encode_target, ground_by_label
from nbt.models.loss import compute_caption_loss, compute_word_loss


def compute_loss(network, samples, **options):
    """Return the loss of (model input, caption) `samples`, with each input's regions as its ground truth."""
    targets = []
    for model_input, caption in samples:
        regions = model_input.regions
        (grounded,) = ground_by_label([caption], regions, regions, LEXICON, LEXICON.categories)
        targets.append(encode_target(grounded, regions.labels, network.vocabulary))
    batch = make_batch(network, *(model_input for model_input, _ in samples))
    return compute_caption_loss(network, batch, collate_targets(targets, batch.valid_mask.shape[1]), **options).item()


def compute_expected_loss(step_probabilities):
    return pytest.approx(-np.log(step_probabilities).mean())


@pytest.fixture
def constant_network():
    """A network with a uniform pointer, uniform names, P(plural) = 3/4, P("a") = 1/2, and 1/12 for each other word."""
    network = make_model("a dog sees one cat")
    assert len(network.vocabulary.words) == 7
    with torch.no_grad():
        for layer in (network.word_query, network.plurality, network.name_query):
            layer.weight.zero_()
            layer.bias.zero_()
        network.pointer.weight.zero_()
        network.word_bias[network.vocabulary.word_ids["a"]] = math.log(6)
        network.plurality.bias[1] = math.log(3)
    return network


def test_caption_loss_matches_the_closed_form(constant_network):
    model_input = ModelInput(make_detections(("dog", LEFT), ("dog", RIGHT)), make_embedding())
    step_probabilities = [
        1 / 3 * 1 / 2,  # "a": the sentinel among two regions, then the word
        (1 / 3 + 1 / 3) / 2 * 1 / 4 * 1 / 2,  # "puppy": the mean over both dogs, singular, one of two names
        1 / 2 * 1 / 12,  # "sees": one dog is used
        1 / 2 * 1 / 12,  # "cat" has no region, so it is a text word
        1 / 2 * 3 / 4 * 1 / 2,  # "dogs": the unused dog, plural, one of two names
        1 * 1 / 12,  # END: only the sentinel remains
    ]
    loss = compute_loss(constant_network, [(model_input, "a puppy sees cat dogs")])
    assert loss == compute_expected_loss(step_probabilities)


def test_caption_loss_reuses_the_region_of_a_repeated_mention(constant_network):
    model_input = ModelInput(make_detections(("cat", TOP)), None)
    loss = compute_loss(constant_network, [(model_input, "cat cat")])
    assert loss == compute_expected_loss([1 / 2 * 1 / 4, 1 / 2 * 1 / 4, 1 / 12])


def test_caption_loss_smooths_labels_over_the_words(constant_network):
    target_log_prob = (math.log(1 / 2) + math.log(1 / 12)) / 2
    uniform_log_prob = (math.log(1 / 2) + 6 * math.log(1 / 12)) / 7
    loss = compute_loss(constant_network, [(ModelInput(make_detections(), None), "a")], label_smoothing=0.1)
    assert loss == pytest.approx(-(0.9 * target_log_prob + 0.1 * uniform_log_prob))


def test_word_loss_matches_torch_cross_entropy():
    network = make_model("a dog sees one cat")
    torch.nn.init.normal_(network.word_bias)
    output = torch.randn(5, network.config.hidden)
    word_ids = torch.arange(5)
    expected = F.cross_entropy(network.compute_word_log_probs(output), word_ids, reduction="none", label_smoothing=0.3)
    torch.testing.assert_close(compute_word_loss(network, output, word_ids, 0.3), expected)


def test_caption_loss_averages_probabilities_not_log_probabilities(constant_network, monkeypatch):
    pointer_probabilities = torch.tensor([[[0.2, 0.7, 0.1], [0.5, 0.4, 0.1]]])
    monkeypatch.setattr(constant_network.pointer, "forward", lambda *_: pointer_probabilities.log())
    model_input = ModelInput(make_detections(("cat", LEFT), ("cat", RIGHT)), None)
    step_probabilities = [(0.7 + 0.1) / 2 * 1 / 4, 0.5 / (0.5 + 0.1) * 1 / 12]  # The more probable cat is used.
    assert compute_loss(constant_network, [(model_input, "cat")]) == compute_expected_loss(step_probabilities)


def test_caption_loss_ignores_padding():
    network = make_model()
    captions = ["a dog sees one cat", "cats", "a dog", "a puppy sees"]
    samples = list(zip(make_model_inputs(), captions, strict=True))
    step_counts = [len(caption.split()) + 1 for caption in captions]
    expected = np.average([compute_loss(network, [sample]) for sample in samples], weights=step_counts)
    assert compute_loss(network, samples) == pytest.approx(expected, rel=1e-5)
