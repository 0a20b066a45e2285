"""The joins between annotations and everything else: results, boxes and image files.

Entries are joined by file name wherever both sides have one, because the numeric IDs of separate files need not agree.
"""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from nbt.data.annotations import ImageAnnotation
from nbt.errors import NbtError, format_truncated_list
from nbt.io.boxes import has_same_aspect_ratio
from nbt.io.images import read_image_size
from nbt.io.paths import PathIndex, find_images, has_image_suffix, split_path

logger = logging.getLogger(__name__)

_COCO_2014_PREFIX = re.compile(r"^coco_[a-z]+201[45]_")  # COCO 2017 has the same images without this prefix.


class ImageKey(NamedTuple):
    """How another file refers to an image. Either field may be missing."""

    id: str | None
    file_name: str | None


class NoMatchError(NbtError):
    """Two inputs that should describe the same images have no image in common."""


def match_annotations(
    keys: Sequence[ImageKey], annotations: Sequence[ImageAnnotation], source: object
) -> list[ImageAnnotation | None]:
    """Return the annotation of each key, or None where it has none. `source` names the keys' file in errors.

    Raises NoMatchError if no key matches, and NbtError if a key matches two annotations or two keys match one.
    """
    index = _AnnotationIndex(annotations)
    matches: list[ImageAnnotation | None] = [None] * len(keys)
    key_indices_by_id = defaultdict(list)
    for key_index, key in enumerate(keys):
        candidates = index.find_candidates(key)
        if len(candidates) > 1:
            raise NbtError(
                f"{source}: {_format_key(key)} matches both {candidates[0].file} and {candidates[1].file} in the "
                "annotations; use paths that identify one image"
            )
        if candidates:
            key_indices_by_id[candidates[0].id].append(key_index)
    if not key_indices_by_id:
        example = f" (such as {_format_key(keys[0])})" if keys else ""
        expected = f" (such as {annotations[0].file or annotations[0].id})" if annotations else ""
        raise NoMatchError(
            f"{source}: none of its {len(keys):,} images{example} is in the annotations{expected}; "
            "use files that name the same images"
        )
    for image_id, key_indices in key_indices_by_id.items():
        annotation = index.annotations_by_id[image_id]
        if len(key_indices) > 1:  # "1.jpg" takes precedence over "thumbnails/1.jpg".
            key_indices = [i for i in key_indices if keys[i].file_name == annotation.file] or key_indices
        if len(key_indices) > 1:
            first, second = (_format_key(keys[i]) for i in key_indices[:2])
            raise NbtError(
                f"{source}: {first} and {second} both match the annotated image {annotation.file or image_id}; "
                "list each image once, by a path that identifies it"
            )
        matches[key_indices[0]] = annotation
    return matches


def match_images(annotations: Sequence[ImageAnnotation], image_directory: Path) -> dict[str, str]:
    """Return the image path of each annotation that has one, by ID.

    The path is the stated one under `image_directory`, or else the one unclaimed file there that matches the name.
    """
    image_paths = {}
    for annotation in annotations:
        stated_path = os.path.join(image_directory, annotation.file)
        if os.path.isfile(stated_path):
            image_paths[annotation.id] = stated_path
    unmatched = [annotation for annotation in annotations if annotation.file and annotation.id not in image_paths]
    if not unmatched:
        return image_paths

    claimed_paths = set(map(os.path.normpath, image_paths.values()))
    unclaimed_paths = (path for path in find_images(image_directory) if os.path.normpath(path) not in claimed_paths)
    index = PathIndex(os.path.relpath(path, image_directory) for path in unclaimed_paths)
    base_name_counts = Counter(_get_base_name(annotation.file) for annotation in annotations)
    claimants: dict[str, str] = {}
    for annotation in unmatched:
        candidates = index.find_paths(annotation.file)
        base_name = _get_base_name(annotation.file)
        if not candidates and base_name_counts[base_name] == 1:
            candidates = index.find_paths(base_name)
        if not candidates:
            continue
        if len(candidates) > 1:
            raise NbtError(
                f"{image_directory}: {candidates[0]} and {candidates[1]} both match {annotation.file}; "
                "remove one, or annotate the full path"
            )
        claimant = claimants.setdefault(candidates[0], annotation.file)
        if claimant != annotation.file:
            raise NbtError(
                f"{image_directory}: {candidates[0]} matches both {claimant} and {annotation.file}; "
                "annotate each image with its own path"
            )
        image_paths[annotation.id] = os.path.join(image_directory, candidates[0])
    return image_paths


