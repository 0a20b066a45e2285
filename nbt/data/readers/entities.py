"""Reading Flickr30k Entities (Plummer et al., 2015): the noun phrases of each caption, and their boxes."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from nbt.data.annotations import ImageAnnotation, Phrase
from nbt.data.matching import NoMatchError
from nbt.errors import NbtError
from nbt.io.files import read_text
from nbt.structures import Detections
from nbt.text.english import singularize_noun

logger = logging.getLogger(__name__)

ENTITIES_SOURCE = "annotations.zip of github.com/BryanPlummer/flickr30k_entities"

_PHRASE = re.compile(r"\[/EN#(\d+)\S* ([^\]]*)\]", re.IGNORECASE)
_NOUN = re.compile(r"(?<!\S)[^\W\d_][\w-]*")  # a word that starts with a letter, which excludes 's


class _HeadNoun(NamedTuple):
    chain_id: int  # the coreference chain
    start: int
    end: int


class _Sentence(NamedTuple):
    text: str  # without the markup
    head_nouns: list[_HeadNoun]


class _Objects(NamedTuple):
    width: int
    height: int
    xyxy: np.ndarray  # [N, 4], in fractions of the image size
    box_indices_by_chain: dict[int, list[int]]  # only the chains that have a box


def find_entities(annotation_paths: Sequence[Path]) -> Path | None:
    """Return the Entities directory next to a JSON file of `annotation_paths`, if there is one."""
    for path in annotation_paths:
        for directory in (path.parent, path.parent / "annotations"):
            if path.suffix.lower() == ".json" and _is_entities_directory(directory):
                return directory
    return None


def add_entities(annotations: Sequence[ImageAnnotation], directory: Path) -> list[ImageAnnotation]:
    """Return `annotations` with the phrases and boxes in `directory`, joined by the stem of the file name."""
    if not _is_entities_directory(directory):
        raise NbtError(f"{directory}: lacks Sentences/ or Annotations/; unpack {ENTITIES_SOURCE} there")
    grounded = [_add_phrases(annotation, directory) for annotation in annotations]
    grounded_count = sum(len({phrase.caption for phrase in annotation.phrases}) for annotation in grounded)
    caption_count = sum(len(annotation.captions) for annotation in annotations)
    if not grounded_count:
        raise NoMatchError(f"{directory}: has none of the {caption_count:,} captions; use it with Flickr30k's captions")
    logger.info("%s: gives phrases with boxes to %s of %s captions", directory, grounded_count, caption_count)
    return grounded


def _is_entities_directory(directory: Path) -> bool:
    return (directory / "Sentences").is_dir() and (directory / "Annotations").is_dir()


def _add_phrases(annotation: ImageAnnotation, directory: Path) -> ImageAnnotation:
    """Replace each caption with the sentence that has the same letters, and label each box with its commonest noun."""
    stem = Path(annotation.file).stem
    sentence_path = directory / "Sentences" / f"{stem}.txt"
    object_path = directory / "Annotations" / f"{stem}.xml"
    if not sentence_path.exists() and not object_path.exists():
        return annotation
    sentences_by_letters = {_extract_letters(sentence.text): sentence for sentence in _read_sentences(sentence_path)}
    objects = _read_objects(object_path)

    captions = []
    phrases = []
    noun_counts_by_box: dict[int, Counter[str]] = defaultdict(Counter)
    for caption_index, caption in enumerate(annotation.captions):
        text, head_nouns = sentences_by_letters.get(_extract_letters(caption), _Sentence(caption, []))
        captions.append(text)
        for chain_id, start, end in head_nouns:
            box_indices = objects.box_indices_by_chain.get(chain_id)
            if box_indices:
                phrases.append(Phrase(caption_index, start, end, tuple(box_indices)))
                noun = singularize_noun(text[start:end].lower())
                for box_index in box_indices:
                    noun_counts_by_box[box_index][noun] += 1

    kept_indices = sorted(noun_counts_by_box)  # Boxes that no phrase refers to are dropped.
    new_indices = {box_index: new_index for new_index, box_index in enumerate(kept_indices)}
    labels = tuple(noun_counts_by_box[box_index].most_common(1)[0][0] for box_index in kept_indices)
    return replace(
        annotation,
        width=objects.width,
        height=objects.height,
        captions=tuple(captions),
        ground_truth=Detections.from_ground_truth(objects.xyxy[kept_indices], labels),
        has_box_annotations=bool(phrases),
        phrases=tuple(phrase._replace(boxes=tuple(new_indices[i] for i in phrase.boxes)) for phrase in phrases),
    )


def _extract_letters(text: str) -> str:
    return re.sub(r"\W", "", text.lower())


def _read_sentences(path: Path) -> list[_Sentence]:
    sentences = [_parse_sentence(line) for line in read_text(path).splitlines()]
    if any("[/" in sentence.text for sentence in sentences):
        raise NbtError(f"{path}: a phrase is not written as [/EN#chain/type words]; use {ENTITIES_SOURCE}")
    return sentences


def _parse_sentence(line: str) -> _Sentence:
    """Remove the markup from `line`. Its phrases are noun chunks, so the head noun is the last word of each."""
    text, *groups = _PHRASE.split(" ".join(line.replace("\0", " ").split()))
    head_nouns = []
    for chain_id, phrase, following_text in zip(groups[::3], groups[1::3], groups[2::3], strict=True):
        nouns = list(_NOUN.finditer(phrase))
        if nouns:
            head_nouns.append(_HeadNoun(int(chain_id), len(text) + nouns[-1].start(), len(text) + nouns[-1].end()))
        text += phrase + following_text
    return _Sentence(text, head_nouns)


def _read_objects(path: Path) -> _Objects:
    boxes: list[list[float]] = []
    box_indices_by_chain = defaultdict(list)
    try:
        root = ElementTree.fromstring(path.read_bytes().strip())
        width, height = (int(float(root.findtext(f"size/{name}", ""))) for name in ("width", "height"))
        for element in root.iterfind("object[bndbox]"):
            for name in element.iterfind("name"):
                box_indices_by_chain[int(float(name.text or ""))].append(len(boxes))
            edges = ("xmin", "ymin", "xmax", "ymax")
            x1, y1, x2, y2 = (float(element.findtext(f"bndbox/{edge}", "")) for edge in edges)
            boxes.append([(x1 - 1) / width, (y1 - 1) / height, x2 / width, y2 / height])  # inclusive and 1-based
    except (OSError, ElementTree.ParseError, ValueError, ArithmeticError) as error:
        raise NbtError(f"{path}: cannot read its boxes ({error}); use the file from {ENTITIES_SOURCE}") from error
    return _Objects(width, height, np.reshape(boxes, (-1, 4)).clip(0, 1), dict(box_indices_by_chain))
