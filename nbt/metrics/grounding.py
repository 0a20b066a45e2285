"""Grounding metrics: box accuracy, and the F1_all and F1_loc.

Shapes: I images, C classes, N boxes.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from nbt.data.annotations import ImageAnnotation
from nbt.metrics.base import Metric, build_accuracy_metric, build_ratio_metric
from nbt.metrics.objects import ObjectFinder
from nbt.metrics.scorer import Hypotheses, Scorer, ScorerResults
from nbt.results import Box, Caption, Mention
from nbt.structures import MIN_IOU, Detections, compute_box_iou
from nbt.text.english import singularize_noun
from nbt.text.lexicon import Lexicon, get_default_lexicon
from nbt.text.nouns import get_default_taxonomy
from nbt.text.tokenization import tokenize_caption

PHRASE_CLASS_COUNT = 480  # As in the paper's Flickr30k experiments.

# The F1 statistics of an image are counts [C, 2, 3], indexed by class, direction and outcome.
_PRECISION, _RECALL = range(2)
_HITS, _LOC_TRIALS, _ALL_TRIALS = range(3)  # Localized words; the denominators of F1_loc and of F1_all.


class _GroundedWord(NamedTuple):
    class_name: str
    boxes: np.ndarray  # [N, 4], as fractions of the image size.


class _GroundedReference(NamedTuple):
    words: list[_GroundedWord]
    mentioned_classes: Container[str]  # A class that is mentioned without a box counts as neither right nor wrong.


class GroundingScorer(Scorer):
    """Box accuracy, F1_all and F1_loc."""

    def compute_metrics(self, hypotheses: Hypotheses) -> ScorerResults:
        if not (hypotheses.is_grounded and self.references.box_mask.any()):
            return {}
        records = self.references.records
        metrics = compute_box_accuracy(hypotheses.captions, [record.ground_truth for record in records])
        if self.references.has_phrases:
            metrics |= compute_phrase_f1(hypotheses.captions, records, self._phrase_classes)
        else:
            metrics |= compute_category_f1(hypotheses.captions, records, get_default_lexicon().find_object_mentions)
        return self.references.select_boxed_images(metrics)

    def get_notes(self) -> list[str]:
        if not self.references.has_phrases:
            return []
        return [f"F1_all and F1_loc are over the {PHRASE_CLASS_COUNT} most frequent head nouns of all phrases."]

    @cached_property
    def _phrase_classes(self) -> set[str]:
        return find_common_nouns(self.references.dataset.values())


def normalize_boxes(boxes: Sequence[Box], caption: Caption) -> np.ndarray:
    """Convert pixel `boxes` of `caption` to fractions of its image size, [N, 4]."""
    return np.reshape(boxes, (-1, 4)) / [caption.width, caption.height, caption.width, caption.height]


def match_caption_boxes(
    caption: Caption, ground_truth: Detections, lexicon: Lexicon | None = None, *, additional: bool = False
) -> list[bool]:
    """Return, for each mention's first box, whether its IoU with a ground-truth box of its category exceeds 0.5.

    A ground-truth box whose label is not in `lexicon` (by default the built-in one) also matches a mention whose word
    is that label. With `additional`, the remaining boxes of plural mentions are tested instead.

    A mention of a taxonomy noun that neither `lexicon` nor `ground_truth` has cannot be judged, and is omitted.
    """
    lexicon = lexicon or get_default_lexicon()
    box_categories = [lexicon.get_category(label) for label in ground_truth.labels]
    hits: list[bool] = []
    for mention in caption.mentions:
        is_candidate = [_is_mention_of(mention, category, lexicon) for category in box_categories]
        if not any(is_candidate) and _is_unannotated_noun(mention.label, lexicon):
            continue
        boxes = normalize_boxes(mention.boxes[1:] if additional else mention.boxes[:1], caption)
        ious = compute_box_iou(boxes, ground_truth.xyxy[is_candidate])
        hits += (ious > MIN_IOU).any(-1).tolist()
    return hits


def compute_box_accuracy(captions: Sequence[Caption], ground_truths: Sequence[Detections]) -> dict[str, Metric]:
    """Return the accuracy of the mentions' first boxes, of their additional boxes, and of both together."""
    first_hits = []
    additional_hits = []
    all_hits = []
    for caption, ground_truth in zip(captions, ground_truths, strict=True):
        first_hits.append(match_caption_boxes(caption, ground_truth))
        additional_hits.append(match_caption_boxes(caption, ground_truth, additional=True))
        all_hits.append(first_hits[-1] + additional_hits[-1])
    return {
        "Boxes a caption": build_ratio_metric([len(caption.mentions) for caption in captions]),
        "Box accuracy": build_accuracy_metric(first_hits),
        "Box accuracy, plurals' further boxes": build_accuracy_metric(additional_hits),
        "Box accuracy, all boxes": build_accuracy_metric(all_hits),
    }


def compute_category_f1(
    captions: Sequence[Caption], records: Sequence[ImageAnnotation], find_objects: ObjectFinder
) -> dict[str, Metric]:
    """Return F1_all and F1_loc for data such as COCO, where a reference word gets all the boxes of its category."""
    hypotheses = []
    references = []
    for caption, record in zip(captions, records, strict=True):
        hypotheses.append([_ground_mention(mention.label, mention, caption) for mention in caption.mentions])
        references.append([_ground_by_category(text, record.ground_truth, find_objects) for text in record.captions])
    return _compute_f1(hypotheses, references)


