from dataclasses import replace

import pytest
from factories import LEFT, LEXICON, RIGHT, TOP, make_annotation, make_detections, make_model

from nbt.data.annotations import Phrase
from nbt.data.targets import PADDING, collate_targets, encode_target, ground_by_label, ground_by_phrase
from nbt.text.vocabulary import END, UNKNOWN

DETECTABLE_LABELS = {"dog", "cat"}


def make_phrase_annotation(caption, ground_truth, box_indices_by_head):
    phrases = []
    for head, box_indices in box_indices_by_head.items():
        start = caption.index(head)
        phrases.append(Phrase(0, start, start + len(head), box_indices))
    return replace(make_annotation("1", caption), ground_truth=ground_truth, phrases=tuple(phrases))


def test_ground_by_label_requires_the_same_label_and_iou_over_half():
    ground_truth = make_detections(("dog", (0, 0, 0.5, 1)), ("cat", RIGHT))
    regions = make_detections(
        ("dog", (0, 0, 0.5, 0.55)), ("dog", (0, 0, 0.5, 0.5)), ("dog", RIGHT), ("dog", (0, 0, 0.5, 1))
    )
    vocabulary = make_model().vocabulary
    captions = ground_by_label(["puppies chase cat", "cat"], regions, ground_truth, LEXICON, DETECTABLE_LABELS)
    targets = collate_targets([encode_target(caption, regions.labels, vocabulary) for caption in captions], 4)
    assert targets.tokens.tolist() == [
        [vocabulary.get_slot_id("puppy", True), UNKNOWN, vocabulary.word_ids["cat"], END],
        [vocabulary.word_ids["cat"], END, PADDING, PADDING],
    ]
    assert targets.positive_mask.nonzero().tolist() == [[0, 0, 0], [0, 0, 3]]


def test_ground_by_label_accepts_any_region_for_an_undetectable_label():
    lexicon = LEXICON.merge_categories({"capybara": ["capybara"]})
    regions = make_detections(("cat", RIGHT), ("dog", LEFT))
    ground_truth = make_detections(("capybara", LEFT))
    (caption,) = ground_by_label(["two capybaras"], regions, ground_truth, lexicon, DETECTABLE_LABELS)
    assert caption.regions == {1: [1]}


def test_ground_by_phrase_uses_the_phrase_boxes_and_ignores_labels():
    ground_truth = make_detections(("dog", LEFT), ("puppy", RIGHT), ("hat", TOP))
    box_indices = {"dog": (0,), "puppy": (1,), "hats": (2,)}
    annotation = make_phrase_annotation("A dog , and the puppy 's hats .", ground_truth, box_indices)
    regions = make_detections(("dog", RIGHT), ("cat", TOP), ("cat", LEFT), ("dog", LEFT))
    ((tokens, regions_by_step),) = ground_by_phrase(annotation, regions, LEXICON)
    actual = {(tokens[step].name, tokens[step].plural): indices for step, indices in regions_by_step.items()}
    assert actual == {("dog", False): [2, 3], ("puppy", False): [0], ("hat", True): [1]}


@pytest.mark.parametrize(
    ("text", "heads", "expected_slot_steps"), [("dog in coat", ["dog", "coat"], [0]), ("a coat", ["coat"], [1])]
)
def test_encode_target_does_not_reuse_a_region_for_a_slot_optional_name(text, heads, expected_slot_steps):
    vocabulary = make_model("a dog in coat").vocabulary.add_names([("dog", "coat")])
    regions = make_detections(("dog", LEFT))
    annotation = make_phrase_annotation(text, regions, dict.fromkeys(heads, (0,)))
    (caption,) = ground_by_phrase(annotation, regions, LEXICON)
    assert encode_target(caption, regions.labels, vocabulary).positive_pairs[:, 0].tolist() == expected_slot_steps
