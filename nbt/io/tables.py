"""Reading tables from CSV, TSV, JSON Lines and JSON files, and choosing their columns by name."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from nbt.errors import NbtError
from nbt.io.files import read_text, wrap_parse_errors
from nbt.io.paths import has_image_suffix, normalize_file_name

# Patterns of normalized column names, from the best to the worst.
FILE_COLUMNS = (
    "(image_|img_|photo_)?file_?name",
    "(file|image|img|photo)_?(path|file|name)",
    "file|path",
    "image|img|photo",
    "image_?id",
)

_DELIMITERS = "\t,;|"
_MAX_HEADER_LINE = 30  # Titles, notes and empty rows may precede the header.
_MAX_CELL_LENGTH = 2**31 - 1  # the largest limit that the csv module accepts on every platform

Cells = dict[str, Any]


class Row(NamedTuple):
    location: str  # such as "captions.csv, line 3"
    cells: Cells  # the non-empty cells, by normalized column name


class Column(NamedTuple):
    name: str  # as written in the file
    key: str  # in `Row.cells`; "#N" for the unnamed column at index N


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[Column]
    rows: list[Row]

    @cached_property
    def _first_values(self) -> Cells:
        values: Cells = {}
        for row in reversed(self.rows):
            values.update(row.cells)
        return values

    def has_values(self, column: Column) -> bool:
        return column.key in self._first_values

    def iterate_values(self, column: Column) -> Iterator[Any]:
        """Yield the non-empty cells of `column`."""
        return (row.cells[column.key] for row in self.rows if column.key in row.cells)

    def find_columns(self, patterns: Sequence[str], accept: Callable[[Column], bool] | None = None) -> list[Column]:
        """Return the columns that pass `accept` and match the first of `patterns` that any such column matches."""
        for pattern in patterns:
            columns = list(filter(accept, (column for column in self.columns if re.fullmatch(pattern, column.key))))
            if columns:
                return columns
        return []

    def choose_column(self, candidates: Sequence[Column], role: str) -> Column | None:
        """Return the only one of `candidates`, or None. Raises NbtError if two could hold the `role`."""
        if len(candidates) > 1:
            raise NbtError(
                f"{self.path}: the columns '{candidates[0].name}' and '{candidates[1].name}' could both hold "
                f"the {role}; rename or remove one"
            )
        return candidates[0] if candidates else None

    def has_image_names(self, column: Column) -> bool:
        """Return whether the first non-empty cell of `column` is the name of an image file."""
        return _is_image_name(self._first_values.get(column.key))

    def choose_file_column(self) -> Column | None:
        """Return the column that identifies the images: by its name, or else by its content."""
        candidates = self.find_columns(FILE_COLUMNS, self.has_image_names)
        candidates = candidates or self.find_columns(FILE_COLUMNS) or self.find_columns([".*"], self.has_image_names)
        return self.choose_column(candidates, "file names")


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    end: int  # the index of the first line after the header


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str], remedy: str, default_names: Sequence[str] = ()
) -> Table:
    """Read a delimited table, JSON Lines, or a JSON list of objects.

    Args:
        path: the file.
        required: patterns of normalized column names. The header is a line in which a cell matches one.
        optional: further patterns. A line that also matches one of these is preferred, so a title is skipped.
        remedy: the end of the error message for a file without a header.
        default_names: the columns of a file without a header, whose lines start with an image's file name.
    """
    text = read_text(path)
    if re.match(r"\s*\[\s*{", text):
        with wrap_parse_errors(str(path), "expected a JSON list of objects"):
            return parse_json_table(json.loads(text), path)
    if path.suffix.lower() == ".jsonl" or re.match(r"\s*{", text):
        return _parse_json_lines(text, path)
    csv.field_size_limit(_MAX_CELL_LENGTH)
    lines = io.StringIO(text).readlines()
    header = _find_header(lines, "|".join(required), "|".join(optional), default_names)
    if header is None:
        raise NbtError(f"{path}: found no header row in the first {_MAX_HEADER_LINE} lines; {remedy}")
    return _parse_delimited_lines(lines, header, path)


def parse_json_table(document: Any, path: Path) -> Table:
    """Return the table of a JSON list of objects, such as a Label Studio export. Raises ValueError."""
    if not isinstance(document, list):
        raise ValueError(f"the document is a {type(document).__name__}, not a list")
    entries = {f"{path}, entry {number}": entry for number, entry in enumerate(document, 1)}
    return _build_json_table(entries, path)


@lru_cache(maxsize=1024)
def normalize_column_name(name: str) -> str:
    """Return `name` in snake case: "File Name", "file-name" and "fileName" all become "file_name"."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name)
    return re.sub(r"[\W_]+", "_", separated.lower()).strip("_")


def normalize_cells(entry: Mapping[str, Any]) -> Cells:
    """Return the non-empty values of a JSON object by normalized name, with strings stripped."""
    cells = {}
    for name, value in entry.items():
        if isinstance(value, str):
            value = value.strip()
        if value is not None and value != "":
            cells[normalize_column_name(name)] = value
    return cells


