"""Parsing the boxes in a table: one per row, or a JSON list of them in a cell."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbt.errors import NbtError
from nbt.io.box_formats import MAX_FRACTION, Corners, convert_center_box, get_class_name, read_class_names, rotate_box
from nbt.io.files import wrap_parse_errors
from nbt.io.tables import Cells, Column, Row, Table, normalize_cells, parse_json_cell
from nbt.structures import LabelledBox

logger = logging.getLogger(__name__)

BOX_REMEDY = "each box needs a label and x1, y1, x2, y2 (see docs/formats.md)"

# Patterns of normalized column names, from the best to the worst.
LABEL_COLUMNS = ("labels?|rectanglelabels", "(label|class|category)_?names?", "category", "class(es)?", "name")
BOX_LIST_COLUMNS = ("boxes", "objects", "mentions")
_SCORE_COLUMNS = ("scores?", "conf(idence)?")

_BOX_LIST_START = re.compile(r"""\[\s*]$|(\[\s*)?{\s*["']|\[\s*\[\s*[-\d]""")  # [], [{"..., {"... or [[1...
_NUMBER = re.compile(r"[^\s,;\[\]()]+")
_THOUSANDS = re.compile(r"[1-9]\d?[.,]\d{3}")  # "1.173" is 1173 in much of Europe, as "1,173" is elsewhere.


def _convert_corners(x1: float, y1: float, x2: float, y2: float) -> Corners:
    return x1, y1, x2, y2


def _convert_corner_and_size(x: float, y: float, width: float, height: float) -> Corners:
    return x, y, x + width, y + height


def _convert_polygon(*numbers: float) -> Corners:
    return min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2])


def _reject_bbox(*numbers: float) -> Corners:
    raise ValueError("'bbox' holds corners in some tools and a corner and a size in others, so name it 'box' or 'xywh'")


# The columns of each coordinate layout, in order of preference. A single column holds all four numbers.
_LAYOUTS: dict[tuple[str, ...], Callable[..., Corners]] = {
    ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"): _convert_polygon,  # Ultralytics' oriented boxes
    ("x_?1|x_?min|left|xtl", "y_?1|y_?min|top|ytl", "x_?2|x_?max|right|xbr", "y_?2|y_?max|bottom|ybr"): (
        _convert_corners
    ),
    ("box|boxes|xyxy",): _convert_corners,
    ("xywh",): _convert_corner_and_size,
    ("x_?center|center_?x|cx", "y_?center|center_?y|cy", "width|w", "height|h"): convert_center_box,
    ("x|x_?1|x_?min|left", "y|y_?1|y_?min|top", "width|w", "height|h"): _convert_corner_and_size,
    ("bbox",): _reject_bbox,
}
COORDINATE_COLUMNS = tuple(patterns[0] for patterns in _LAYOUTS)
_COORDINATE_COLUMN = re.compile("|".join(COORDINATE_COLUMNS))


def parse_table_boxes(table: Table, is_box_file: bool) -> list[list[LabelledBox] | None]:
    """Return the boxes of each row of `table`, or None for a row that has no box annotation.

    A box file must have a box for every label. In a table of captions, boxes are optional and scores are not read.
    """
    boxes_by_row: list[list[LabelledBox] | None] = []
    entries = []  # (row index, one box's cells)
    for row_index, row in enumerate(table.rows):
        with wrap_parse_errors(row.location, BOX_REMEDY):
            listed_cells = _expand_box_list(row.cells)
        boxes_by_row.append(None if listed_cells is None else [])
        if listed_cells is None:
            entries.append((row_index, row))
        else:
            entries += [(row_index, Row(row.location, cells)) for cells in listed_cells]

    entry_rows = [row for _, row in entries]
    nested_keys = {key for row in entry_rows for key in row.cells} - {column.key for column in table.columns}
    columns = table.columns + [Column(key, key) for key in sorted(nested_keys)]
    parser = _BoxParser(Table(table.path, columns, entry_rows), is_box_file)
    if entries and not parser.has_box_columns:
        return [None] * len(table.rows)
    for row_index, row in entries:
        row_boxes = boxes_by_row[row_index]
        with wrap_parse_errors(row.location, BOX_REMEDY):
            box = parser.parse_box(row)
            if box is None and row_boxes is not None:
                raise ValueError("a listed object has no box")
        if box is not None and row_boxes is not None:
            row_boxes.append(box)
        elif box is not None:
            boxes_by_row[row_index] = [box]
    parser.check_number_format()
    is_in_pixels((box for boxes in boxes_by_row for box in boxes or ()), table.path)
    return boxes_by_row


