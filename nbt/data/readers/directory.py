"""Reading an image directory that has metadata tables, or a sidecar .txt file for each image."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from nbt.data.annotations import SPLIT_NAMES, ImageAnnotation, clean_captions
from nbt.data.readers.table import read_caption_table
from nbt.errors import NbtError, format_truncated_list
from nbt.io.files import read_text, wrap_parse_errors
from nbt.io.paths import PathIndex, find_files, find_images

logger = logging.getLogger(__name__)

_METADATA_FILES = {"metadata.csv", "metadata.jsonl", "metadata.tsv"}


def read_directory(directory: Path, image_directory: Path) -> list[ImageAnnotation]:
    """Read the captions in `directory`. Subdirectories named for splits, such as train/, give the splits."""
    paths = [Path(path) for path in find_files(directory)]
    metadata_paths = [path for path in paths if path.name.lower() in _METADATA_FILES]
    annotations = []
    for path in metadata_paths:
        annotations += _read_metadata(path, directory, image_directory)
    if not metadata_paths:
        sidecar_paths = [path for path in paths if path.suffix.lower() == ".txt"]
        annotations = _read_sidecars(sidecar_paths, directory, image_directory)

    splits = [annotation.split or _get_directory_split(annotation.file) for annotation in annotations]
    if any(splits) and not all(splits):
        file = annotations[splits.index("")].file
        raise NbtError(f"{directory}: {file} has no split, though other images do; move it to a split's directory")
    return [replace(annotation, split=split) for annotation, split in zip(annotations, splits, strict=True)]


def _get_directory_split(file: str) -> str:
    return SPLIT_NAMES.get(file.partition("/")[0].lower(), "")


def _read_metadata(path: Path, directory: Path, image_directory: Path) -> list[ImageAnnotation]:
    """Read a metadata table, whose file names are relative to its own directory."""
    subdirectory = path.parent.relative_to(directory)
    annotations = []
    for annotation in read_caption_table(path, image_directory / subdirectory):
        file = (subdirectory / annotation.file).as_posix()
        annotations.append(replace(annotation, id=file, file=file))
    return annotations


def _read_sidecars(sidecar_paths: list[Path], directory: Path, image_directory: Path) -> list[ImageAnnotation]:
    """Read files named NAME.txt or NAME.jpg.txt, which have one caption per line."""
    images = [Path(path).relative_to(image_directory).as_posix() for path in find_images(image_directory)]
    index = PathIndex(images)
    captions: dict[str, list[str]] = defaultdict(list)
    unmatched_paths = []
    for path in sidecar_paths:
        name = path.relative_to(directory).with_suffix("")
        candidates = index.find_paths(name.as_posix())
        if candidates and image_directory.samefile(directory):  # A sidecar is then in its image's own directory.
            candidates = [image for image in candidates if Path(image).parent == name.parent]
        if len(candidates) > 1:
            raise NbtError(
                f"{path}: matches both {candidates[0]} and {candidates[1]}; rename it to {Path(candidates[0]).name}.txt"
            )
        if candidates:
            captions[candidates[0]] += _read_sidecar(path)
        else:
            unmatched_paths.append(str(path))

    if not any(captions.values()):
        raise NbtError(f"{directory}: has no captions; put a .txt file next to each image, or add a metadata.jsonl")
    if unmatched_paths:
        logger.warning("Skipping caption files that have no image: %s", format_truncated_list(unmatched_paths))
    uncaptioned_images = [image for image in images if not captions[image]]
    if uncaptioned_images:
        logger.warning("Skipping images that have no caption: %s", format_truncated_list(uncaptioned_images))
    return [
        ImageAnnotation.from_captions(image, "", image, tuple(captions[image])) for image in images if captions[image]
    ]


def _read_sidecar(path: Path) -> tuple[str, ...]:
    text = read_text(path)
    with wrap_parse_errors(str(path), "expected one caption per line"):
        if text.strip() and not any(map(str.isalpha, text)):  # such as a YOLO label file
            raise ValueError("contains no words")
        return clean_captions(text.splitlines())
