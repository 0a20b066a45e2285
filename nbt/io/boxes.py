"""Boxes that a user supplies: looking them up in a box file, and converting them to detections."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbt.errors import NbtError
from nbt.io.box_formats import (
    ImageBoxes,
    drop_unused_coco_fields,
    parse_coco_instances,
    read_cvat_xml,
    read_yolo_labels,
)
from nbt.io.box_tables import (
    BOX_LIST_COLUMNS,
    BOX_REMEDY,
    COORDINATE_COLUMNS,
    LABEL_COLUMNS,
    is_in_pixels,
    parse_table_boxes,
)
from nbt.io.files import open_json, read_text, wrap_parse_errors
from nbt.io.images import read_image_size
from nbt.io.paths import PathIndex, normalize_file_name
from nbt.io.tables import Table, normalize_column_name, parse_json_table, read_table
from nbt.structures import Detections, LabelledBox, normalize_label

logger = logging.getLogger(__name__)

BOX_FILE_SUFFIXES = {".csv", ".json", ".jsonl", ".tsv", ".txt", ".xml"}

_UNNAMED_IMAGE = ""
_YOLO_LINE = re.compile(r"\s*\d+([ \t]+[-+.\deE]+){4}")
_MAX_ASPECT_RATIO_ERROR = 0.02  # allows for the rounding of a resized image's size


class BoxFile:
    """The boxes of a file in any format of docs/formats.md, or of a directory of YOLO labels, by image.

    Attributes:
        path: the file or directory.
        labels: its normalized labels, sorted.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._boxes: dict[str, list[LabelledBox]] = defaultdict(list)
        self._annotated_sizes: dict[str, tuple[int, int]] = {}
        self._claimants: dict[str, str] = {}  # the image path that first matched each name
        content = _read_box_file(self.path)
        if isinstance(content, Table):
            self._add_table(content)
        else:
            self._add_images(content)
        self.labels = sorted({normalize_label(box.label) for boxes in self._boxes.values() for box in boxes})
        if not self.labels:
            raise NbtError(f"{path}: contains no box; {BOX_REMEDY}")
        if _UNNAMED_IMAGE in self._boxes and len(self._boxes) > 1:
            raise NbtError(f"{path}: some rows name their image and some do not; name it in every row")
        self._index = PathIndex(self._boxes)

    def check_images(self, image_paths: Sequence[str]) -> None:
        """Raise NbtError if the file lists none of `image_paths`, or if one of its entries matches two of them."""
        matches = [self._match_names(image_path) for image_path in image_paths]
        if image_paths and not any(matches):
            raise NbtError(
                f"{self.path}: lists none of the images, such as {image_paths[0]}, but others, such as "
                f"{next(iter(self._boxes))}; use a box file that names these images"
            )

    def get_boxes(self, image_path: str | None) -> list[LabelledBox]:
        """Return the boxes of the image at `image_path`, which is None for an image in memory."""
        names = self._match_names(image_path)
        if not names:
            logger.warning("%s: is not listed in %s, so it gets no boxes from that file", image_path, self.path)
        for name in self._annotated_sizes.keys() & names:
            annotated_size = self._annotated_sizes[name]
            size = read_image_size(str(image_path))
            if size and not has_same_aspect_ratio(size, annotated_size):
                raise NbtError(
                    f"{image_path}: is {size[0]} x {size[1]} when upright, but {self.path} annotates it as "
                    f"{annotated_size[0]} x {annotated_size[1]}; annotate the upright, uncropped image"
                )
        return [box for name in names for box in self._boxes[name]]

    def _match_names(self, image_path: str | None) -> list[str]:
        if _UNNAMED_IMAGE in self._boxes:
            names = [_UNNAMED_IMAGE]
        elif image_path is None:
            raise NbtError(f"{self.path}: lists boxes by file name, and this image has none; pass the image's path")
        else:
            names = self._index.find_paths(os.path.abspath(image_path))
        if image_path and names:
            claimant = self._claimants.setdefault(names[0], image_path)
            if os.path.realpath(claimant) != os.path.realpath(image_path):
                raise NbtError(
                    f"{self.path}: the same boxes fit {claimant} and {image_path}; give each row its image's path"
                )
        return names

    def _add_table(self, table: Table) -> None:
        file_column = table.choose_file_column()
        if file_column is None and sum(isinstance(row.cells.get("labels"), list) for row in table.rows) > 1:
            raise NbtError(f"{self.path}: has results for several images but no file names; add 'image' to each")
        for row, boxes in zip(table.rows, parse_table_boxes(table, is_box_file=True), strict=True):
            with wrap_parse_errors(row.location, "expected an image's file name"):
                name = normalize_file_name(row.cells.get(file_column.key, "")) if file_column else _UNNAMED_IMAGE
            if name or boxes:
                self._boxes[name] += boxes or []

    def _add_images(self, images: Iterable[ImageBoxes]) -> None:
        for image in images:
            with wrap_parse_errors(f"{self.path}, image {image.file_name or image.id}", BOX_REMEDY):
                if not image.file_name:
                    raise KeyError("file_name")
                boxes = self._boxes[image.file_name]
                for (x1, y1, x2, y2), label, score in zip(image.xyxy.tolist(), image.labels, image.scores, strict=True):
                    if x2 > x1 and y2 > y1:  # COCO has a few empty boxes.
                        boxes.append(LabelledBox(label, (x1, y1, x2, y2), score))
            if image.size:
                self._annotated_sizes[image.file_name] = image.size