def locate_images(annotations: Sequence[ImageAnnotation], image_directory: Path) -> dict[str, str]:
    """Return `match_images(annotations, image_directory)`, but raise NbtError if the directory is the wrong one."""
    if not image_directory.is_dir():
        raise NbtError(f"{image_directory}: no such directory; expected the directory that contains the images")
    image_paths = match_images(annotations, image_directory)
    parent = image_directory.resolve().parent
    for annotation in annotations:
        outside_path = os.path.join(parent, annotation.file)
        if annotation.id not in image_paths and os.path.isfile(outside_path):
            raise NbtError(f"{image_directory}: {outside_path} is outside it; use {parent} as the image directory")
    if not image_paths:
        raise NoMatchError(
            f"{image_directory}: contains none of the {len(annotations):,} annotated images, such as "
            f"{annotations[0].file or annotations[0].id}; use the directory that contains them as the image directory"
        )
    return image_paths


def drop_misaligned_boxes(
    annotations: Sequence[ImageAnnotation], image_paths: Mapping[str, str]
) -> list[ImageAnnotation]:
    """Return `annotations` without the boxes of images whose aspect ratio differs from the annotated one.

    Such boxes were drawn on a rotated or cropped copy. `image_paths` maps annotation IDs to image files.
    """
    checked = []
    mismatches = []
    for annotation in annotations:
        if len(annotation.ground_truth) and annotation.width and annotation.id in image_paths:
            size = read_image_size(image_paths[annotation.id])
            if size and not has_same_aspect_ratio(size, (annotation.width, annotation.height)):
                mismatches.append(
                    f"{annotation.file} is {size[0]} x {size[1]}, not {annotation.width} x {annotation.height}"
                )
                annotation = ImageAnnotation.from_captions(
                    annotation.id, annotation.split, annotation.file, annotation.captions
                )
        checked.append(annotation)
    if mismatches:
        logger.warning(
            "Ignoring the boxes of images whose annotated size is not their upright size: %s",
            format_truncated_list(mismatches),
        )
    return checked


class _AnnotationIndex:
    def __init__(self, annotations: Sequence[ImageAnnotation]) -> None:
        self.annotations_by_id = {annotation.id: annotation for annotation in annotations}
        self._annotations_by_file = defaultdict(list)
        for annotation in annotations:
            if annotation.file:
                self._annotations_by_file[annotation.file].append(annotation)

    @cached_property
    def _base_name_counts(self) -> Counter[str]:
        return Counter(file.rpartition("/")[2] for file in self._annotations_by_file)

    @cached_property
    def _files(self) -> PathIndex:
        return PathIndex(self._annotations_by_file)

    def find_candidates(self, key: ImageKey) -> list[ImageAnnotation]:
        """Return the annotations that match `key` best."""
        same_id = self.annotations_by_id.get(key.id or "")
        if same_id and (not key.file_name or self._has_file_name(same_id, key.file_name)):
            return [same_id]
        files = self._files.find_paths(key.file_name or key.id or "")  # An ID that is not annotated may be a path.
        if files:
            return [annotation for file in files for annotation in self._annotations_by_file[file]]
        if same_id is None:
            return []
        # The paths differ. The ID decides if the annotation has no file name, or if only the directories differ.
        names = {_COCO_2014_PREFIX.sub("", _get_base_name(name)) for name in (key.file_name or "", same_id.file)}
        return [same_id] if len(names) == 1 or not has_image_suffix(same_id.file) else []

    def _has_file_name(self, annotation: ImageAnnotation, file_name: str) -> bool:
        """Return whether `file_name` is the annotation's path or its unique base name. This needs no path index."""
        if annotation.file == file_name:
            return True
        return annotation.file.endswith(f"/{file_name}") and self._base_name_counts[file_name] == 1


def _get_base_name(path: str) -> str:
    parts = split_path(path)
    return parts[-1] if parts else ""


def _format_key(key: ImageKey) -> str:
    return key.file_name or f"ID {key.id}"
