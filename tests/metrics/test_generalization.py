import numpy as np
import pytest
from factories import make_annotation

from nbt.metrics.generalization import (
    compute_compositional_accuracy,
    compute_object_f1,
    find_novel_pairs,
    has_object_mention,
)
from nbt.text.lexicon import get_default_lexicon

LEXICON = get_default_lexicon()


def test_compositional_accuracy_matches_worked_example():
    training_records = [
        make_annotation("0", "A dog and a cat.", "dog", "cat"),
        make_annotation("1", "A cat on a horse.", "cat"),
    ]
    records = [
        make_annotation("2", "A cat on a horse.", "cat", "horse"),  # Novel: the horse in training has no box.
        make_annotation("3", "A bicycle and a motorcycle.", "bicycle", "motorcycle"),
        make_annotation("4", "A dog and a cat.", "dog", "cat"),
    ]
    novel_pairs = find_novel_pairs(records, training_records, LEXICON)
    assert novel_pairs == [{("cat", "horse")}, {("bicycle", "motorcycle")}, set()]
    captions = ["Ponies and a kitten.", "A bike.", "A dog and a cat."]
    metric = compute_compositional_accuracy(captions, novel_pairs, LEXICON)
    assert metric.value == 50
    assert metric.image_count == 2


def test_object_f1_matches_worked_example():
    captions = ["A Sofa.", "couches!", "A futon", "A dog", "A couch"]
    predicted = [has_object_mention(caption, "couch", LEXICON) for caption in captions]
    precision = 2 / 3
    recall = 2 / 4
    metric = compute_object_f1(predicted, np.array([True, True, True, True, False]))
    assert metric.value == pytest.approx(200 * precision * recall / (precision + recall))
    assert np.isnan(compute_object_f1(predicted, np.zeros(5, bool)).value)


def test_has_object_mention_uses_lexicon_without_published_list():
    assert has_object_mention("Two puppies", "dog", LEXICON)
    assert not has_object_mention("A hot dog", "dog", LEXICON)
