"""Streaming writers for captions: text, JSON lines, CSV and COCO results."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any, TextIO

from nbt.results import LOW_CONFIDENCE, Caption

_Record = dict[str, Any]  # The result of `Caption.to_dict`.

_FORMULA_PREFIXES = ("=", "+", "-", "@")
_NUMBERED_STEM = re.compile(r"(?:COCO_\w+_)?([0-9]+)")


class OutputFormat(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"
    COCO = "coco"


def write_captions(
    captions: Iterable[Caption], output_format: OutputFormat, file: TextIO, details: bool = False
) -> None:
    """Write each caption to `file` as soon as `captions` yields it.

    With `details`, every format except COCO also has each caption's words, alternatives and regions.
    """
    writers = {
        OutputFormat.TEXT: _write_text,
        OutputFormat.JSONL: _write_jsonl,
        OutputFormat.CSV: _write_csv,
        OutputFormat.COCO: _write_coco,
    }
    records = (caption.to_dict(details) for caption in captions)
    writers[output_format](records, file)


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with control characters escaped so that a terminal does not interpret them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_PREFIXES) else cell


def unescape_formula(cell: str) -> str:
    """Undo `escape_formula`."""
    return cell[1:] if escape_formula(cell[1:]) == cell else cell


def parse_coco_id(path: str) -> int | None:
    """Return the number in a file name such as COCO_val2014_000000000042.jpg or 42.jpg; None for other names."""
    match = _NUMBERED_STEM.fullmatch(Path(path).stem)
    return int(match[1]) if match else None


def _write_text(records: Iterable[_Record], file: TextIO) -> None:
    for record in records:
        print(*map(escape_control_characters, _format_text_lines(record)), sep="\n", file=file)


def _format_text_lines(record: _Record) -> Iterator[str]:
    yield f"{record['image']}: {record['caption']}"
    confidence = record["confidence"]
    if confidence is not None and confidence < LOW_CONFIDENCE:
        yield f"  low confidence ({confidence:.2f})"
    elif confidence is not None and "words" in record:
        yield f"  confidence ({confidence:.2f})"
    for mention in record["mentions"]:
        boxes = " ".join(map(_format_box, mention["boxes"]))
        yield f"  {mention['text']} ({mention['label']}, {mention['score']:.2f}) {boxes}"
    for rank, alternative in enumerate(record.get("alternatives", ()), 1):
        yield f"  caption {rank} ({alternative['probability']:.2f}): {alternative['caption']}"
    for word in record.get("words", ()):
        line = f"  word {word['text']} ({word['confidence']:.2f})"
        runners_up = ", ".join(f"{name} {probability:.2f}" for name, probability in word["runners_up"].items())
        yield f"{line}, or else {runners_up}" if runners_up else line
    for region in record.get("regions", ()):
        yield f"  region {region['number']}: {region['label']} ({region['score']:.2f}) {_format_box(region['box'])}"


def _format_box(box: list[float]) -> str:
    return str([round(coordinate) for coordinate in box])


def _write_jsonl(records: Iterable[_Record], file: TextIO) -> None:
    for record in records:
        print(json.dumps(record), file=file)


def _write_csv(records: Iterable[_Record], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    for index, record in enumerate(records):
        if index == 0:
            writer.writerow(record.keys())
        writer.writerow(map(_format_csv_cell, record.values()))


def _format_csv_cell(value: object) -> str:
    if value is None:
        return ""
    return escape_formula(json.dumps(value) if isinstance(value, list) else str(value))


def _write_coco(records: Iterable[_Record], file: TextIO) -> None:
    """Write a JSON list. After an exception it stays unterminated, so a partial file cannot pass for a complete one.

    `image_id` is the number in the file name if no earlier entry has that number, and otherwise the path.
    """
    used_ids: set[int | str | None] = set()
    file.write("[")
    for index, record in enumerate(records):
        path = record["image"]
        number = parse_coco_id(path) if path else None
        image_id = path if number is None or number in used_ids else number
        used_ids.add(image_id)
        file.write(",\n" if index else "\n")
        file.write(json.dumps({"image_id": image_id, "file_name": path, "caption": record["caption"]}))
    file.write("\n]\n")
