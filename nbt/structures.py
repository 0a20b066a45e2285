"""Boxes, detections and image features: the NumPy types that vision, training and decoding exchange."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

MIN_IOU = 0.5  # Two boxes show the same object if their IoU exceeds this value.
MAX_LABEL_LENGTH = 60  # characters

_MIN_INTERVAL_LENGTH = 1e-3  # in grid cells
_INT8_MAX = 127
_MIN_CELL_MAGNITUDE = 1e-2  # Keeps the quantization scale of an all-zero cell positive in float16.


@dataclass(frozen=True)
class LabelledBox:
    """A box supplied by a user. Construction raises ValueError if a field is invalid.

    Attributes:
        label: The object's name, of 1 to `MAX_LABEL_LENGTH` characters.
        box: x1, y1, x2, y2 in pixels of the upright image, or in fractions of its size. Any sequence or array of four
            numbers is accepted, and is stored as a tuple of floats.
        score: A confidence from 0 to 1.
    """

    label: str
    box: Sequence[float]
    score: float = 1.0

    def __post_init__(self) -> None:
        _validate_label(self.label)
        object.__setattr__(self, "box", _parse_corners(self.box, self.label))
        object.__setattr__(self, "score", _parse_score(self.score, self.label))


@dataclass(frozen=True)
class Detections:
    """N labeled boxes from a detector or from annotations. N may be 0."""

    xyxy: np.ndarray  # float32 [N, 4], in fractions of the image's width and height
    labels: tuple[str, ...]
    scores: np.ndarray  # float32 [N]

    @classmethod
    def from_ground_truth(cls, xyxy: object, labels: tuple[str, ...]) -> Self:
        """Build detections with a score of 1 from array-like boxes `xyxy` [N, 4] and their `labels`."""
        boxes = np.asarray(xyxy, np.float32).reshape(len(labels), 4)
        return cls(boxes, labels, np.ones(len(labels), np.float32))

    @classmethod
    def concatenate(cls, parts: Sequence["Detections"]) -> Self:
        """Join one or more `parts`, in order."""
        return cls(
            xyxy=np.concatenate([part.xyxy for part in parts]),
            labels=tuple(label for part in parts for label in part.labels),
            scores=np.concatenate([part.scores for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def areas(self) -> np.ndarray:
        """The box areas [N], in fractions of the image's area."""
        return _compute_box_areas(self.xyxy)

    def select_indices(self, indices: np.ndarray | list[int]) -> "Detections":
        """Return the detections at the integer `indices`, in that order."""
        labels = tuple(self.labels[index] for index in indices)
        return Detections(self.xyxy[indices], labels, self.scores[indices])


@dataclass(frozen=True)
class ImageEmbedding:
    """The image encoder's output: S x S grid cells of C channels, and one vector for the whole image."""

    grid: np.ndarray  # int8 [S, S, C], row-major
    scale: np.ndarray  # float16 [S, S]; a cell's dequantized value is grid * scale
    global_embedding: np.ndarray  # float16 [C]

    @classmethod
    def from_float_arrays(cls, grid: np.ndarray, global_embedding: np.ndarray) -> Self:
        """Convert `grid` [S, S, C] to int8 with a symmetric scale per cell, and `global_embedding` [C] to float16."""
        magnitudes = np.abs(grid).max(-1).clip(min=_MIN_CELL_MAGNITUDE)
        quantized_grid = np.rint(grid * (_INT8_MAX / magnitudes)[..., None]).astype(np.int8)
        scale = (magnitudes / _INT8_MAX).astype(np.float16)
        return cls(quantized_grid, scale, global_embedding.astype(np.float16))


@dataclass(frozen=True)
class ImageFeatures:
    """Everything that a caption model reads of one image."""

    width: int
    height: int
    detections: Detections
    embedding: ImageEmbedding | None  # None for an annotation-only record
    name: str | None = None  # the image's path as given; None for an image in memory
    zero_shot_embedding: np.ndarray | None = None  # float16 [C'], SigLIP 2's, from an open-vocabulary extractor


