import tracemalloc

import numpy as np
import pytest
from factories import LEFT, RIGHT, TOP, make_detections
from hypothesis import given
from hypothesis import strategies as st

from nbt.data.regions import (
    ModelInput,
    RegionConfig,
    collate_regions,
    compute_pooling_weights,
    select_region_indices,
    select_regions,
)
from nbt.structures import Detections, ImageEmbedding, compute_box_iou


def collate_box(box):
    """Collate one region on a 4 x 4 grid whose two channels are each cell's column and row."""
    rows, columns = np.mgrid[:4, :4].astype(float)
    embedding = ImageEmbedding.from_float_arrays(np.stack([columns, rows], -1), np.zeros(2))
    model_input = ModelInput(make_detections(("dog", box)), embedding)
    return collate_regions([model_input], {"dog": 0}, grid_side=2, channels=2)


def make_random_detections(count, seed):
    rng = np.random.default_rng(seed)
    xyxy = np.sort(rng.random((count, 2, 2), np.float32), axis=1).reshape(count, 4)
    return Detections(xyxy, tuple(rng.choice(["cat", "dog"], count).tolist()), rng.random(count, np.float32))


@pytest.mark.parametrize(
    ("box", "expected_column_and_row"),
    [
        ((0.75, 0, 1, 0.25), (3, 0)),
        ((0, 0.9, 0.05, 1), (0, 3)),
        ((0.5, 0, 1, 1), (2.5, 1.5)),
        ((0.625, 0.75, 1, 1), ((0.5 * 2 + 3) / 1.5, 3)),
        ((1, 1, 1, 1), (3, 3)),
    ],
)
def test_collate_regions_pools_the_cells_inside_a_border_box(box, expected_column_and_row):
    assert collate_box(box).pooled[0, 0].tolist() == pytest.approx(expected_column_and_row, abs=0.02)


def test_collate_regions_pools_the_grid_in_row_major_order():
    expected = [[0.5, 0.5], [2.5, 0.5], [0.5, 2.5], [2.5, 2.5]]
    np.testing.assert_allclose(collate_box(LEFT).grid[0], expected, atol=0.02)


@given(st.lists(st.floats(0, 1, width=32), min_size=4, max_size=4))
def test_pooling_weights_are_a_distribution_for_any_box(coordinates):
    xyxy = np.sort(np.float32(coordinates).reshape(2, 2), axis=0).reshape(1, 4)
    weights = compute_pooling_weights(xyxy, 16)
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1, abs=1e-4)


def test_select_regions_filters_by_score_label_and_overlap():
    labeled_boxes = [("dog", LEFT), ("dog", LEFT), ("cat", LEFT), ("dog", RIGHT), ("yeti", TOP), ("dog", TOP)]
    detections = make_detections(*labeled_boxes, scores=[0.8, 0.9, 0.7, 0.1, 1, 0.6])
    assert select_regions(detections, RegionConfig(), {"cat", "dog"}).scores == pytest.approx([0.9, 0.7, 0.6])
    assert select_regions(detections, RegionConfig(max_regions=2), {"cat", "dog"}).labels == ("dog", "cat")


@pytest.mark.parametrize("scale", [1, 0.6])
def test_select_regions_applies_min_share_relative_to_the_highest_score(scale):
    scores = [scale * score for score in (1, 0.85, 0.75)]
    detections = make_detections(("dog", LEFT), ("cat", LEFT), ("cup", LEFT), scores=scores)
    assert select_regions(detections, RegionConfig(min_share=0.8)).labels == ("dog", "cat")
    assert len(select_regions(detections, RegionConfig())) == 3


@pytest.mark.parametrize("seed", range(3))
def test_select_region_indices_matches_reference_nms_across_blocks(seed):
    detections = make_random_detections(600, seed)
    iou = compute_box_iou(detections.xyxy, detections.xyxy)
    expected = []
    for index in np.argsort(-detections.scores).tolist():
        same_label = [other for other in expected if detections.labels[other] == detections.labels[index]]
        if not (iou[index, same_label] > 0.3).any():
            expected.append(index)
    assert select_region_indices(detections, RegionConfig(min_score=0, max_overlap=0.3, max_regions=1000)) == expected


def test_select_region_indices_needs_linear_memory_for_30000_boxes():
    detections = make_detections(*[("dog", LEFT)] * 30_000)  # All are duplicates, so none can be skipped.
    tracemalloc.start()
    try:
        indices = select_region_indices(detections, RegionConfig())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert indices == [0]
    assert peak_bytes < 10e6