def parse_json_cell(value: Any) -> Any:
    """Return a list or an object, which a delimited table stores as JSON text."""
    return json.loads(value) if isinstance(value, str) else value


def _is_image_name(value: Any) -> bool:
    return isinstance(value, str) and has_image_suffix(normalize_file_name(value))


def _parse_json_lines(text: str, path: Path) -> Table:
    entries = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        location = f"{path}, line {line_number}"
        if line.strip():
            with wrap_parse_errors(location, "expected one JSON object per line"):
                entries[location] = json.loads(line)
    return _build_json_table(entries, path)


def _build_json_table(entries_by_location: Mapping[str, Any], path: Path) -> Table:
    names: dict[str, None] = {}
    rows = []
    for location, entry in entries_by_location.items():
        with wrap_parse_errors(location, "expected a JSON object"):
            if isinstance(entry.get("data"), dict) and {"annotations", "predictions"} & entry.keys():
                entry = _flatten_label_studio_task(entry)
            names.update(dict.fromkeys(entry))
            rows.append(Row(location, normalize_cells(entry)))
    return Table(path, [Column(name, normalize_column_name(name)) for name in names], rows)


def _flatten_label_studio_task(task: dict[str, Any]) -> dict[str, Any]:
    """Return a task of Label Studio's JSON export as a row: its data, its text areas and its rectangles."""
    texts: dict[str, list[str]] = {}
    boxes = []
    for annotation in task.get("annotations") or task.get("predictions") or ():
        for result in () if annotation.get("was_cancelled") else annotation["result"]:
            if result["type"] == "textarea":
                texts.setdefault(result["from_name"], []).extend(result["value"]["text"])
            elif result["type"] == "rectanglelabels":
                boxes.append(result | result["value"])
    return task["data"] | texts | ({"boxes": boxes} if boxes else {})


def _find_header(lines: list[str], required: str, optional: str, default_names: Sequence[str]) -> _Header | None:
    """Return the last of the best-matching lines before the first row that names an image file."""
    header = None
    best_rank = (0, 0)
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        if header and index < header.end:
            continue
        is_data = False
        for delimiter in sorted((mark for mark in _DELIMITERS if mark in line), key=line.index):
            reader = csv.reader(lines[index : index + _MAX_HEADER_LINE], delimiter=delimiter, skipinitialspace=True)
            names = [name.strip() for name in next(reader)]
            if sum(map(bool, names)) < 2:
                continue
            if default_names and not header and _is_image_name(names[0]):
                return _Header(list(default_names), delimiter, index)
            is_data = is_data or any(map(_is_image_name, names))
            keys = list(map(normalize_column_name, names))
            rank = (any(re.fullmatch(optional, key) for key in keys) + 1, index)
            is_repeated = header is not None and names == header.names
            if rank > best_rank and not is_data and not is_repeated and any(re.fullmatch(required, k) for k in keys):
                header = _Header(names, delimiter, index + reader.line_num)
                best_rank = rank
        if is_data and header:
            break
    return header


def _parse_delimited_lines(lines: list[str], header: _Header, path: Path) -> Table:
    columns = [Column(name, normalize_column_name(name) or f"#{index}") for index, name in enumerate(header.names)]
    try:
        return Table(path, columns, _parse_rows(lines, header, columns, path, csv.QUOTE_MINIMAL))
    except NbtError:
        if header.delimiter in ",;":
            raise
    # Files with tabs or bars, such as Flickr's, often treat quotation marks as ordinary characters.
    return Table(path, columns, _parse_rows(lines, header, columns, path, csv.QUOTE_NONE))


def _parse_rows(lines: list[str], header: _Header, columns: list[Column], path: Path, quoting: Any) -> list[Row]:
    delimiter = header.delimiter
    reader = csv.reader(lines[header.end :], delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    rows = []
    line_number = header.end + 1
    try:
        for record in reader:
            location = f"{path}, line {line_number}"
            line_number = header.end + reader.line_num + 1
            values = [value.strip() for value in record]
            if any(values[len(columns) :]):
                raise NbtError(
                    f"{location}: has more cells ({len(values)}) than columns ({len(columns)}); "
                    f"put quotation marks around text that contains {delimiter!r}"
                )
            if any(_contains_row(value, delimiter) for value in values if "\n" in value):
                raise NbtError(f"{location}: a quotation mark is not closed in its row; close it or double it")
            if any(values) and values != header.names:  # Concatenated files repeat their header.
                cells = {column.key: value for column, value in zip(columns, values, strict=False) if value}
                rows.append(Row(location, cells))
    except csv.Error as error:
        raise NbtError(f"{path}, line {line_number}: {error}; check the row's quotation marks") from error
    return rows


def _contains_row(value: str, delimiter: str) -> bool:
    """Return whether a later line of a multi-line cell starts with an image's file name and `delimiter`."""
    return any(delimiter in line and _is_image_name(line.partition(delimiter)[0]) for line in value.split("\n")[1:])
