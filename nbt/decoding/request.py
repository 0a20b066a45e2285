"""`CaptionRequest`: one image's features with the options that steer its caption. This module imports no torch."""

import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from more_itertools import always_iterable, take

from nbt.errors import NbtError
from nbt.structures import Detections, ImageFeatures, LabelledBox

MAX_BEAM = 100  # the upper limit of `beam` and `top`
MAX_REGION_REFERENCES = 1_000  # items in `mention`, and items in `drop`
MAX_AVOIDED_WORDS = 10_000
MAX_WORD_LENGTH = 200  # characters in one item of `mention` or `avoid`


class DetectionThreshold(NamedTuple):
    """The score that a detection must exceed, and the area that it must reach, to become a constraint."""

    score: float = 0.8
    area: float = 0  # a fraction of the image's area

    def compute_mask(self, detections: Detections) -> np.ndarray:
        """Return a bool mask [N] of the `detections` that pass this threshold."""
        return np.asarray((detections.scores > self.score) & (detections.areas >= self.area))


@dataclass(frozen=True)
class TopDetectionConstraints:
    """Require the caption to name the best-scoring detected categories: T1 and T2 in the Neural Baby Talk paper.

    Attributes:
        count: The number of categories to require.
        thresholds: The eligible categories, each with its threshold. If empty, all are eligible, at the default one.
    """

    count: int
    thresholds: Mapping[str, DetectionThreshold] = field(default_factory=dict)

    def select_region_groups(self, regions: Detections) -> list[tuple[int, ...]]:
        """Return each required category's indices into `regions`, which must be sorted by descending score."""
        thresholds = self.thresholds or dict.fromkeys(regions.labels, DetectionThreshold())
        masks = {threshold: threshold.compute_mask(regions) for threshold in set(thresholds.values())}
        indices_by_label = defaultdict(list)
        for index, label in enumerate(regions.labels):
            if label in thresholds and masks[thresholds[label]][index]:
                indices_by_label[label].append(index)
        return [tuple(indices) for indices in indices_by_label.values()][: self.count]


@dataclass(frozen=True)
class CaptionRequest:
    """One image to caption. Construction normalizes the options with `parse_options`, and so can raise NbtError.

    A region number is the position of a detection in `features.detections`, counted from 1.

    Attributes:
        features: The result of `Captioner.detect`.
        mention: Labels, fine-grained names and region numbers that the caption must name.
        drop: Numbers of the regions to hide from the model.
        boxes: The user's own boxes, whose labels the caption must name.
        avoid: Words that the caption must not contain.
        neutral: Whether to replace gendered words with gender-neutral ones.
        top: The number of distinct captions to return.
        top_detections: Constraints that are derived from the detections, for benchmarks.
    """

    features: ImageFeatures
    mention: Sequence[str | int] = ()
    drop: Sequence[int] = ()
    boxes: Sequence[LabelledBox] = ()
    avoid: Sequence[str] = ()
    neutral: bool = False
    top: int = 1
    top_detections: TopDetectionConstraints | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.features, ImageFeatures):
            raise _build_value_error("features", self.features, "the result of Captioner.detect")
        options = parse_options({name: getattr(self, name) for name in _OPTION_PARSERS})
        for name, value in options.items():
            object.__setattr__(self, name, value)

    @property
    def image_name(self) -> str:
        """The image's name in error messages."""
        return self.features.name or "image"


def parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the steering `options` of a `CaptionRequest` and convert them to built-in types.

    A list option accepts None, one item or any iterable, and becomes a tuple. NumPy and torch values are accepted
    wherever their Python equivalents are.

    Raises:
        TypeError: A key is not the name of an option.
        NbtError: A value has the wrong type, exceeds a limit or contradicts another.
    """
    unknown_names = options.keys() - _OPTION_PARSERS.keys()
    if unknown_names:
        raise TypeError(f"unexpected keyword argument '{min(unknown_names)}'; expected {', '.join(_OPTION_PARSERS)}")
    parsed = {name: _OPTION_PARSERS[name](name, value) for name, value in options.items()}
    conflicts = set(parsed.get("mention", ())) & set(parsed.get("drop", ()))
    if conflicts:
        raise NbtError(f"region {min(conflicts)} is both required and dropped; remove it from mention or from drop")
    return parsed


def parse_beam_size(name: str, value: Any) -> int:
    """Return `value` as an int from 1 to `MAX_BEAM`, or raise an NbtError about the option `name`."""
    size = _convert_to_builtin(value)
    if not _is_integer(size) or not 1 <= size <= MAX_BEAM:
        raise _build_value_error(name, size, f"an integer from 1 to {MAX_BEAM}")
    return int(size)


def parse_flag(name: str, value: Any) -> bool:
    """Return `value` as a bool, or raise an NbtError about the option `name`. None is False."""
    flag = _convert_to_builtin(value)
    if flag not in (True, False, None):
        raise _build_value_error(name, flag, "True or False")
    return bool(flag)


def _parse_items(
    name: str, value: Any, *, is_valid: Callable[[Any], bool], expected: str, max_count: int | None = None
) -> tuple[Any, ...]:
    """Return the items of the list option `name`. It reads at most `max_count + 1` items from `value`."""
    iterator = always_iterable(value, base_type=(str, bytes, Mapping))  # A mapping is one (invalid) item, not its keys.
    raw_items = list(iterator) if max_count is None else take(max_count + 1, iterator)
    if max_count is not None and len(raw_items) > max_count:
        raise NbtError(f"{name} has more than the limit of {max_count:,} items; pass fewer")
    items = tuple(map(_convert_to_builtin, raw_items))
    for item in items:
        if not is_valid(item):
            raise _build_value_error(f"an item of {name}", item, expected)
    return items


def _convert_to_builtin(value: Any) -> Any:
    """Convert a NumPy or torch scalar to a Python scalar, and an array to a list."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= MAX_WORD_LENGTH


def _build_value_error(subject: str, value: Any, expected: str) -> NbtError:
    return NbtError(f"{subject} is {reprlib.repr(value)} ({type(value).__name__}); expected {expected}")


_OPTION_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "mention": partial(
        _parse_items,
        is_valid=lambda item: _is_integer(item) or _is_word(item),
        expected=f"an integer region number, or a label of up to {MAX_WORD_LENGTH} characters",
        max_count=MAX_REGION_REFERENCES,
    ),
    "drop": partial(
        _parse_items, is_valid=_is_integer, expected="an integer region number", max_count=MAX_REGION_REFERENCES
    ),
    "boxes": partial(
        _parse_items,
        is_valid=lambda item: isinstance(item, LabelledBox),
        expected="a LabelledBox(label, (x1, y1, x2, y2))",
    ),
    "avoid": partial(
        _parse_items,
        is_valid=_is_word,
        expected=f"a word of up to {MAX_WORD_LENGTH} characters",
        max_count=MAX_AVOIDED_WORDS,
    ),
    "neutral": parse_flag,
    "top": parse_beam_size,
}
