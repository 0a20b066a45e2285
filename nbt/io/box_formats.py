"""Parsers of the box formats that are not tables: COCO instances, CVAT XML and YOLO labels."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from nbt.errors import NbtError
from nbt.io.files import read_text, wrap_parse_errors
from nbt.io.paths import find_files, normalize_file_name, normalize_image_id
from nbt.structures import normalize_label

logger = logging.getLogger(__name__)

# Coordinates up to this value are fractions of the image size. It exceeds 1 because detectors overshoot the border.
MAX_FRACTION = 1.5
CLASS_NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")

Corners = tuple[float, float, float, float]  # x1, y1, x2, y2


class ImageBoxes(NamedTuple):
    """The N boxes that a file lists for one image."""

    id: str | None
    file_name: str | None
    size: tuple[int, int] | None  # width and height, as annotated
    xyxy: np.ndarray  # float64 [N, 4]; fractions of `size` if it is known, and the file's own units otherwise
    labels: list[str]
    scores: list[float]


class _Box(NamedTuple):
    corners: Corners
    label: str
    score: float = 1.0


def drop_unused_coco_fields(entry: dict[str, Any]) -> dict[str, Any]:
    """A JSON object hook that frees polygons and token lists, which are most of a COCO or Karpathy file."""
    entry.pop("segmentation", None)
    if "raw" in entry:
        entry.pop("tokens", None)
    return entry


def parse_coco_instances(document: dict[str, Any]) -> list[ImageBoxes]:
    """Return the boxes of each image of a COCO instances document, except crowd boxes. Raises ValueError."""
    labels = {normalize_image_id(entry["id"]): normalize_label(entry["name"]) for entry in document["categories"]}
    boxes_by_id = defaultdict(list)
    for annotation in document["annotations"]:
        if int(annotation.get("iscrowd") or 0):
            continue
        x, y, width, height = map(float, annotation["bbox"])
        corners = (x, y, x + width, y + height)
        attributes = annotation.get("attributes")  # CVAT stores the rotation here.
        if isinstance(attributes, dict):
            corners = rotate_box(corners, float(attributes.get("rotation") or 0))
        label = labels[normalize_image_id(annotation["category_id"])]
        score = annotation.get("score")
        box = _Box(corners, label, 1.0 if score is None else float(score))
        boxes_by_id[normalize_image_id(annotation["image_id"])].append(box)

    in_pixels = any(max(box.corners) > MAX_FRACTION for boxes in boxes_by_id.values() for box in boxes)
    images = {}
    for image in document["images"]:
        image_id = normalize_image_id(image["id"])
        if image_id in images:
            raise ValueError(f"'images' lists the ID {image_id} twice")
        file_name = image.get("file_name") or image.get("coco_url")  # LVIS has only the URL.
        images[image_id] = _build_image_boxes(image_id, file_name, _parse_size(image), boxes_by_id[image_id], in_pixels)
    return list(images.values())


def read_cvat_xml(path: Path) -> list[ImageBoxes]:
    """Return the boxes of each image of a "CVAT for images" export."""
    remedy = 'expected a "CVAT for images" XML export'
    try:
        root = ElementTree.fromstring(read_text(path).strip())
    except ElementTree.ParseError as error:
        raise NbtError(f"{path}: not valid XML ({error}); {remedy}") from error
    images = []
    with wrap_parse_errors(str(path), remedy):
        for image in root.iterfind("image"):
            boxes = []
            for box in image.iterfind("box"):
                x1, y1, x2, y2 = (float(box.attrib[name]) for name in ("xtl", "ytl", "xbr", "ybr"))
                corners = rotate_box((x1, y1, x2, y2), float(box.get("rotation", 0)))
                boxes.append(_Box(corners, normalize_label(box.attrib["label"])))
            images.append(_build_image_boxes(None, image.attrib["name"], _parse_size(image.attrib), boxes, True))
        if not images:
            raise ValueError("has no <image> element")
    return images


def read_yolo_labels(path: Path) -> list[ImageBoxes]:
    """Return the boxes of a YOLO label file, or of each one in a directory. NAME.txt describes the image NAME."""
    directory = path if path.is_dir() else path.parent
    class_names = read_class_names([directory, *directory.absolute().parents[:2]], path)  # as in labels/train/
    images = []
    for label_path in map(Path, find_files(path)) if path.is_dir() else [path]:
        if label_path.suffix.lower() != ".txt" or label_path.name in CLASS_NAME_FILES:
            continue
        boxes = []
        for line_number, line in enumerate(read_text(label_path).split("\n"), 1):
            location = f"{label_path}, line {line_number}"
            with wrap_parse_errors(location, "expected 'class x_center y_center width height [score]' in fractions"):
                if line.strip():
                    boxes.append(_parse_yolo_line(line, class_names))
        image_name = label_path.relative_to(directory).with_suffix("").as_posix()
        images.append(_build_image_boxes(None, image_name, None, boxes, False))
    return images


def read_class_names(directories: Iterable[Path], box_path: Path) -> dict[int, str]:
    """Return the names of the class indices in `box_path`, from the first of CLASS_NAME_FILES in `directories`."""
    import yaml

    paths = (directory / name for directory in directories for name in CLASS_NAME_FILES)
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise NbtError(
            f"{box_path}: has class indices but no class names; put a classes.txt next to it, "
            "with the name of class 0 on its first line"
        )
    logger.info("%s: reading the class names from %s", box_path, path)
    text = read_text(path)
    with wrap_parse_errors(str(path), "expected the class names under the key 'names'"):
        try:
            names = yaml.load(text, yaml.BaseLoader)["names"] if path.suffix == ".yaml" else text.split("\n")
        except yaml.YAMLError as error:
            raise ValueError("not valid YAML") from error
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(index): name.strip() for index, name in pairs if name.strip()}


def get_class_name(class_names: dict[int, str], index: str | float) -> str:
    if float(index) not in class_names:
        raise ValueError(f"the class index {index} is not among the {len(class_names)} class names")
    return class_names[int(float(index))]


def rotate_box(corners: Corners, degrees: float, pivot: tuple[float, float] | None = None) -> Corners:
    """Return the bounding box of `corners` rotated clockwise about `pivot`, which defaults to the center."""
    if not degrees:
        return corners
    x1, y1, x2, y2 = corners
    origin = np.array(pivot or ((x1 + x2) / 2, (y1 + y2) / 2))
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    offsets = np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)]) - origin
    points = origin + offsets @ np.array([(cosine, sine), (-sine, cosine)])
    return (*points.min(0).tolist(), *points.max(0).tolist())


def convert_center_box(x_center: float, y_center: float, width: float, height: float) -> Corners:
    return x_center - width / 2, y_center - height / 2, x_center + width / 2, y_center + height / 2


def _parse_yolo_line(line: str, class_names: dict[int, str]) -> _Box:
    class_index, *fields = line.split()
    numbers = list(map(float, fields))
    if len(numbers) not in {4, 5} or max(numbers) > MAX_FRACTION:
        raise ValueError(f"cannot read {line!r:.80}")
    return _Box(convert_center_box(*numbers[:4]), get_class_name(class_names, class_index), *numbers[4:])


def _parse_size(image: dict[str, Any]) -> tuple[int, int] | None:
    width = int(float(image.get("width") or 0))
    height = int(float(image.get("height") or 0))
    return (width, height) if min(width, height) > 0 else None


def _build_image_boxes(
    image_id: str | None, file_name: str | None, size: tuple[int, int] | None, boxes: Sequence[_Box], in_pixels: bool
) -> ImageBoxes:
    xyxy = np.array([box.corners for box in boxes], float).reshape(-1, 4)
    if np.isnan(xyxy).any():
        raise ValueError(f"a box of image {file_name or image_id} is not a number")
    if size:
        xyxy = (xyxy / (*size, *size) if in_pixels else xyxy).clip(0, 1)
    file_name = normalize_file_name(file_name) if file_name else None
    return ImageBoxes(image_id, file_name, size, xyxy, [box.label for box in boxes], [box.score for box in boxes])
