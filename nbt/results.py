"""The result of captioning: a sentence whose object words carry boxes.

Each `to_dict` and `from_dict` spells out its JSON keys, because they are a public format (docs/formats.md).
"""

from dataclasses import dataclass, field
from typing import Any, Self

Box = tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels of the upright, full-size image
Span = tuple[int, int]  # start and end character offsets in the caption's text

LOW_CONFIDENCE = 0.5
NO_SCENE_CAPTION = "An image with no recognizable scene."  # the text for an out-of-distribution image


@dataclass(frozen=True)
class Mention:
    """An object word and the boxes that it refers to."""

    text: str
    span: Span
    label: str  # the detector's category
    plural: bool
    score: float  # the detector's score for the first box
    boxes: tuple[Box, ...]  # the pointer's region first; for a plural, then other regions with the same label

    def to_dict(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "span": list(self.span),
            "label": self.label,
            "plural": self.plural,
            "score": self.score,
            "boxes": [list(box) for box in self.boxes],
        }

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        boxes = tuple(map(_parse_box, record["boxes"]))
        if not boxes:
            raise ValueError("a mention has no box; expected at least one entry in 'boxes'")
        return cls(
            text=record["text"],
            span=tuple(record["span"]),
            label=record["label"],
            plural=record["plural"],
            score=record["score"],
            boxes=boxes,
        )


@dataclass(frozen=True)
class Word:
    """One decoding step: a text word or a filled slot."""

    text: str
    span: Span
    confidence: float  # the token's probability, given the preceding tokens
    pointer: float  # the probability of pointing at any region in this step: 1 - P(sentinel)
    runners_up: tuple[tuple[str, float], ...]  # a slot's other names, each with the confidence that it would have had

    def to_dict(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "span": list(self.span),
            "confidence": self.confidence,
            "pointer": self.pointer,
            "runners_up": dict(self.runners_up),
        }

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        return cls(
            text=record["text"],
            span=tuple(record["span"]),
            confidence=record["confidence"],
            pointer=record["pointer"],
            runners_up=tuple(record["runners_up"].items()),
        )


@dataclass(frozen=True)
class Alternative:
    """One of the `top` best captions of an image."""

    text: str
    template: str
    mentions: tuple[Mention, ...]
    probability: float  # normalized over the listed alternatives

    def to_dict(self) -> dict[str, Any]:
        return {
            "caption": self.text,
            "template": self.template,
            "probability": self.probability,
            "mentions": [mention.to_dict() for mention in self.mentions],
        }

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        return cls(
            text=record["caption"],
            template=record["template"],
            mentions=tuple(map(Mention.from_dict, record["mentions"])),
            probability=record["probability"],
        )


@dataclass(frozen=True)
class Region:
    """A detection of any score."""

    number: int  # counts from 1; the `mention` and `drop` options refer to it
    label: str
    score: float
    box: Box

    def to_dict(self) -> dict[str, Any]:
        return {"number": self.number, "label": self.label, "score": self.score, "box": list(self.box)}

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        return cls(number=record["number"], label=record["label"], score=record["score"], box=_parse_box(record["box"]))


@dataclass(frozen=True)
class Caption:
    """The grounded caption of one image."""

    image: str | None  # the path as given; None for an image in memory
    width: int
    height: int
    text: str
    template: str  # `text` with each mention replaced by <label>
    mentions: tuple[Mention, ...]
    words: tuple[Word, ...] = field(default=(), repr=False)
    alternatives: tuple[Alternative, ...] = field(default=(), repr=False)  # with top > 1: this caption, then the others
    regions: tuple[Region, ...] = field(default=(), repr=False)
    confidence: float | None = None  # the probability that the caption is correct; None without a calibrator

    @property
    def doubtful(self) -> bool:
        """Whether `confidence` is below `LOW_CONFIDENCE`."""
        return self.confidence is not None and self.confidence < LOW_CONFIDENCE

    def to_dict(self, details: bool = False) -> dict[str, Any]:
        """Return the record of the `jsonl` format. With `details`, it includes words, alternatives and regions."""
        record: dict[str, Any] = {
            "image": self.image,
            "width": self.width,
            "height": self.height,
            "caption": self.text,
            "template": self.template,
            "mentions": [mention.to_dict() for mention in self.mentions],
        }
        if details:
            record["words"] = [word.to_dict() for word in self.words]
            record["alternatives"] = [alternative.to_dict() for alternative in self.alternatives]
            record["regions"] = [region.to_dict() for region in self.regions]
        record["confidence"] = self.confidence
        return record

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """Build a caption from a `record` that `to_dict` returned, with or without details."""
        return cls(
            image=record["image"],
            width=record["width"],
            height=record["height"],
            text=record["caption"],
            template=record["template"],
            mentions=tuple(map(Mention.from_dict, record["mentions"])),
            words=tuple(map(Word.from_dict, record.get("words", ()))),
            alternatives=tuple(map(Alternative.from_dict, record.get("alternatives", ()))),
            regions=tuple(map(Region.from_dict, record.get("regions", ()))),
            confidence=record.get("confidence"),
        )


def _parse_box(corners: list[float]) -> Box:
    x1, y1, x2, y2 = map(float, corners)
    return x1, y1, x2, y2
