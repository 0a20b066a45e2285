"""Reading a table of file names and captions, with optional splits and boxes."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from nbt.data.annotations import SPLIT_NAMES, ImageAnnotation, clean_captions, infer_split_name, parse_split_name
from nbt.data.matching import match_images
from nbt.errors import NbtError, format_truncated_list
from nbt.io.box_tables import parse_table_boxes
from nbt.io.boxes import convert_to_detections
from nbt.io.files import wrap_parse_errors
from nbt.io.images import read_image_size
from nbt.io.paths import normalize_file_name
from nbt.io.tables import FILE_COLUMNS, Column, Table, parse_json_cell, read_table
from nbt.structures import LabelledBox, normalize_label

logger = logging.getLogger(__name__)

_REMEDY = "each row needs a file_name and a caption (see docs/formats.md)"

_METADATA_WORDS = "ids?|no|num|number|index|count|len|length|score|author|source|lang|language|date|type|status"
_QUALIFIER = rf"(?!(?:{_METADATA_WORDS})(?:_|$))[^\W\d_]+"  # one word, such as "en"
_PLAIN = r"(?:image_|photo_)?(?:{0})s?_?\d*"
_QUALIFIED = rf"(?:{_QUALIFIER}_(?:{{0}})s?|(?:{{0}})s?_{_QUALIFIER})_?\d*"
_CAPTION_SYNONYMS = "sentence|text|description"
_CAPTION_COLUMNS = (  # from the best to the worst
    _PLAIN.format("caption"),
    _QUALIFIED.format("caption") + "|" + _PLAIN.format(_CAPTION_SYNONYMS),
    _QUALIFIED.format(_CAPTION_SYNONYMS),
    _PLAIN.format("comment|raw|prompt"),
)
_SPLIT_SYNONYMS = "subset|partition|set"


class _Columns(NamedTuple):
    file: Column
    captions: list[Column]
    split: Column | None


@dataclass
class _ImageRows:
    """The merged rows of one image."""

    captions: list[str] = field(default_factory=list)
    distinct_captions: set[str] = field(default_factory=set)
    split: str = ""
    boxes: dict[tuple[object, ...], LabelledBox] | None = None  # by label and corners, so that a repeat counts once

    def add_row(self, captions: Sequence[str], split: str, boxes: list[LabelledBox] | None) -> None:
        if split and self.split and split != self.split:
            raise ValueError(f"this image is in {split} here, and in {self.split} above")
        self.split = self.split or split
        if boxes is not None:  # A table with one row per box repeats the caption.
            captions = [caption for caption in captions if caption not in self.distinct_captions]
            self.boxes = self.boxes or {}
            self.boxes |= {(normalize_label(box.label), *box.box): box for box in boxes}
        self.captions += captions
        self.distinct_captions.update(captions)


def read_caption_table(path: Path, image_directory: Path) -> list[ImageAnnotation]:
    """Read a CSV, TSV or JSON Lines file. Flickr8k's token file is a TSV file without a header."""
    table = read_table(path, _CAPTION_COLUMNS, (*FILE_COLUMNS, "id"), _REMEDY, ("file_name", "caption", "split"))
    return parse_caption_table(table, image_directory)


def parse_caption_table(table: Table, image_directory: Path) -> list[ImageAnnotation]:
    """Return one annotation per file name, which is also its ID. An image may have any number of rows."""
    columns = _choose_columns(table)
    _check_truncated_captions(table, columns.captions[-1])
    images: dict[str, _ImageRows] = defaultdict(_ImageRows)
    first_spellings: dict[str, str] = {}
    uncaptioned_rows = []
    for (location, cells), boxes in zip(table.rows, parse_table_boxes(table, is_box_file=False), strict=True):
        with wrap_parse_errors(location, "put quotation marks around a caption that contains the delimiter"):
            split = parse_split_name(str(cells.get(columns.split.key, ""))) if columns.split else ""
        with wrap_parse_errors(location, _REMEDY):
            captions = [text for column in columns.captions for text in _parse_captions(cells.get(column.key, ""))]
            if columns.file.key not in cells:
                if captions or boxes:
                    raise ValueError(f"names no image in the column '{columns.file.name}'")
                continue
            name = _merge_case_variants(normalize_file_name(cells[columns.file.key]), first_spellings, image_directory)
            images[name].add_row(captions, split, boxes)
        if not captions and not boxes:
            uncaptioned_rows.append(location.removeprefix(f"{table.path}, "))
    if uncaptioned_rows:
        rows = format_truncated_list(uncaptioned_rows)
        logger.warning("%s: these rows have too few cells or an empty caption: %s", table.path, rows)

    names_without_split = [name for name, image in images.items() if not image.split]
    if 0 < len(names_without_split) < len(images):
        raise NbtError(
            f"{table.path}: {names_without_split[0]} has no split, though other images do; "
            "give a split to every image or to none"
        )
    default_split = infer_split_name(table.path.stem)
    annotations = [
        ImageAnnotation.from_captions(name, image.split or default_split, name, tuple(image.captions))
        for name, image in images.items()
    ]
    return _add_boxes(annotations, images, image_directory)


