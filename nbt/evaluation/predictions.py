"""`Predictions`: one system's captions, their results files, and their alignment with the references."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbt.data.annotations import MAX_CAPTION_LENGTH, ImageAnnotation
from nbt.data.matching import ImageKey, match_annotations
from nbt.data.splits import to_json_id
from nbt.errors import NbtError, format_truncated_list
from nbt.io.files import read_text, wrap_parse_errors, write_atomically
from nbt.io.paths import normalize_image_id
from nbt.io.tables import FILE_COLUMNS, parse_json_cell, read_table
from nbt.output.formats import parse_coco_id, unescape_formula
from nbt.results import Caption, Mention

_Entry = dict[str, Any]

_REMEDY = (
    'expected a COCO results file, [{"image_id": 42, "caption": "..."}, ...], or the jsonl or csv output of nbt caption'
)


@dataclass(frozen=True)
class Predictions:
    name: str
    captions: dict[str, Caption]  # By image id, or by path if there is no id. `Caption.image` is the file name, if any.

    @property
    def is_grounded(self) -> bool:
        return any(caption.mentions for caption in self.captions.values())

    def align_ids(self, records: Sequence[ImageAnnotation]) -> "Predictions":
        """Return these captions keyed by the ids of `records`, matched by file name wherever both sides have one."""
        keys = [_build_image_key(image_id, caption.image) for image_id, caption in self.captions.items()]
        matches = match_annotations(keys, records, self.name)
        aligned = {}
        unmatched = []
        for (image_id, caption), record in zip(self.captions.items(), matches, strict=True):
            if record is None:
                unmatched.append(caption.image or image_id)
            else:
                aligned[record.id] = caption
        if unmatched:
            raise NbtError(
                f"{self.name}: images {format_id_list(unmatched)} are not in the references; "
                "remove their captions, or give references that include them"
            )
        return Predictions(self.name, aligned)


def sort_ids(image_ids: Iterable[str]) -> list[str]:
    """Sort `image_ids` so that numeric ids are in numeric order."""
    return sorted(image_ids, key=lambda image_id: (len(image_id), image_id))


def format_id_list(image_ids: Iterable[str]) -> str:
    """Return the first few `image_ids`, for an error message."""
    return format_truncated_list(sort_ids(image_ids))


def read_predictions(path: Path) -> Predictions:
    """Read a COCO results file, or the `jsonl` or `csv` output of `nbt caption`. Boxes are optional."""
    entries = _read_entries(path)
    if not entries:
        raise NbtError(f"{path}: has no captions; {_REMEDY}")
    image_ids = []
    captions = []
    for location, entry in entries:
        with wrap_parse_errors(location, _REMEDY):
            image_id, caption = _parse_entry(entry)
        image_ids.append(image_id)
        captions.append(caption)

    repeated_ids = [image_id for image_id, count in Counter(image_ids).items() if count > 1]
    if repeated_ids:
        raise NbtError(f"{path}: has more than one caption for ids {format_id_list(repeated_ids)}; keep one for each")
    return Predictions(path.stem, dict(zip(image_ids, captions, strict=True)))


def write_predictions(predictions: Predictions, path: Path) -> None:
    """Write a COCO results file whose entries also have each caption's file name, size, template and mentions."""
    lines = []
    for image_id, caption in predictions.captions.items():
        record = caption.to_dict()
        file_name = record.pop("image")
        entry: _Entry = {"image_id": to_json_id(image_id)}
        if file_name:
            entry["file_name"] = file_name
        lines.append(json.dumps(entry | record))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def _build_image_key(image_id: str, file_name: str | None) -> ImageKey:
    """An entry with only a path gets the id that the `coco` format would write, for references with no file names."""
    number = parse_coco_id(image_id) if image_id == file_name else None
    return ImageKey(image_id if number is None else str(number), file_name)


def _read_entries(path: Path) -> list[tuple[str, _Entry]]:
    """Return each entry with its location. The format is identified by content, since any file name is allowed."""
    text = read_text(path, _REMEDY)
    if not text.lstrip().startswith("["):
        return _read_table_entries(path)
    with wrap_parse_errors(str(path), _REMEDY):
        return [(f"{path}, entry {number}", entry) for number, entry in enumerate(json.loads(text), 1)]


def _read_table_entries(path: Path) -> list[tuple[str, _Entry]]:
    """Convert the rows of a CSV or JSON Lines file to COCO results entries."""
    table = read_table(path, ["caption"], FILE_COLUMNS, _REMEDY)
    file_column = table.choose_file_column()
    if file_column is None or not any("caption" in row.cells for row in table.rows):
        raise NbtError(f"{path}: has no rows with the columns 'image' and 'caption'; {_REMEDY}")
    entries = []
    for location, cells in table.rows:
        entry: _Entry = {"caption": ""}  # A row omits its empty cells.
        for key, value in cells.items():
            entry[key] = unescape_formula(value) if isinstance(value, str) else value
        if file_column.key != "image_id":
            entry["file_name"] = entry.get(file_column.key)
        with wrap_parse_errors(location, _REMEDY):
            entry["mentions"] = parse_json_cell(entry.get("mentions"))
        entries.append((location, entry))
    return entries


def _parse_entry(entry: _Entry) -> tuple[str, Caption]:
    """Return the entry's id, or its file name if it has no id, and its caption."""
    file_name = entry.get("file_name") or entry.get("image") or None
    if not isinstance(file_name, str | None):
        raise ValueError(f"the file name {file_name!r:.80} is not text")
    if file_name is None and "image_id" not in entry:
        raise ValueError("the entry has neither an 'image_id' nor a file name")
    image_id = file_name if file_name and "image_id" not in entry else normalize_image_id(entry["image_id"])

    text = entry["caption"]
    if not isinstance(text, str):
        raise ValueError(f"the caption of image {image_id} is not text")
    if len(text) > MAX_CAPTION_LENGTH:
        raise ValueError(f"the caption of image {image_id} has over {MAX_CAPTION_LENGTH:,} characters")

    mentions = tuple(map(_parse_mention, entry.get("mentions") or ()))
    width, height = (int(float(entry["width"])), int(float(entry["height"]))) if mentions else (1, 1)
    if min(width, height) < 1:
        raise ValueError(f"the size of image {image_id} is {width} x {height}, which is not positive")
    return image_id, Caption(file_name, width, height, text, entry.get("template", text), mentions)


def _parse_mention(record: _Entry) -> Mention:
    mention = Mention.from_dict(record)
    if not (isinstance(mention.text, str) and isinstance(mention.label, str)):
        raise ValueError(f"a mention's text {mention.text!r:.80} and label {mention.label!r:.80} must be strings")
    if len(mention.span) != 2:
        raise ValueError(f"the span of '{mention.text:.80}' is not two integers")
    for x1, y1, x2, y2 in mention.boxes:
        if not (0 <= x2 - x1 < math.inf and 0 <= y2 - y1 < math.inf):
            raise ValueError(f"the box {[x1, y1, x2, y2]} of '{mention.text:.80}' is not a finite x1, y1, x2, y2")
    start, end = map(int, mention.span)
    return replace(mention, span=(start, end))