def convert_to_detections(boxes: Iterable[LabelledBox], width: int, height: int, image_name: object) -> Detections:
    """Return `boxes`, which are all in pixels or all in fractions, clipped to an image of `width` x `height` pixels."""
    boxes = list(boxes)
    xyxy = np.array([box.box for box in boxes], float).reshape(-1, 4)
    if is_in_pixels(boxes, image_name):
        xyxy = xyxy / (width, height, width, height)
    xyxy = xyxy.clip(0, 1).astype(np.float32)
    for box, (x1, y1, x2, y2) in zip(boxes, xyxy, strict=True):
        if x2 <= x1 or y2 <= y1:
            raise NbtError(
                f"{image_name}: the box of '{box.label}', {list(box.box)}, lies outside the {width} x {height} image; "
                "expected x1, y1, x2, y2 in pixels of the upright image"
            )
    labels = tuple(normalize_label(box.label) for box in boxes)
    return Detections(xyxy, labels, np.array([box.score for box in boxes], np.float32))


def has_same_aspect_ratio(size: tuple[int, int], other_size: tuple[int, int]) -> bool:
    """Return whether two (width, height) pairs can be scaled copies of one image."""
    width = size[0] * other_size[1]
    other_width = other_size[0] * size[1]
    return abs(width - other_width) <= _MAX_ASPECT_RATIO_ERROR * other_width


def _read_box_file(path: Path) -> Table | list[ImageBoxes]:
    suffix = path.suffix.lower()
    if path.is_dir() or (suffix == ".txt" and _YOLO_LINE.match(read_text(path))):
        return read_yolo_labels(path)
    if suffix == ".xml":
        return read_cvat_xml(path)
    if suffix != ".json":
        return read_table(path, (*LABEL_COLUMNS, *BOX_LIST_COLUMNS), COORDINATE_COLUMNS, BOX_REMEDY)
    with open_json(path, "a list of labeled boxes (see docs/formats.md)", drop_unused_coco_fields) as document:
        if isinstance(document, dict) and "images" in document and "annotations" in document:
            return parse_coco_instances(document)
        return parse_json_table(_list_json_entries(document), path)


def _list_json_entries(document: Any) -> Any:
    """Return a list of rows for a document that is one row, or that maps file names to boxes."""
    if not isinstance(document, dict):
        return document
    row_keys = "|".join((*LABEL_COLUMNS, *BOX_LIST_COLUMNS, "annotations"))
    if any(re.fullmatch(row_keys, normalize_column_name(key)) for key in document):
        return [document]
    return [{"image": name, "boxes": boxes} for name, boxes in document.items()]
