"""Flickr8k's three list files, which assign the images of its token file to splits."""

import logging
from dataclasses import replace
from pathlib import Path

from nbt.data.annotations import ImageAnnotation
from nbt.errors import NbtError
from nbt.io.files import read_ids

logger = logging.getLogger(__name__)

_LIST_FILES = {
    "train": "Flickr_8k.trainImages.txt",
    "val": "Flickr_8k.devImages.txt",
    "test": "Flickr_8k.testImages.txt",
}


def apply_split_lists(annotations: list[ImageAnnotation], directory: Path) -> list[ImageAnnotation]:
    """Return the annotations that the list files in `directory` name, each with its split.

    `annotations` are returned unchanged if they already have splits, or if no list names any of them.
    """
    paths_by_name = {path.name.lower(): path for path in directory.iterdir()}
    splits_by_file: dict[str, str] = {}
    for split, list_name in _LIST_FILES.items():
        if list_name.lower() in paths_by_name:
            splits_by_file |= {name.lower(): split for name in read_ids(paths_by_name[list_name.lower()])}
    listed = [annotation for annotation in annotations if annotation.file.lower() in splits_by_file]
    if not listed or any(annotation.split for annotation in annotations):
        return annotations
    for split, list_name in _LIST_FILES.items():
        if split not in splits_by_file.values():
            raise NbtError(f"{directory}: has some of Flickr8k's lists, but {list_name} is missing or empty; add it")
    logger.info("Reading the splits from Flickr8k's lists; %d images are in none", len(annotations) - len(listed))
    return [replace(annotation, split=splits_by_file[annotation.file.lower()]) for annotation in listed]
