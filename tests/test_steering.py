"""The steering options, with the shipped model on the example images."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from factories import EXAMPLES, LEFT, RIGHT, make_detections

from nbt import Captioner, CaptionRequest, LabelledBox, NbtError
from nbt.decoding.config import DecodeConfig
from nbt.io.boxes import BoxFile
from nbt.metrics.diagnostics import has_repetition
from nbt.text.lexicon import get_default_lexicon

CUP_BOX = (173, 20, 412, 273)
SPOON_BOX = (329, 65, 427, 329)


@pytest.fixture(scope="module")
def coffee(captioner):
    return captioner.detect(EXAMPLES / "coffee.jpg")


@pytest.fixture(scope="module")
def astronaut(captioner):
    return captioner.detect(EXAMPLES / "astronaut.jpg")


@pytest.fixture(scope="module")
def photographer(captioner):
    return captioner.detect(EXAMPLES / "photographer.jpg")


def get_labels(caption):
    return [mention.label for mention in caption.mentions]


def get_words(caption):
    return set(re.findall(r"\w+", caption.text.lower()))


def assert_same_caption(actual, expected):
    """Compare all details. A batch changes float32 rounding, which can flip the last digit of a probability."""
    actual_parts, expected_parts = (
        re.split(r"(\b0\.\d+)", json.dumps(caption.to_dict(details=True))) for caption in (actual, expected)
    )
    assert actual_parts[::2] == expected_parts[::2]
    assert list(map(float, actual_parts[1::2])) == pytest.approx(list(map(float, expected_parts[1::2])), abs=1.1e-3)


def test_mention_requires_region_by_number(captioner, astronaut):
    for region in captioner.caption(astronaut).regions[:6]:
        caption = captioner.caption(astronaut, mention=region.number)
        assert (region.box, region.score) in [(mention.boxes[0], mention.score) for mention in caption.mentions]


def test_mention_accepts_numpy_region_number(captioner, astronaut):
    caption = captioner.caption(astronaut, mention=[np.int64(2)])
    assert caption == captioner.caption(astronaut, mention=2)
    assert caption != captioner.caption(astronaut)


def test_mention_accepts_label_of_weak_detection(captioner, astronaut):
    regions = [region for region in captioner.caption(astronaut).regions if region.label != "person"]
    weakest = min(regions, key=lambda region: region.score)
    assert weakest.score < 0.4
    caption = captioner.caption(astronaut, mention=[weakest.label.upper(), "person"])
    assert {weakest.label, "person"} <= set(get_labels(caption))


def test_mention_of_undetected_label_lists_detected_labels(captioner, astronaut):
    with pytest.raises(NbtError, match=r"astronaut\.jpg: no 'zebra' was detected, only person"):
        captioner.caption(astronaut, mention="zebra")


def test_mention_uses_fine_grained_name_verbatim(captioner, astronaut):
    caption = captioner.caption(astronaut, mention=[1, "lady"])
    assert ("lady", "person") in [(mention.text, mention.label) for mention in caption.mentions]


def test_avoid_and_drop_exclude_words_and_regions(captioner, coffee):
    excluded_words = {"espresso", "spoon", "table"}
    unsteered = captioner.caption(coffee)
    assert excluded_words <= get_words(unsteered)
    steered = captioner.caption(coffee, avoid=["Espresso", "spoons", "table"], top=5)
    assert not any(excluded_words & get_words(alternative) for alternative in steered.alternatives)
    spoon_number = next(region.number for region in unsteered.regions if region.label == "spoon")
    assert "spoon" not in get_words(captioner.caption(coffee, drop=spoon_number))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mention": "cup", "avoid": "cup"}, "must be named, and is avoided"),
        ({"mention": 1, "drop": 1}, "both required and dropped"),
        ({"mention": 999}, "none is number 999"),
        ({"avoid": "cup of tea"}, "each word by itself"),
        ({"mention": ["table", "dinner table"]}, "could be the same region"),
        ({"top": 0}, "top is 0"),
        ({"boxes": [LabelledBox("yeti", (700, 0, 800, 50))]}, "outside"),
    ],
)
def test_caption_rejects_unsatisfiable_options(captioner, coffee, options, message):
    with pytest.raises(NbtError, match=message):
        captioner.caption(coffee, **options)


@pytest.mark.parametrize(
    ("labeled_boxes", "pattern"),
    [
        ([("Hourglass", CUP_BOX)], r"\ban (\w+ )*hourglass\b"),
        ([("capybara", CUP_BOX)], r"\ba (\w+ )*capybara\b"),
        ([("capybara", CUP_BOX), ("capybara", SPOON_BOX)], r"\bcapybaras\b"),
        ([("forklifts", CUP_BOX)], r"\bforklifts\b"),
        ([("<img onerror=x>", CUP_BOX)], "<img onerror=x>"),
    ],
)
def test_boxes_with_unseen_labels_get_article_and_plurality(captioner, coffee, labeled_boxes, pattern):
    network = captioner.model.network
    name_count = len(network.vocabulary.names)
    caption = captioner.caption(coffee, boxes=[LabelledBox(label, box) for label, box in labeled_boxes])
    assert re.search(pattern, caption.text.lower())
    assert {box for _, box in labeled_boxes} in [set(mention.boxes) for mention in caption.mentions]
    assert "cup" not in get_labels(caption)
    assert len(network.vocabulary.names) == len(network.name_vectors) == name_count


def test_top_returns_alternatives_with_consistent_probabilities(captioner, coffee):
    caption = captioner.caption(coffee, top=5)
    probabilities = [alternative.probability for alternative in caption.alternatives]
    assert len({alternative.text for alternative in caption.alternatives}) == 5
    assert caption.alternatives[0].text == caption.text
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1, abs=1e-3)
    assert [caption.text[slice(*word.span)] for word in caption.words] == [word.text for word in caption.words]
    slot = next(word for word in caption.words if word.text == "cup")
    assert slot.pointer >= slot.confidence >= slot.runners_up[0][1] > 0


def test_top_alternatives_give_two_people_different_names(captioner, astronaut):
    features = replace(astronaut, detections=make_detections(("person", LEFT), ("person", RIGHT)))
    for alternative in captioner.caption(features, top=30).alternatives:
        assert not has_repetition(get_default_lexicon().parse_caption(alternative.text))


def test_neutral_replaces_gendered_words(captioner, photographer):
    gendered_words = {"man", "woman", "boy", "girl", "lady", "guy", "his", "her", "he", "she"}
    assert gendered_words & get_words(captioner.caption(photographer))
    for alternative in captioner.caption(photographer, neutral=True, top=20).alternatives:
        assert not gendered_words & get_words(alternative)
        assert "person" in get_labels(alternative)


def test_caption_batch_with_mixed_options_equals_single_captions(captioner, coffee, astronaut, photographer):
    cases = [
        (photographer, {}),
        (photographer, {"neutral": True}),
        (photographer, {"avoid": "man", "top": 3}),
        (coffee, {"avoid": ["coffee", "table"], "top": 5}),
        (coffee, {"top": 8}),
        (coffee, {"drop": 1, "top": 2}),
        (coffee, {"boxes": [LabelledBox("hourglass", CUP_BOX)]}),
        (coffee, {"boxes": [LabelledBox("okapi", CUP_BOX), LabelledBox("okapi", SPOON_BOX)], "top": 2}),
        (astronaut, {"mention": "person", "neutral": True}),
        (astronaut, {"mention": "lady"}),
        (coffee, {"mention": ["spoon", "cup"]}),
    ]
    requests = [CaptionRequest(features, **options) for features, options in cases]
    error, *captions = captioner.caption_batch([CaptionRequest(coffee, mention="zebra"), *requests])
    assert isinstance(error, NbtError)
    for (features, options), caption in zip(cases, captions, strict=True):
        assert_same_caption(caption, captioner.caption(features, **options))


def test_caption_many_reports_unsatisfiable_images_and_continues(captioner, tmp_path):
    box_path = tmp_path / "boxes.json"
    box_path.write_text(json.dumps({"cat.jpg": [{"label": "spoon", "box": [0, 0, 90, 90]}]}))
    errors = []
    captions = list(captioner.caption_many(EXAMPLES, errors.append, mention="spoon", boxes=box_path))
    assert [caption.image for caption in captions] == [str(EXAMPLES / "cat.jpg"), str(EXAMPLES / "coffee.jpg")]
    assert all("spoon" in get_labels(caption) for caption in captions)
    assert len(errors) == 2


def test_caption_many_reports_outside_box_and_empty_search_and_continues(captioner, tmp_path):
    boxes_by_image = {
        "astronaut.jpg": [{"label": "dog", "box": [5000, 0, 6000, 90]}],
        "cat.jpg": [{"label": label, "box": [0, 0, 90, 90]} for label in ("dog", "cup", "bird")],
        "coffee.jpg": [{"label": "cup", "box": CUP_BOX}],
    }
    box_path = tmp_path / "boxes.json"
    box_path.write_text(json.dumps(boxes_by_image))
    two_word_captioner = Captioner(captioner.model, captioner.extractor, DecodeConfig(max_words=2))
    paths = [EXAMPLES / name for name in boxes_by_image]
    errors = []

    (caption,) = two_word_captioner.caption_many(paths, errors.append, boxes=BoxFile(box_path))

    assert get_labels(caption) == ["cup"]
    assert len(errors) == 2
    assert re.search(r"astronaut\.jpg: .*outside", str(errors[0]))
    assert re.search(r"cat\.jpg: beam search found no caption", str(errors[1]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_steering_on_gpu_equals_cpu(captioner, coffee):
    options = {"boxes": [LabelledBox("hourglass", CUP_BOX)], "mention": "spoon", "neutral": True, "top": 3}
    assert Captioner.load(device="cuda").caption(coffee, **options).text == captioner.caption(coffee, **options).text
