"""Reading JSON annotations: COCO captions files, Karpathy's split files, and instances files with boxes."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbt.data.annotations import ImageAnnotation, clean_captions, infer_split_name, parse_split_name
from nbt.data.matching import ImageKey, match_annotations
from nbt.data.readers.table import parse_caption_table
from nbt.io.box_formats import ImageBoxes, drop_unused_coco_fields, parse_coco_instances, read_cvat_xml
from nbt.io.files import open_json, wrap_parse_errors
from nbt.io.paths import has_image_suffix, normalize_image_id
from nbt.io.tables import parse_json_table
from nbt.structures import Detections

logger = logging.getLogger(__name__)

_CAPTIONS_FILE = (
    "a COCO captions file (cocodataset.org), one of Karpathy's dataset_*.json files "
    "(cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip), or a layout of docs/formats.md"
)
_INSTANCES_FILE = "a COCO instances file (cocodataset.org)"


def read_json_annotations(path: Path, image_directory: Path) -> list[ImageAnnotation]:
    """Read a COCO captions file, a Karpathy file, a list of table rows, or a mapping of images to captions."""
    with open_json(path, _CAPTIONS_FILE, drop_unused_coco_fields) as document:
        if isinstance(document, list):
            return parse_caption_table(parse_json_table(document, path), image_directory)
        if "annotations" in document:
            annotations = _parse_coco_captions(document, infer_split_name(path.stem))
        elif "images" in document:
            annotations = [_parse_karpathy_image(image) for image in document["images"]]
        else:
            annotations = _parse_caption_mapping(document, infer_split_name(path.stem))
        if not any(annotation.captions for annotation in annotations):
            raise ValueError("has no captions")
        return annotations


def add_instances(annotations: Sequence[ImageAnnotation], path: Path) -> list[ImageAnnotation]:
    """Return `annotations` with the sizes and boxes of a COCO instances file or a CVAT XML file.

    Raises NoMatchError if the file has none of the annotated images.
    """
    images = _read_instances(path)
    matches = match_annotations([ImageKey(image.id, image.file_name) for image in images], annotations, path)
    with wrap_parse_errors(str(path), f"expected {_INSTANCES_FILE}"):
        boxed = {match.id: _attach_boxes(match, image) for image, match in zip(images, matches, strict=True) if match}
    logger.info("%s: gives ground-truth boxes to %s records", path, f"{len(boxed):,}")
    return [boxed.get(annotation.id, annotation) for annotation in annotations]


def find_instances(annotation_paths: Sequence[Path]) -> list[Path]:
    """Return the instances files that are where COCO's archives put them, relative to `annotation_paths`."""
    instance_paths: list[Path] = []
    for path in annotation_paths:
        if path.suffix.lower() != ".json":
            continue
        if path.name.startswith("captions_"):
            candidates = [path.with_name(path.name.replace("captions_", "instances_", 1))]
        else:
            candidates = [*path.parent.glob("instances_*.json"), *path.parent.glob("annotations/instances_*.json")]
        instance_paths += sorted(filter(Path.exists, candidates))
    return list(dict.fromkeys(instance_paths))


def _parse_karpathy_image(image: dict[str, Any]) -> ImageAnnotation:
    split = parse_split_name(image.get("split", ""))
    file = Path(image.get("filepath", ""), image["filename"])
    texts = [entry["raw"] if "raw" in entry else " ".join(entry["tokens"]) for entry in image["sentences"]]
    image_id = normalize_image_id(image.get("cocoid", file.stem))
    return ImageAnnotation.from_captions(image_id, split, file.as_posix(), clean_captions(texts))


def _parse_coco_captions(document: dict[str, Any], split: str) -> list[ImageAnnotation]:
    texts_by_id = defaultdict(list)
    for entry in document["annotations"]:
        texts_by_id[normalize_image_id(entry["image_id"])].append(entry["caption"])
    annotations = []
    for image in document["images"]:
        image_id = normalize_image_id(image["id"])
        size = (int(image.get("width") or 0), int(image.get("height") or 0))
        captions = clean_captions(texts_by_id.pop(image_id, []))
        annotations.append(
            ImageAnnotation.from_captions(image_id, split, str(image.get("file_name") or ""), captions, size)
        )
    if texts_by_id:
        raise ValueError(f"has captions of image {next(iter(texts_by_id))}, which 'images' does not list")
    return annotations


def _parse_caption_mapping(document: dict[str, Any], split: str) -> list[ImageAnnotation]:
    """Parse {ID or file name: captions}. A caption is text, or {"caption": text} as pycocoevalcap has it."""
    annotations = []
    for name, value in document.items():
        entries = value if isinstance(value, list) else [value]
        captions = clean_captions(entry["caption"] if isinstance(entry, dict) else entry for entry in entries)
        annotations.append(
            ImageAnnotation.from_captions(name.strip(), split, name if has_image_suffix(name) else "", captions)
        )
    return annotations


def _read_instances(path: Path) -> list[ImageBoxes]:
    if path.suffix.lower() == ".xml":
        return read_cvat_xml(path)
    with open_json(path, _INSTANCES_FILE, drop_unused_coco_fields) as document:
        return parse_coco_instances(document)


def _attach_boxes(annotation: ImageAnnotation, image: ImageBoxes) -> ImageAnnotation:
    if image.size is None:
        raise ValueError(f"image {image.file_name or image.id} has no width and height")
    ground_truth = Detections.from_ground_truth(image.xyxy, tuple(image.labels))
    width, height = image.size
    return replace(annotation, width=width, height=height, ground_truth=ground_truth, has_box_annotations=True)
