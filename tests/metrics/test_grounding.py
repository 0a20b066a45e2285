from dataclasses import replace

import pytest
from factories import LEFT, RIGHT, TOP, make_annotation, make_detections

from nbt import Caption, Mention
from nbt.data.annotations import Phrase
from nbt.metrics.grounding import compute_box_accuracy, compute_category_f1, compute_phrase_f1, match_caption_boxes
from nbt.text.lexicon import Lexicon, get_default_lexicon

LEXICON = get_default_lexicon()


def make_caption(*mentions):
    """Each mention is (label, box, ...), in an image of one pixel."""
    mentions = tuple(Mention(label, (0, 0), label, False, 1, tuple(boxes)) for label, *boxes in mentions)
    return Caption(None, 1, 1, "", "", mentions)


def make_record(reference, *labeled_boxes):
    return replace(make_annotation("1", reference), ground_truth=make_detections(*labeled_boxes))


def get_values(metrics):
    return [metric.value for metric in metrics.values()]


def test_box_accuracy_matches_worked_example():
    captions = [make_caption(("dog", LEFT, RIGHT, TOP), ("cat", LEFT)), make_caption(("cat", TOP))]
    ground_truths = [make_detections(("dog", LEFT), ("cat", RIGHT), ("dog", TOP)), make_detections(("cat", TOP))]
    assert get_values(compute_box_accuracy(captions, ground_truths)) == pytest.approx([3 / 2, 200 / 3, 50, 60])


def test_match_caption_boxes_uses_given_lexicon():
    caption = make_caption(("doggo", LEFT))
    ground_truth = make_detections(("dog", LEFT))
    assert match_caption_boxes(caption, ground_truth) == [False]
    assert match_caption_boxes(caption, ground_truth, Lexicon({"dog": ["dog", "doggo"]})) == [True]


def test_category_f1_matches_worked_example():
    records = [
        make_record("A dog and a cat near a horse.", ("dog", LEFT), ("cat", RIGHT)),
        make_record("A dog.", ("dog", LEFT), ("cat", RIGHT)),
        make_record("A cat.", ("cat", RIGHT)),
    ]
    captions = [
        make_caption(("dog", LEFT), ("horse", TOP)),  # A hit, a missed cat, and a horse that has no ground-truth box.
        make_caption(("dog", TOP), ("cat", RIGHT)),  # A wrong box, and a cat that the reference does not mention.
        make_caption(("cat", RIGHT)),
    ]
    # Means over dog and cat. Precision equals recall here, so both equal F1.
    f1_all = 100 * (1 / 2 + 1 / 2) / 2
    f1_loc = 100 * (1 / 2 + 1) / 2
    assert get_values(compute_category_f1(captions, records, LEXICON.find_object_mentions)) == pytest.approx(
        [f1_all, f1_loc]
    )


def test_category_f1_counts_unpredicted_class_as_zero():
    records = [make_record("A dog and a cat.", ("dog", LEFT), ("cat", RIGHT))]
    assert get_values(compute_category_f1([make_caption(("dog", LEFT))], records, LEXICON.find_object_mentions)) == [
        50,
        50,
    ]


def test_phrase_f1_uses_boxes_of_each_phrase():
    record = make_record("dogs and hats", ("dog", LEFT), ("dog", RIGHT), ("hat", TOP))
    record = replace(record, phrases=(Phrase(0, 0, 4, (0,)), Phrase(0, 9, 13, (2,))))
    captions = [make_caption(("dog", RIGHT), ("hat", TOP))]
    assert get_values(compute_phrase_f1(captions, [record], {"dog", "hat"})) == [50, 50]
    assert get_values(compute_phrase_f1(captions, [record], {"hat"})) == [100, 100]