def compute_phrase_f1(
    captions: Sequence[Caption], records: Sequence[ImageAnnotation], classes: set[str]
) -> dict[str, Metric]:
    """Return F1_all and F1_loc over the head nouns `classes`, for data whose phrases have their own boxes.

    A mention's class is the singular of its last word, whatever the detector's label.
    """
    hypotheses = []
    references = []
    for caption, record in zip(captions, records, strict=True):
        words = [_ground_mention(_get_head_noun(mention.text), mention, caption) for mention in caption.mentions]
        hypotheses.append([word for word in words if word.class_name in classes])
        references.append([_ground_by_phrase(record, index, classes) for index in range(len(record.captions))])
    return _compute_f1(hypotheses, references)


def find_common_nouns(records: Iterable[ImageAnnotation]) -> set[str]:
    """Return the PHRASE_CLASS_COUNT most frequent singular head nouns of the phrases of `records`."""
    counts: Counter[str] = Counter()
    for record in records:
        counts.update(singularize_noun(record.get_head_noun(phrase)) for phrase in record.phrases)
    nouns = sorted(counts, key=lambda noun: (-counts[noun], noun))
    return set(nouns[:PHRASE_CLASS_COUNT])


def _is_mention_of(mention: Mention, category: str, lexicon: Lexicon) -> bool:
    if category == lexicon.get_category(mention.label):
        return True
    return category not in lexicon.categories and category == singularize_noun(mention.text.lower())


def _is_unannotated_noun(label: str, lexicon: Lexicon) -> bool:
    return label in get_default_taxonomy().nouns and lexicon.get_category(label) not in lexicon.categories


def _get_head_noun(text: str) -> str:
    return singularize_noun(text.lower().rpartition(" ")[2])


def _ground_mention(class_name: str, mention: Mention, caption: Caption) -> _GroundedWord:
    return _GroundedWord(class_name, normalize_boxes(mention.boxes[:1], caption))


def _ground_by_category(reference: str, ground_truth: Detections, find_objects: ObjectFinder) -> _GroundedReference:
    mentions = find_objects(reference)
    labels = np.array(ground_truth.labels, str)
    words = []
    for candidates in mentions:
        boxed_candidates = candidates.intersection(ground_truth.labels)
        if boxed_candidates:
            label = min(boxed_candidates)
            words.append(_GroundedWord(label, ground_truth.xyxy[labels == label]))
    return _GroundedReference(words, set().union(*mentions))


def _ground_by_phrase(record: ImageAnnotation, caption_index: int, classes: set[str]) -> _GroundedReference:
    words = []
    for phrase in record.phrases:
        if phrase.caption == caption_index:
            noun = _get_head_noun(record.get_head_noun(phrase))
            if noun in classes:
                words.append(_GroundedWord(noun, record.ground_truth.xyxy[list(phrase.boxes)]))
    tokens = tokenize_caption(record.captions[caption_index])
    return _GroundedReference(words, set(map(singularize_noun, tokens)))


def _compute_f1(hypotheses: list[list[_GroundedWord]], references: list[list[_GroundedReference]]) -> dict[str, Metric]:
    """Compare each image's hypothesis with each of its references."""
    outcomes: Counter[tuple[int, str, int, int]] = Counter()
    class_names: set[str] = set()
    for image_index, (hypothesis, image_references) in enumerate(zip(hypotheses, references, strict=True)):
        class_names.update(word.class_name for word in hypothesis)
        for reference in image_references:
            class_names.update(word.class_name for word in reference.words)
            outcomes.update((image_index, *outcome) for outcome in _compare_words(hypothesis, reference))

    class_indices = {name: index for index, name in enumerate(sorted(class_names))}
    counts = np.zeros((len(hypotheses), len(class_indices), 2, 3))
    for (image_index, class_name, direction, outcome), count in outcomes.items():
        counts[image_index, class_indices[class_name], direction, outcome] = count
    stats = counts.reshape(len(hypotheses), -1)
    return {
        "F1_all": Metric(stats, partial(_compute_f1_from_totals, denominator=_ALL_TRIALS), biased=True),
        "F1_loc": Metric(stats, partial(_compute_f1_from_totals, denominator=_LOC_TRIALS), biased=True),
    }


def _compare_words(hypothesis: list[_GroundedWord], reference: _GroundedReference) -> Iterator[tuple[str, int, int]]:
    """Yield (class name, direction, outcome) for each count to increment.

    A word is compared with the first word of its class on the other side. An overlap with any of its boxes is a hit.
    """
    directions = [(_PRECISION, hypothesis, reference.words), (_RECALL, reference.words, hypothesis)]
    for direction, words, other_words in directions:
        first_boxes_by_class = dict(reversed(other_words))
        for class_name, boxes in words:
            if class_name in first_boxes_by_class:
                yield class_name, direction, _ALL_TRIALS
                yield class_name, direction, _LOC_TRIALS
                if (compute_box_iou(boxes, first_boxes_by_class[class_name]) > MIN_IOU).any():
                    yield class_name, direction, _HITS
            elif direction == _RECALL or class_name not in reference.mentioned_classes:
                yield class_name, direction, _ALL_TRIALS


def _compute_f1_from_totals(totals: np.ndarray, denominator: int) -> np.ndarray:
    """Map `totals` [..., C * 2 * 3] to the F1 [...] of precision and recall, each averaged over annotated classes."""
    counts = totals.reshape(*totals.shape[:-1], totals.shape[-1] // 6, 2, 3)
    annotated_class_count = (counts[..., _RECALL, _ALL_TRIALS] > 0).sum(-1, keepdims=True)
    accuracies = counts[..., _HITS] / counts[..., denominator].clip(min=1)  # [..., C, 2]
    precision_and_recall = accuracies.sum(-2) / annotated_class_count  # [..., 2]
    return 200 * precision_and_recall.prod(-1) / precision_and_recall.sum(-1).clip(min=1e-12)
