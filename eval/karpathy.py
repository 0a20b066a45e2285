"""Select the COCO images that a script scores, from a directory with Karpathy's dataset_coco.json."""

import argparse
from collections.abc import Set
from pathlib import Path

from nbt.data.annotations import ImageAnnotation
from nbt.data.matching import locate_images
from nbt.data.readers.factory import read_annotations
from nbt.errors import NbtError, format_truncated_list

IDS_DIRECTORY = Path(__file__).parent / "ids"
MIN_REFERENCES = 5


def add_coco_argument(parser: argparse.ArgumentParser) -> None:
    """Add the positional argument `coco`."""
    parser.add_argument("coco", type=Path, help="the directory with dataset_coco.json, annotations/ and the images")


def select_listed_images(
    coco_directory: Path, image_ids: Set[str], subset: str | None = None
) -> tuple[list[ImageAnnotation], list[str]]:
    """Return the annotations and image paths of `image_ids`, in the order of dataset_coco.json.

    Raises:
        NbtError: An id is unknown, is not in `subset` (if given), or lacks its image file or enough references.
            Skipping it would silently change the scores.
    """
    candidates = [annotation for annotation in _read_karpathy(coco_directory) if annotation.id in image_ids]
    if subset:
        candidates = [annotation for annotation in candidates if annotation.split == subset]
    annotations, image_paths = _filter_scorable_images(candidates, coco_directory)
    missing_ids = image_ids - {annotation.id for annotation in annotations}
    if missing_ids:
        scope = f" of the {subset} split" if subset else ""
        raise NbtError(
            f"{coco_directory}: ids {format_truncated_list(sorted(missing_ids))} are not images{scope} with a file "
            f"and {MIN_REFERENCES} references; add the images, or use another id list"
        )
    return annotations, image_paths


def select_available_images(coco_directory: Path, subset: str) -> tuple[list[ImageAnnotation], list[str]]:
    """Return the annotations and image paths of all images of `subset` that have a file and enough references."""
    candidates = [annotation for annotation in _read_karpathy(coco_directory) if annotation.split == subset]
    annotations, image_paths = _filter_scorable_images(candidates, coco_directory)
    if not annotations:
        raise NbtError(
            f"{coco_directory}: no image of the {subset} split has a file and {MIN_REFERENCES} references; "
            "add COCO's val2014 images"
        )
    return annotations, image_paths


def _read_karpathy(coco_directory: Path) -> list[ImageAnnotation]:
    return read_annotations([coco_directory / "dataset_coco.json"])


def _filter_scorable_images(
    candidates: list[ImageAnnotation], coco_directory: Path
) -> tuple[list[ImageAnnotation], list[str]]:
    paths_by_id = locate_images(candidates, coco_directory) if candidates else {}
    annotations = [
        annotation
        for annotation in candidates
        if annotation.id in paths_by_id and len(annotation.captions) >= MIN_REFERENCES
    ]
    return annotations, [paths_by_id[annotation.id] for annotation in annotations]