def compute_box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union [M, N] of boxes `first` [M, 4] and `second` [N, 4], both in xyxy format."""
    top_left = np.maximum(first[:, None, :2], second[:, :2])
    bottom_right = np.minimum(first[:, None, 2:], second[:, 2:])
    intersection = (bottom_right - top_left).clip(min=0).prod(-1)
    union = _compute_box_areas(first)[:, None] + _compute_box_areas(second) - intersection
    return intersection / union.clip(min=1e-12)


def convert_cxcywh_to_xyxy(cxcywh: np.ndarray) -> np.ndarray:
    """Convert boxes [N, 4] from center and size to corners."""
    centers = cxcywh[:, :2]
    half_sizes = cxcywh[:, 2:] / 2
    return np.concatenate([centers - half_sizes, centers + half_sizes], axis=1)


def compute_pooling_weights(xyxy: np.ndarray, grid_size: int) -> np.ndarray:
    """Return weights [N, grid_size ** 2] that average a grid's cells by their overlap with the boxes `xyxy` [N, 4]."""
    row_weights = _compute_interval_weights(xyxy[:, 1], xyxy[:, 3], grid_size)
    column_weights = _compute_interval_weights(xyxy[:, 0], xyxy[:, 2], grid_size)
    return (row_weights[:, :, None] * column_weights[:, None, :]).reshape(len(xyxy), grid_size * grid_size)


def normalize_label(label: str) -> str:
    """Return `label` in lowercase, with each run of whitespace, underscores and NUL characters as one space."""
    return " ".join(label.lower().replace("_", " ").replace("\0", " ").split())


def _compute_interval_weights(starts: np.ndarray, ends: np.ndarray, cell_count: int) -> np.ndarray:
    """Return [N, cell_count]: the fraction of each interval in [0, 1] that lies in each of `cell_count` equal cells.

    An empty interval gets the cell that contains it.
    """
    starts = np.minimum(starts * cell_count, cell_count - _MIN_INTERVAL_LENGTH)[:, None]
    ends = np.maximum(ends[:, None] * cell_count, starts + _MIN_INTERVAL_LENGTH)
    cell_starts = np.arange(cell_count, dtype=np.float32)
    overlaps = (np.minimum(ends, cell_starts + 1) - np.maximum(starts, cell_starts)).clip(min=0)
    return overlaps / overlaps.sum(1, keepdims=True)


def _compute_box_areas(xyxy: np.ndarray) -> np.ndarray:
    return np.asarray((xyxy[:, 2:] - xyxy[:, :2]).prod(-1))


def _validate_label(label: object) -> None:
    if label is None:
        raise ValueError("a box has no label")
    if not isinstance(label, str) or not 0 < len(normalize_label(label)) <= MAX_LABEL_LENGTH:
        raise ValueError(f"a label must be text of 1 to {MAX_LABEL_LENGTH} characters, not {reprlib.repr(label)}")


def _parse_corners(box: Any, label: str) -> tuple[float, ...]:
    if not _is_corner_sequence(box):
        raise ValueError(f"the box of '{label}', {reprlib.repr(box)}, is not four numbers; expected x1, y1, x2, y2")
    corners = tuple(map(float, box))
    x1, y1, x2, y2 = corners
    if x2 <= x1 or y2 <= y1:
        raise ValueError(f"the box of '{label}', {list(corners)}, needs x2 over x1 and y2 over y1")
    return corners


def _parse_score(score: Any, label: str) -> float:
    if not _is_finite_number(score) or not 0 <= score <= 1:
        raise ValueError(f"the score of '{label}' is {reprlib.repr(score)}; expected a number from 0 to 1")
    return float(score)


def _is_corner_sequence(box: Any) -> bool:
    """Return whether `box` is a sequence, array or tensor of four finite numbers. A set has no order, so it is not."""
    values = box.tolist() if hasattr(box, "tolist") else box
    return isinstance(values, Sequence) and len(values) == 4 and all(map(_is_finite_number, values))


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
