import json
import zlib

import pytest
from factories import make_detections

from nbt.data.annotations import ImageAnnotation
from nbt.models.file import load_model
from nbt.models.provenance import TrainingSet


def make_image(image_id, file_name, split="test"):
    return ImageAnnotation(image_id, split, file_name, 0, 0, ("A cat.",), make_detections())


def make_legacy_set(*image_ids):
    """Build the training set of a user's model of formats 1 to 3."""
    return TrainingSet.from_packed_ids(zlib.compress(json.dumps(image_ids).encode()))


def check_overlap(training_set, annotation, expected):
    """Assert that the overlap check gives `expected`, also after fine-tuning and serialization."""
    fine_tuned = training_set.add_images([make_image("unrelated", "unrelated.jpg")])
    for variant in (training_set, TrainingSet.from_arrays(fine_tuned.to_arrays())):
        assert variant.find_overlap([annotation]) == ([annotation.id] if expected else [])


@pytest.fixture(scope="module")
def shipped_model():
    return load_model()


@pytest.mark.parametrize(
    ("training_name", "query_name", "expected"),
    [
        ("cat.jpg", "cat.jpg", True),
        ("cat.jpg", "dog.jpg", False),
        ("cat.jpg", "cat.png", False),
        ("cat.jpg", "images/cat.jpg", True),
        ("/data/images/cat.jpg", "images\\cat.jpg", True),
        ("train/1.jpg", "test/1.jpg", False),
        ("caf\u00e9.jpg", "cafe\u0301.jpg", True),
        ("val2014/COCO_val2014_000000000042.jpg", "train2017/000000000042.jpg", True),
        ("train2017/000000000042.jpg", "val2014/COCO_val2014_000000000042.jpg", True),
        ("COCO_val2014_000000000042.jpg", "42.jpg", False),
        ("train/000000000001.jpg", "test/000000000001.jpg", False),
    ],
)
@pytest.mark.parametrize("query_id", ["42", "43"])
def test_find_overlap_matches_by_file_name_not_id(training_name, query_name, expected, query_id):
    training_set = TrainingSet().add_images([make_image("42", training_name, "train")])
    check_overlap(training_set, make_image(query_id, query_name, "train"), expected)


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (make_image("9", "cat.jpg"), False),
        (make_image("9", "cat.jpg", "train"), False),
        (make_image("9", "9.jpg"), False),
        (make_image("9", "train2014/COCO_train2014_000000000009.jpg"), True),
        (make_image("1", "COCO_train2014_000000000009.jpg"), True),
        (make_image("000000000009.jpg", "000000000009.jpg"), True),
        (make_image("9", "COCO_val2014_000000391895.jpg"), False),  # a Karpathy test image
    ],
)
def test_shipped_model_overlaps_only_coco_file_names(shipped_model, annotation, expected):
    check_overlap(shipped_model.training_set, annotation, expected)


def test_shipped_model_lists_its_coco_ids_and_history(shipped_model):
    assert len(shipped_model.trained_ids()) == 76_827
    assert "9" in shipped_model.trained_ids()
    assert shipped_model.history.base.step == 5920
    assert shipped_model.history.consensus.image_count == 12_000


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (make_image("pets/cat.jpg", "pets/cat.jpg"), True),
        (make_image("5", "all/pets/cat.jpg"), True),
        (make_image("holiday", "holiday.jpg"), True),
        (make_image("5", "COCO_train2014_000000000009.jpg"), True),
        (make_image("9", "dog.jpg", "train"), True),
        (make_image("9", "dog.jpg"), False),
        (make_image("5", "dog.jpg", "train"), False),
    ],
)
def test_find_overlap_matches_the_ids_of_earlier_formats(annotation, expected):
    check_overlap(make_legacy_set("9", "holiday", "pets/cat.jpg"), annotation, expected)


def test_find_overlap_warns_of_numeric_ids_that_it_cannot_verify(caplog):
    assert make_legacy_set("9").find_overlap([make_image("9", "dog.jpg")]) == []
    assert "1 images have the numeric id of a training image" in caplog.text


def test_add_images_lists_only_public_coco_ids():
    names = ["COCO_val2014_000000000042.jpg", "000000000043.jpg", "cat.jpg", ""]
    images = [make_image(str(index), name) for index, name in enumerate(names)]
    assert make_legacy_set("holiday").add_images(images).listed_ids == {"42"}


def test_add_images_is_deterministic_and_salts_each_set_differently():
    images = [make_image("1", "cat.jpg"), make_image("2", "dog.jpg")]
    training_set = TrainingSet().add_images(images)
    assert training_set == TrainingSet().add_images(reversed(images))
    assert training_set == training_set.add_images(images)
    (cat_hashes,) = TrainingSet().add_images(images[:1]).hash_sets
    assert cat_hashes.hashes not in training_set.hash_sets[0].hashes