def _choose_columns(table: Table) -> _Columns:
    def has_split_names(column: Column) -> bool:
        return any(str(value).lower() in SPLIT_NAMES for value in table.iterate_values(column))

    caption_columns = _choose_caption_columns(table)
    file_column = table.choose_file_column() or table.choose_column(table.find_columns(["id"]), "file names")
    if file_column is None:
        raise NbtError(f"{table.path}: has no file names; {_REMEDY}")
    split_candidates = table.find_columns(["split"]) or table.find_columns([_SPLIT_SYNONYMS], has_split_names)
    split_column = table.choose_column(split_candidates, "splits")

    caption_names = ", ".join(f"'{column.name}'" for column in caption_columns)
    summary = f"file names from '{file_column.name}' and captions from {caption_names}"
    if split_column and has_split_names(split_column):
        summary = f"splits from '{split_column.name}', {summary}"
    logger.info("%s: reading %s", table.path, summary)
    return _Columns(file_column, caption_columns, split_column)


def _choose_caption_columns(table: Table) -> list[Column]:
    """Return the best-named caption column, or all of a numbered series such as caption_1 and caption_2."""
    columns = table.find_columns(_CAPTION_COLUMNS)
    if not columns:
        raise NbtError(f"{table.path}: has no captions; {_REMEDY}")
    seen_keys: dict[str, Column] = {}
    for column in columns:
        if column.key in seen_keys:
            table.choose_column([seen_keys[column.key], column], "captions")
        seen_keys[column.key] = column
    series = {column.key.rstrip("0123456789_"): column for column in columns}
    table.choose_column(list(series.values()), "captions")
    if not any(map(table.has_values, columns)):
        raise NbtError(f"{table.path}: the caption column '{columns[0].name}' is empty; fill it in or remove it")
    return columns


def _check_truncated_captions(table: Table, caption_column: Column) -> None:
    """Raise NbtError for text in an unnamed column after the captions, which an unquoted delimiter leaves there."""
    unnamed_key = f"#{table.columns.index(caption_column) + 1}"
    for row in table.rows:
        if unnamed_key in row.cells:
            raise NbtError(
                f"{row.location}: {row.cells[unnamed_key]!r:.60} is in an unnamed column after the caption; "
                "put quotation marks around a caption that contains the delimiter, or name the column"
            )


def _parse_captions(cell: Any) -> tuple[str, ...]:
    """Return the captions in `cell`, which holds one caption or a JSON list of them."""
    if isinstance(cell, str) and re.match(r"\[\s*'", cell):
        raise ValueError("a list of captions must be JSON, with double quotation marks")
    is_list = isinstance(cell, list) or (isinstance(cell, str) and re.match(r'\[\s*["\]]', cell))
    return clean_captions(parse_json_cell(cell) if is_list else [cell])


def _merge_case_variants(name: str, first_spellings: dict[str, str], image_directory: Path) -> str:
    """Return the first spelling of `name` in any letter case, unless the two spellings are different files."""
    first_spelling = first_spellings.setdefault(name.casefold(), name)
    if name == first_spelling:
        return name
    path = image_directory / name
    first_path = image_directory / first_spelling
    return name if path.exists() and first_path.exists() and not path.samefile(first_path) else first_spelling


def _add_boxes(
    annotations: list[ImageAnnotation], images: dict[str, _ImageRows], image_directory: Path
) -> list[ImageAnnotation]:
    """Add the boxes of each image that can be read, since pixels are converted to fractions of its size."""
    if all(image.boxes is None for image in images.values()):
        return annotations
    image_paths = match_images(annotations, image_directory)
    boxed_annotations = []
    for annotation in annotations:
        boxes = images[annotation.id].boxes
        image_path = image_paths.get(annotation.id)
        size = read_image_size(image_path) if image_path and boxes is not None else None
        if size and boxes is not None:
            ground_truth = convert_to_detections(boxes.values(), *size, image_path)
            annotation = replace(
                annotation, width=size[0], height=size[1], ground_truth=ground_truth, has_box_annotations=True
            )
        boxed_annotations.append(annotation)
    return boxed_annotations
