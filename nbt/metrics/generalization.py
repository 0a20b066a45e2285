"""Metrics of the generalization splits: novel objects, and the novel category pairs of the robust split."""

import itertools
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from nbt.data.annotations import ImageAnnotation
from nbt.data.splits import CategoryPair, find_named_categories, list_category_pairs
from nbt.metrics.base import Metric, average_metrics, build_ratio_metric
from nbt.metrics.scorer import Hypotheses, MetricOptions, NotRun, References, Scorer, ScorerResults
from nbt.text.lexicon import Lexicon, get_default_lexicon

_COMPOSITION_METRIC = "Compositional accuracy (reconstruction)"
_PER_DOMAIN_METRICS = ("BLEU-4", "CIDEr", "METEOR", "SPICE")

# The published word lists, unchanged so that scores are comparable. They have "busses" but not "buses".
_PUBLISHED_WORDS = {
    "bottle": {"bottle", "bottles"},
    "bus": {"bus", "busses"},
    "couch": {"couch", "couches", "sofa", "sofas"},
    "microwave": {"microwave", "microwaves"},
    "pizza": {"pizza", "pizzas"},
    "suitcase": {"luggage", "luggages", "suitcase", "suitcases"},
    "tennis racket": {"racket", "rackets", "racquet", "racquets"},
    "zebra": {"zebra", "zebras"},
}


class NovelObjectScorer(Scorer):
    """F1 of each held-out category, and the language metrics in and out of domain."""

    def __init__(self, references: References, options: MetricOptions) -> None:
        super().__init__(references, options)
        self._positive_masks: dict[str, np.ndarray] = {}
        if references.split.held_out:
            lexicon = get_default_lexicon()
            lexicon.check_categories(references.split.held_out)
            for category in references.split.held_out:
                self._positive_masks[category] = find_positive_images(references.records, category, lexicon)

    def compute_metrics(self, hypotheses: Hypotheses) -> ScorerResults:
        if not self._positive_masks:
            return {}
        metrics = {}
        for category, positive_mask in self._positive_masks.items():
            predicted = [has_object_mention(text, category, get_default_lexicon()) for text in hypotheses.texts]
            metrics[f"F1 {category}"] = compute_object_f1(predicted, positive_mask)
        metrics["F1 mean"] = average_metrics(list(metrics.values()))

        positive_masks = list(self._positive_masks.values())
        for name in _PER_DOMAIN_METRICS:
            if name in hypotheses.metrics:
                metric = hypotheses.metrics[name]
                metrics[f"{name} in-domain"] = metric.select_images(~np.any(positive_masks, 0))
                metrics[f"{name} out-of-domain"] = average_metrics(list(map(metric.select_images, positive_masks)))
        return metrics

    def get_notes(self) -> list[str]:
        if not self._positive_masks:
            return []
        counts = ", ".join(f"{category} {mask.sum()}" for category, mask in self._positive_masks.items())
        return [f"Images whose references name each held-out object: {counts}."]


class CompositionScorer(Scorer):
    """Compositional accuracy on a robust split."""

    def compute_metrics(self, hypotheses: Hypotheses) -> ScorerResults:
        if self.references.split.kind != "robust":
            return {}
        records = self._training_records + self.references.records
        if not self._training_records or not all(record.has_box_annotations for record in records):
            reason = "needs the captions and ground-truth boxes of the split's training records too"
            return {_COMPOSITION_METRIC: NotRun(reason)}
        accuracy = compute_compositional_accuracy(hypotheses.texts, self._novel_pairs, get_default_lexicon())
        return {_COMPOSITION_METRIC: accuracy}

    def get_notes(self) -> list[str]:
        if self.references.split.kind != "robust":
            return []
        counts = f"{len(self._training_records):,} of the split's {len(self.references.split.ids['train']):,}"
        return [f"A pair is novel if none of the available training records ({counts}) names it."]

    @cached_property
    def _training_records(self) -> list[ImageAnnotation]:
        training_ids = self.references.split.ids["train"]
        return [record for record in self.references.dataset.values() if record.id in training_ids]

    @cached_property
    def _novel_pairs(self) -> list[set[CategoryPair]]:
        return find_novel_pairs(self.references.records, self._training_records, get_default_lexicon())


def has_object_mention(caption: str, category: str, lexicon: Lexicon) -> bool:
    """Return whether `caption` mentions `category`, by the published word list if there is one."""
    if category not in _PUBLISHED_WORDS:
        return category in lexicon.find_categories(caption)
    words = re.sub(r"[^\w\s]|_", "", caption.lower()).split()
    return not _PUBLISHED_WORDS[category].isdisjoint(words)


def find_positive_images(records: Sequence[ImageAnnotation], category: str, lexicon: Lexicon) -> np.ndarray:
    """Return bool [len(records)]: whether any reference of each record mentions `category`."""
    positive_mask = np.zeros(len(records), bool)
    for index, record in enumerate(records):
        positive_mask[index] = any(has_object_mention(caption, category, lexicon) for caption in record.captions)
    return positive_mask


def compute_object_f1(predicted: Sequence[bool], positive_mask: np.ndarray) -> Metric:
    """Return the F1 of `predicted` against `positive_mask`, both bool [I]. It is NaN without a positive image."""

    def compute_f1(totals: np.ndarray) -> np.ndarray:
        true_positive_count, predicted_count, positive_count = np.moveaxis(totals, -1, 0)
        return np.where(positive_count > 0, 200 * true_positive_count / (predicted_count + positive_count), np.nan)

    stats = np.column_stack([positive_mask & predicted, predicted, positive_mask]).astype(float)
    return Metric(stats, compute_f1)


def find_novel_pairs(
    records: Sequence[ImageAnnotation], training_records: Iterable[ImageAnnotation], lexicon: Lexicon
) -> list[set[CategoryPair]]:
    """Return, for each of `records`, the category pairs that its references mention and no training record does."""
    training_pairs: set[CategoryPair] = set()
    for record in training_records:
        training_pairs |= list_category_pairs(find_named_categories(record, lexicon))
    return [list_category_pairs(find_named_categories(record, lexicon)) - training_pairs for record in records]


def compute_compositional_accuracy(
    captions: Sequence[str], novel_pairs: Sequence[set[CategoryPair]], lexicon: Lexicon
) -> Metric:
    """Return the percentage of the images with `novel_pairs` whose caption mentions both categories of one pair."""
    hits = [_has_pair_mention(caption, pairs, lexicon) for caption, pairs in zip(captions, novel_pairs, strict=True)]
    return build_ratio_metric(hits, scale=100).select_images(list(map(bool, novel_pairs)))


def _has_pair_mention(caption: str, pairs: set[CategoryPair], lexicon: Lexicon) -> bool:
    """A pair needs two mentions: the one word "bike" is not both a bicycle and a motorcycle."""
    for first_candidates, second_candidates in itertools.permutations(lexicon.find_object_mentions(caption), 2):
        if any(first in first_candidates and second in second_candidates for first, second in pairs):
            return True
    return False