def is_in_pixels(boxes: Iterable[LabelledBox], source: object) -> bool:
    """Return whether `boxes` are in pixels, not in fractions of the image size. Raises NbtError if they mix both."""
    examples = {max(box.box) > MAX_FRACTION: box for box in boxes}
    if len(examples) > 1:
        pixels, fractions = (f"'{examples[key].label}' {list(examples[key].box)}" for key in (True, False))
        raise NbtError(f"{source}: {pixels} is in pixels but {fractions} is in fractions; use one unit for all boxes")
    return True in examples


class _BoxParser:
    """Chooses the label, score and coordinate columns of a table with one box per row, and parses its rows."""

    def __init__(self, table: Table, is_box_file: bool) -> None:
        self._table = table
        self._is_box_file = is_box_file
        self._class_names: dict[int, str] | None = None
        self._ambiguous_numbers: dict[str, str] = {}  # the location and text of the first one with each separator
        self._decimal_separators: set[str] = set()
        self._layouts = self._find_layouts()
        self._label_column = self._choose_label_column() if self._layouts else None
        self._score_column = None
        self.has_box_columns = self._label_column is not None
        if self._label_column is None:
            if table.find_columns(COORDINATE_COLUMNS, table.has_values):
                logger.warning("%s: its coordinates are not read as boxes; %s", table.path, BOX_REMEDY)
            return
        if is_box_file:
            self._score_column = table.choose_column(table.find_columns(_SCORE_COLUMNS, table.has_values), "scores")
        coordinates = ", ".join(column.name for column in self._layouts[0][0])
        logger.info("%s: reading labels from '%s' and boxes from %s", table.path, self._label_column.name, coordinates)

    def parse_box(self, row: Row) -> LabelledBox | None:
        """Return the box of `row`, or None if it has no coordinates. Raises ValueError."""
        label = row.cells.get(self._label_column.key) if self._label_column else None
        corners = self._parse_corners(row)
        if corners is None:
            if label is not None and self._is_box_file:
                raise ValueError(f"'{label}' has a label but no box")
            return None
        if label is None:
            raise ValueError("a box has no label")
        if self._class_names is not None:
            label = get_class_name(self._class_names, label)
        score = row.cells.get(self._score_column.key, 1) if self._score_column else 1
        return LabelledBox(label, corners, _parse_number(score))

    def check_number_format(self) -> None:
        """Raise NbtError if a coordinate such as 1.173 was parsed, and no other one shows that it is a decimal."""
        for separator, number in self._ambiguous_numbers.items():
            if separator not in self._decimal_separators:
                raise NbtError(f"{number} may have a thousands separator; save the numbers without one")

    def _has_number_lists(self, column: Column) -> bool:
        return any(len(re.findall(r"\d+", str(value))) >= 4 for value in self._table.iterate_values(column))

    def _has_label_text(self, column: Column) -> bool:
        is_numeric = all(re.fullmatch(r"[\d.]+", str(value)) for value in self._table.iterate_values(column))
        return not is_numeric and not self._table.has_image_names(column)

    def _find_layouts(self) -> list[tuple[list[Column], Callable[..., Corners]]]:
        layouts = []
        for patterns, convert in _LAYOUTS.items():
            accept = self._has_number_lists if len(patterns) == 1 else self._table.has_values
            candidates = [self._table.find_columns([pattern], accept) for pattern in patterns]
            if all(candidates):
                chosen = (self._table.choose_column(columns, "same coordinate") for columns in candidates)
                layouts.append((list(filter(None, chosen)), convert))
        return layouts

    def _choose_label_column(self) -> Column | None:
        """Prefer a column of names. One of class indices needs a file of class names."""
        table = self._table
        candidates = table.find_columns(LABEL_COLUMNS, self._has_label_text)
        if not candidates:
            candidates = table.find_columns(LABEL_COLUMNS[:-1], table.has_values)
            if candidates:
                self._class_names = read_class_names([table.path.parent], table.path)
        return table.choose_column(candidates, "labels")

    def _parse_corners(self, row: Row) -> Corners | None:
        for columns, convert in self._layouts:
            if not all(column.key in row.cells for column in columns):
                continue
            values = [row.cells[column.key] for column in columns]
            if len(values) == 1:
                values = _NUMBER.findall(values[0]) if isinstance(values[0], str) else values[0]
                if len(values) != 4:
                    raise ValueError(f"the box {values!r:.80} is not four numbers")
            corners = convert(*(self._parse_coordinate(value, row.location) for value in values))
            return _convert_label_studio_box(corners, row.cells) if "rectanglelabels" in row.cells else corners
        if any(column.key in row.cells for columns, _ in self._layouts for column in columns[:2]):
            raise ValueError("a coordinate of the box is missing")
        return None

    def _parse_coordinate(self, value: Any, location: str) -> float:
        if isinstance(value, str):
            separator = "," if "," in value else "."
            if _THOUSANDS.fullmatch(value):
                self._ambiguous_numbers.setdefault(separator, f"{location}: {value}")
            elif separator in value:
                self._decimal_separators.add(separator)
        return _parse_number(value)


