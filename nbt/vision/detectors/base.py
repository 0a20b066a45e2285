"""The interface of a detector, and the post-processing that the adapters share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from nbt.errors import NbtError
from nbt.io.files import read_text
from nbt.io.hub import describe_root_cause
from nbt.io.images import LoadedImage
from nbt.structures import Detections, normalize_label

MIN_SCORE = 0.05
MAX_DETECTIONS = 100

_PLACEHOLDER_LABEL = re.compile(r"|n/a|background|label \d+|\d+")
_PARENTHETICAL = re.compile(r"(?<=.)\(.*\)")
_VOC_TO_COCO_LABELS = {  # Several COCO detectors spell their labels as Pascal VOC does.
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


@dataclass(frozen=True)
class DetectorSpec:
    """A parsed detector name. `str(spec)` is `[FRAMEWORK:]MODEL[,weights=FILE][,labels=FILE]`."""

    model: str  # a hub name, a directory, a box file, or a name or config file of `framework`
    framework: str | None = None
    weights: str | None = None
    labels: str | None = None  # a text file with one class name per line

    def __str__(self) -> str:
        name = f"{self.framework}:{self.model}" if self.framework else self.model
        if self.weights:
            name += f",weights={self.weights}"
        if self.labels:
            name += f",labels={self.labels}"
        return name

    def map_paths(self, convert: Callable[[str], str]) -> "DetectorSpec":
        """Return a copy with `convert` applied to each part that can be a path."""
        return replace(
            self,
            model=convert(self.model),
            weights=convert(self.weights) if self.weights else None,
            labels=convert(self.labels) if self.labels else None,
        )

    def read_labels(self) -> list[str] | None:
        """Return the non-blank lines of the `labels` file, or None if there is no such option."""
        if self.labels is None:
            return None
        return [line for line in read_text(Path(self.labels)).splitlines() if line.strip()]


class Detector(ABC):
    """Maps images to labeled boxes.

    A subclass is listed in a registry of `factory`, which calls it with `(spec, input_size, device)`. `input_size`
    is the config's `detector_side`; a detector with its own preprocessing ignores it.
    """

    labels: list[str]  # every label that the detector can return
    precision: str  # the runtime and its number formats, which a feature store records
    min_image_size: int  # A large image may be decoded at a reduced size, down to this width and height.

    @abstractmethod
    def __call__(self, images: Sequence[LoadedImage]) -> list[Detections]:
        """Return each image's detections, by descending score. Thread-safe."""


class SingleImageDetector(Detector):
    """A detector that runs one image at a time, because padding a batch would make results depend on the batch."""

    def __call__(self, images: Sequence[LoadedImage]) -> list[Detections]:
        detections = []
        for image in images:
            try:
                detections.append(self.detect_objects(image))
            except (ValueError, RuntimeError) as error:  # An extreme aspect ratio, for example, resizes to 0 pixels.
                raise NbtError(
                    f"{image.name or 'image'}: the detector failed on this {image.width} x {image.height} image "
                    f"({describe_root_cause(error)}); resize the image, or choose another detector"
                ) from error
        return detections

    @abstractmethod
    def detect_objects(self, image: LoadedImage) -> Detections:
        """Return the detections of one image, by descending score."""


class LabelMap:
    """The label of each class index of a network. Classes with a placeholder name, such as "N/A", are never reported.

    Args:
        class_names: the raw name of each class.
        detector_name: for the error message.
    """

    def __init__(self, class_names: Sequence[str], detector_name: str) -> None:
        self._class_labels = [normalize_detector_label(name) for name in class_names]
        self._is_named = np.array([not _is_placeholder(name) for name in class_names], bool)
        self.labels = [label for label in dict.fromkeys(self._class_labels) if not _is_placeholder(label)]
        if not self.labels:
            raise NbtError(
                f"{detector_name}: its classes have no names, and captions need them; "
                "add ',labels=FILE' to the detector's name, with a line for each class"
            )

    def build_detections(
        self, xyxy: ArrayLike, class_indices: ArrayLike, scores: ArrayLike, image_size: tuple[float, float] = (1, 1)
    ) -> Detections:
        """Normalize, clip, filter and sort a network's raw detections.

        Args:
            xyxy: boxes [N, 4].
            class_indices: [N].
            scores: [N].
            image_size: the width and height of the image, in the units of `xyxy`.
        """
        class_indices = np.asarray(class_indices)
        scores = np.asarray(scores, np.float32)
        boxes = (np.asarray(xyxy, np.float32) / np.array([*image_size, *image_size], np.float32)).clip(0, 1)
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(-1)
        kept = np.flatnonzero((scores >= MIN_SCORE) & self._is_named[class_indices] & has_area)
        labels = tuple(self._class_labels[index] for index in class_indices[kept])
        return sort_detections(Detections(boxes[kept], labels, scores[kept]))


def sort_detections(detections: Detections) -> Detections:
    """Return the `MAX_DETECTIONS` best detections, by descending score."""
    return detections.select_indices(np.argsort(-detections.scores, kind="stable")[:MAX_DETECTIONS])


def normalize_detector_label(label: str) -> str:
    """Return a detector's label as a caption spells it: "Bat_(animal)" becomes "bat"."""
    label = normalize_label(_PARENTHETICAL.sub("", label))
    return _VOC_TO_COCO_LABELS.get(label, label)


def apply_label_file(spec: DetectorSpec, class_names: Sequence[str]) -> list[str]:
    """Return a checkpoint's `class_names`, renamed by the `labels` file of `spec` if there is one.

    The file has a line for every class, or for every named class: COCO's 80 names fit its 91 class indices.
    """
    labels = spec.read_labels()
    if labels is None:
        return list(class_names)
    if len(labels) == len(class_names):
        return labels
    named_indices = [index for index, name in enumerate(class_names) if not _is_placeholder(name)]
    if len(labels) != len(named_indices):
        raise NbtError(
            f"{spec.labels}: has {len(labels)} labels, but {spec.model} has {len(class_names)} classes, "
            f"{len(named_indices)} of them named; give a line for each class, or for each named class"
        )
    renamed = list(class_names)
    for index, label in zip(named_indices, labels, strict=True):
        renamed[index] = label
    return renamed


def _is_placeholder(class_name: str) -> bool:
    return bool(_PLACEHOLDER_LABEL.fullmatch(normalize_detector_label(class_name)))
