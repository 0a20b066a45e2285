"""ImageAnnotation, the type that every annotation format is read into, and the parsing of its fields."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from nbt.structures import Detections

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    "restval": "restval",
}
MAX_CAPTION_LENGTH = 10_000  # characters

_NO_BOXES = Detections.from_ground_truth([], ())


class Phrase(NamedTuple):
    """A noun phrase that has its own boxes. `captions[caption][start:end]` is its head noun."""

    caption: int
    start: int
    end: int
    boxes: tuple[int, ...]  # indices into the annotation's `ground_truth`


@dataclass(frozen=True)
class ImageAnnotation:
    """The captions and ground-truth boxes of one image. The image file itself may be missing."""

    id: str
    split: str  # train, restval, val or test; empty if the annotations have none
    file: str  # relative to the image directory; empty if unknown
    width: int  # as annotated; 0 if unknown
    height: int
    captions: tuple[str, ...]
    ground_truth: Detections
    has_box_annotations: bool = True  # If False, an empty `ground_truth` does not mean that there are no objects.
    phrases: tuple[Phrase, ...] = ()

    @classmethod
    def from_captions(
        cls, image_id: str, split: str, file: str, captions: tuple[str, ...], size: tuple[int, int] = (0, 0)
    ) -> "ImageAnnotation":
        """Return an annotation without boxes. `size` is the width and the height."""
        return cls(image_id, split, file, *size, captions, _NO_BOXES, has_box_annotations=False)

    @property
    def has_exhaustive_boxes(self) -> bool:
        """Whether every object has a box. With phrases, only the objects that a caption mentions do."""
        return self.has_box_annotations and not self.phrases

    @property
    def is_training(self) -> bool:
        return self.split not in {"val", "test"}

    def get_head_noun(self, phrase: Phrase) -> str:
        """Return the head noun of `phrase` in lowercase."""
        return self.captions[phrase.caption][phrase.start : phrase.end].lower()


def clean_captions(captions: Iterable[str]) -> tuple[str, ...]:
    """Return the non-empty `captions` with their white space collapsed. Raises ValueError."""
    cleaned_captions = []
    for caption in captions:
        if not isinstance(caption, str):
            raise ValueError(f"the caption {caption!r:.80} is not text")
        cleaned = " ".join(caption.replace("\0", " ").split())
        if len(cleaned) > MAX_CAPTION_LENGTH:
            raise ValueError(f"a caption has over {MAX_CAPTION_LENGTH:,} characters")
        if cleaned:
            cleaned_captions.append(cleaned)
    return tuple(cleaned_captions)


def parse_split_name(text: str) -> str:
    """Return the canonical name of a split, or "" for empty `text`. Raises ValueError."""
    name = text.strip().lower()
    if name and name not in SPLIT_NAMES:
        raise ValueError(f"split '{name:.40}' is not one of train, restval, val, test")
    return SPLIT_NAMES.get(name, "")


def infer_split_name(file_stem: str) -> str:
    """Return the one split that `file_stem` names, as "captions_val2014" does, or ""."""
    splits = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", file_stem.lower()) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else ""