def _parse_number(value: Any) -> float:
    return float(value.replace(",", ".") if isinstance(value, str) else value)


def _expand_box_list(cells: Cells) -> list[Cells] | None:
    """Return the cells of each box that `cells` nests, or None if it nests none."""
    if str(cells.get("box")).startswith(('{"', "{'")):  # named corners, as in Ultralytics and transformers
        other_cells = {key: value for key, value in cells.items() if key != "box"}
        return [other_cells | normalize_cells(parse_json_cell(cells["box"]))]
    for key, value in cells.items():
        if _is_box_list(key, value):
            entries = _expand_entries(parse_json_cell(value), cells)
            entry_keys = {entry_key for entry in entries for entry_key in entry}
            if key == "boxes" or not entries or any(map(_COORDINATE_COLUMN.fullmatch, entry_keys)):
                return entries
    return None


def _expand_entries(listed: Any, cells: Cells) -> list[Cells]:
    """Return the cells of each box in `listed`, the JSON value of one of `cells`."""
    if isinstance(listed, dict):  # one object, or one list per field as in Hugging Face datasets
        is_transposed = all(isinstance(value, list) for value in listed.values())
        listed = _transpose_lists(listed) if is_transposed else [listed]
    elif not all(isinstance(entry, dict) for entry in listed):  # parallel lists, as in torchvision and transformers
        lists = {key: parse_json_cell(cells[key]) for key in ("labels", "scores") if key in cells}
        shared_cells = {key: value for key, value in cells.items() if key not in BOX_LIST_COLUMNS}
        return [shared_cells | entry for entry in _transpose_lists(lists | {"box": listed})]
    expanded = []
    for entry in map(normalize_cells, listed):
        if "rectanglelabels" in entry:
            expanded += [entry | {"rectanglelabels": label} for label in entry["rectanglelabels"]]
        else:
            nested = _expand_box_list(entry)
            expanded += [entry] if nested is None else nested
    return expanded


def _is_box_list(key: str, value: Any) -> bool:
    if isinstance(value, str):  # Label Studio names the column after the project's control tag.
        return (key in BOX_LIST_COLUMNS or '"rectanglelabels"' in value) and bool(_BOX_LIST_START.match(value))
    if isinstance(value, list) and value and isinstance(value[0], dict) and "rectanglelabels" in value[0]:
        return True
    is_nested_list = isinstance(value, list) and all(isinstance(entry, list | dict) for entry in value)
    return key in BOX_LIST_COLUMNS and (is_nested_list or isinstance(value, dict))


def _transpose_lists(lists: dict[str, Sequence[Any]]) -> list[Cells]:
    if len(set(map(len, lists.values()))) > 1:
        raise ValueError(f"the lists {', '.join(lists)} differ in length")
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _convert_label_studio_box(percentages: Corners, cells: Cells) -> Corners:
    """Return a rectangle in fractions. Label Studio rotates it in pixels, about its top-left corner."""
    width = float(cells.get("original_width", 1))
    height = float(cells.get("original_height", 1))
    x1, y1, x2, y2 = (value / 100 for value in percentages)
    pixels = (x1 * width, y1 * height, x2 * width, y2 * height)
    x1, y1, x2, y2 = rotate_box(pixels, float(cells.get("rotation", 0)), pivot=pixels[:2])
    return x1 / width, y1 / height, min(x2 / width, 1), min(y2 / height, 1)
