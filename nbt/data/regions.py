"""From image features to a network's input: region selection, pooling and collation.

Shape legend, here and in nbt/models: B images, N regions, G grid cells, C encoder channels, T steps, V text words,
K fine-grained names, L labels, H hidden units.
"""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from nbt.config import BaseConfig
from nbt.structures import Detections, ImageEmbedding, compute_box_iou, compute_pooling_weights

GEOMETRY_SIZE = 10  # the width of `RegionBatch.geometry`

_NMS_BLOCK_SIZE = 128  # candidates per IoU matrix, which keeps time and memory linear in the number of detections


class RegionConfig(BaseConfig):
    """The `model.regions` section of a training config."""

    min_score: float = Field(default=0.4, ge=0, le=1)
    min_share: float = Field(default=0, ge=0, le=1)  # the minimum score as a fraction of the image's highest score
    max_overlap: float = Field(default=0.7, gt=0, le=1)  # the IoU threshold of per-label non-maximum suppression
    max_regions: int = Field(default=20, ge=1, le=1000)
    grid_side: int = Field(default=8, ge=1, le=128)  # The decoder attends to G = grid_side ** 2 pooled cells.


@dataclass(frozen=True)
class ModelInput:
    """One image's selected regions, in descending score order, and its embedding unless it is annotation-only."""

    regions: Detections
    embedding: ImageEmbedding | None


class RegionBatch(NamedTuple):
    """Collated `ModelInput`s. Padding and absent embeddings are zeros, and N is at least 1."""

    valid_mask: Tensor  # bool [B, N], False for padding
    label_ids: Tensor  # long [B, N]
    geometry: Tensor  # [B, N, GEOMETRY_SIZE]
    pooled: Tensor  # [B, N, C], the mean of the encoder's cells inside each box
    has_image: Tensor  # bool [B]
    global_embedding: Tensor  # [B, C]
    grid: Tensor  # [B, G, C]

    def to(self, device: torch.device) -> "RegionBatch":
        return RegionBatch(*(tensor.to(device) for tensor in self))


def select_regions(detections: Detections, config: RegionConfig, labels: Container[str] | None = None) -> Detections:
    """Return the detections at `select_region_indices`."""
    return detections.select_indices(select_region_indices(detections, config, labels))


def select_region_indices(
    detections: Detections, config: RegionConfig, labels: Container[str] | None = None
) -> list[int]:
    """Apply the score thresholds and greedy per-label non-maximum suppression of `config` to `detections`.

    Returns:
        At most `config.max_regions` indices, by descending score and then area. If `labels` is given, only
        detections with one of those labels are selected.
    """
    min_score = max(config.min_score, config.min_share * detections.scores.max(initial=0))
    order = np.lexsort((-detections.areas, -detections.scores))
    candidates = order[detections.scores[order] >= min_score].tolist()
    if labels is not None:
        candidates = [index for index in candidates if detections.labels[index] in labels]

    selected: list[int] = []
    for block in batched(candidates, _NMS_BLOCK_SIZE):
        is_duplicate = _find_duplicates(detections, list(block), [*selected, *block], config.max_overlap)
        block_offset = len(selected)
        selected_columns = list(range(block_offset))
        for row, index in enumerate(block):
            if is_duplicate[row, selected_columns].any():
                continue
            selected.append(index)
            selected_columns.append(block_offset + row)
            if len(selected) == config.max_regions:
                return selected
    return selected


def collate_regions(
    inputs: Sequence[ModelInput], label_ids: Mapping[str, int], grid_side: int, channels: int
) -> RegionBatch:
    """Pool and pad `inputs` to one batch, with `grid_side ** 2` cells of `channels` channels for each image."""
    batch_size = len(inputs)
    shape = (batch_size, max(1, *(len(model_input.regions) for model_input in inputs)))
    valid_mask = np.zeros(shape, bool)
    region_label_ids = np.zeros(shape, np.int64)
    geometry = np.zeros((*shape, GEOMETRY_SIZE), np.float32)
    pooled = torch.zeros(*shape, channels)
    global_embedding = torch.zeros(batch_size, channels)
    grid = torch.zeros(batch_size, grid_side**2, channels)

    for row, model_input in enumerate(inputs):
        regions = model_input.regions
        region_count = len(regions)
        valid_mask[row, :region_count] = True
        region_label_ids[row, :region_count] = [label_ids[label] for label in regions.labels]
        geometry[row, :region_count] = _compute_geometry(regions)
        if model_input.embedding is not None:
            pooled[row, :region_count], grid[row] = _pool_embedding(model_input.embedding, regions.xyxy, grid_side)
            global_embedding[row] = torch.from_numpy(model_input.embedding.global_embedding)

    return RegionBatch(
        valid_mask=torch.tensor(valid_mask),
        label_ids=torch.tensor(region_label_ids),
        geometry=torch.tensor(geometry),
        pooled=pooled,
        has_image=torch.tensor([model_input.embedding is not None for model_input in inputs]),
        global_embedding=global_embedding,
        grid=grid,
    )


def _find_duplicates(detections: Detections, rows: list[int], columns: list[int], max_iou: float) -> np.ndarray:
    """Return bool [rows, columns]: whether two of `detections` have the same label and an IoU over `max_iou`."""
    row_labels = np.array([detections.labels[index] for index in rows])
    column_labels = np.array([detections.labels[index] for index in columns])
    iou = compute_box_iou(detections.xyxy[rows], detections.xyxy[columns])
    return np.asarray((iou > max_iou) & (row_labels[:, None] == column_labels))


@cache
def _compute_tile_weights(output_size: int, input_size: int) -> np.ndarray:
    """Return the pooling weights [output_size ** 2, input_size ** 2] that resize a square grid, in row-major order."""
    tiles = [(x, y, x + 1, y + 1) for y, x in np.ndindex(output_size, output_size)]
    return compute_pooling_weights(np.array(tiles, np.float32) / output_size, input_size)


def _pool_embedding(embedding: ImageEmbedding, xyxy: np.ndarray, grid_side: int) -> tuple[Tensor, Tensor]:
    """Return the means of `embedding.grid` in the boxes `xyxy` [N, C] and in `grid_side ** 2` tiles [G, C]."""
    input_size = len(embedding.grid)
    weights = np.concatenate([compute_pooling_weights(xyxy, input_size), _compute_tile_weights(grid_side, input_size)])
    weights = weights * embedding.scale.astype(np.float32).ravel()  # This dequantizes the int8 cells.
    means = torch.from_numpy(weights) @ torch.from_numpy(embedding.grid).flatten(0, 1).float()
    return means[: len(xyxy)], means[len(xyxy) :]


def _compute_geometry(regions: Detections) -> np.ndarray:
    """Return [N, GEOMETRY_SIZE]: each region's corners, size, area, score and label count, scaled to about [-1, 1]."""
    sizes = regions.xyxy[:, 2:] - regions.xyxy[:, :2]
    log_areas = np.log10(sizes.prod(-1) + 1e-3)
    log_errors = np.log10(1.001 - regions.scores)  # DETR's scores are concentrated near 1.
    counts_by_label = Counter(regions.labels)
    label_counts = np.array([counts_by_label[label] for label in regions.labels], np.float32)
    columns = [
        2 * regions.xyxy - 1,
        2 * sizes - 1,
        log_areas / 1.5 + 1,
        log_errors / 1.5 + 1,
        np.log(label_counts) - 1,
        np.where(label_counts > 1, 1, -1),
    ]
    return np.column_stack(columns)
