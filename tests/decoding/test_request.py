"""Validation and normalization of request options."""

import itertools

import numpy as np
import pytest
import torch
from factories import LEFT, RIGHT, make_detections

from nbt import CaptionRequest, LabelledBox, NbtError
from nbt.decoding.request import DetectionThreshold, TopDetectionConstraints
from nbt.structures import ImageFeatures

FEATURES = ImageFeatures(100, 100, make_detections(("dog", LEFT), ("cat", RIGHT)), None)
BOX = LabelledBox("dog", (1, 2, 30, 40))


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("mention", [np.int64(2)], (2,)),
        ("mention", np.uint8(2), (2,)),
        ("mention", np.array(2), (2,)),
        ("mention", np.array([1, 2]), (1, 2)),
        ("mention", torch.tensor([1, 2]), (1, 2)),
        ("mention", np.array(["dog", "cat"]), ("dog", "cat")),
        ("mention", np.str_("dog"), ("dog",)),
        ("mention", None, ()),
        ("drop", np.array([2]), (2,)),
        ("drop", range(1, 3), (1, 2)),
        ("avoid", np.array(["red"]), ("red",)),
        ("boxes", BOX, (BOX,)),
        ("boxes", np.array([BOX, BOX]), (BOX, BOX)),
        ("top", np.int32(3), 3),
        ("neutral", np.True_, True),
    ],
)
def test_request_converts_option_to_builtin_types(name, value, expected):
    actual = getattr(CaptionRequest(FEATURES, **{name: value}), name)
    assert repr(actual) == repr(expected)  # NumPy values compare equal to built-in ones, but have another repr.


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mention", 2.0),
        ("mention", True),
        ("mention", [None]),
        ("mention", b"dog"),
        ("mention", {"dog": 1}),
        ("mention", np.array([True, False])),
        ("mention", np.array([[1, 2]])),
        ("drop", "2"),
        ("drop", np.array([1.5])),
        ("avoid", 3),
        ("avoid", "x" * 201),
        ("boxes", np.zeros((2, 4))),
        ("boxes", [{"label": "dog", "box": [1, 2, 3, 4]}]),
        ("boxes", "boxes.json"),
        ("top", "3"),
        ("top", 2.5),
        ("top", np.array([1, 2])),
        ("top", 101),
        ("neutral", "false"),
        ("neutral", np.array([True, False])),
    ],
)
def test_request_rejects_invalid_option(name, value):
    with pytest.raises(NbtError, match=rf"{name} is .*; expected"):
        CaptionRequest(FEATURES, **{name: value})


@pytest.mark.parametrize(("name", "item"), [("mention", "dog"), ("drop", 1), ("avoid", "red")])
def test_request_rejects_unbounded_list(name, item):
    with pytest.raises(NbtError, match=f"{name} has more than the limit"):
        CaptionRequest(FEATURES, **{name: itertools.repeat(item)})


def test_request_rejects_path_as_features():
    with pytest.raises(NbtError, match=r"features is 'cat\.jpg'.*Captioner\.detect"):
        CaptionRequest("cat.jpg")


@pytest.mark.parametrize("corners", [np.array([1, 2, 30, 40]), torch.tensor([1.0, 2, 30, 40]), [1, 2, np.int8(30), 40]])
def test_labelled_box_converts_arrays_to_floats(corners):
    assert repr(LabelledBox("dog", corners, np.float32(1))) == repr(BOX)


@pytest.mark.parametrize("corners", ["1234", ["1", "2", "3", "4"], {1, 2, 3, 4}, np.ones((4, 4)), None, (1, 2, 3)])
def test_labelled_box_rejects_invalid_corners(corners):
    with pytest.raises(ValueError, match="not four numbers"):
        LabelledBox("dog", corners)


@pytest.mark.parametrize("score", ["0.5", None, float("nan"), 1.5])
def test_labelled_box_rejects_invalid_score(score):
    with pytest.raises(ValueError, match="expected a number from 0 to 1"):
        LabelledBox("dog", (1, 2, 3, 4), score)


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        ({}, [(0,), (1,)]),
        ({"cat": DetectionThreshold()}, [(1,)]),
        ({"cat": DetectionThreshold(area=0.9), "dog": DetectionThreshold(score=1)}, []),
    ],
)
def test_top_detection_constraints_select_regions_above_thresholds(thresholds, expected):
    regions = make_detections(("dog", LEFT), ("cat", RIGHT), ("cat", LEFT), scores=[0.99, 0.9, 0.7])
    assert TopDetectionConstraints(2, thresholds).select_region_groups(regions) == expected
