"""Turning training records into grounded captions, and building the vocabulary that they need."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nbt.data.regions import select_regions
from nbt.data.targets import GroundedCaption, ground_by_label, ground_by_phrase
from nbt.structures import Detections
from nbt.text.lexicon import Lexicon
from nbt.text.nouns import get_default_taxonomy
from nbt.text.vocabulary import Vocabulary
from nbt.training.captioning.examples import Example, RegionSource, StoreRow, select_confident_regions
from nbt.training.captioning.noun_grounding import ground_nouns
from nbt.training.config import TrainConfig


class NewLabels(NamedTuple):
    """The labels in the data that are not categories of the run's lexicon."""

    detected: set[str]
    annotated: set[str]  # Only ground-truth boxes have these.
    noun_categories: dict[str, str]  # those of an open-vocabulary store; see `Vocabulary.noun_categories`


class GroundedExample(NamedTuple):
    example: Example
    captions: list[GroundedCaption]


def ground_examples(
    rows: Sequence[StoreRow], source: RegionSource, config: TrainConfig, held_out: Sequence[str]
) -> tuple[list[GroundedExample], NewLabels]:
    """Select the regions of each row, and ground its captions in them. Rows that teach nothing are dropped.

    Regions with a `held_out` label are removed; otherwise they would be negative examples for the pointer.
    """
    candidates = [source.read_candidates(row) for row in rows]
    new_labels = _find_new_labels(rows, candidates, source, config)
    region_labels = {*source.lexicon.categories, *new_labels.detected, *new_labels.annotated}
    region_labels = region_labels.union(new_labels.noun_categories).difference(held_out)

    # Phrase annotations locate their own nouns, so only the other records' labels must be parsed as object words.
    box_labels = {label for row in rows if not row.record.phrases for label in row.record.ground_truth.labels}
    lexicon = _add_categories(source.lexicon, new_labels.detected | (box_labels & new_labels.annotated))

    grounded_examples = []
    for row, boxes in zip(rows, candidates, strict=True):
        example = Example(row, select_regions(boxes, config.model.regions, region_labels))
        if not row.has_image and not len(example.regions):
            continue
        if captions := _ground_captions(example, source, lexicon):
            grounded_examples.append(GroundedExample(example, captions))
    return grounded_examples, new_labels


def truncate_captions(grounded: GroundedExample, max_words: int) -> GroundedExample:
    """Return `grounded` with only the first `max_words` tokens of each caption."""
    captions = []
    for tokens, regions_by_step in grounded.captions:
        kept_regions = {step: regions for step, regions in regions_by_step.items() if step < max_words}
        captions.append(GroundedCaption(tokens[:max_words], kept_regions))
    return GroundedExample(grounded.example, captions)


def build_vocabulary(
    grounded_examples: Sequence[GroundedExample], lexicon: Lexicon, new_labels: NewLabels, min_count: int
) -> Vocabulary:
    """Build a vocabulary of the words, and of the (label, name) pairs, that occur at least `min_count` times."""
    caption_tokens = []
    pair_counts: Counter[tuple[str, str]] = Counter()
    for example, captions in grounded_examples:
        for tokens, regions_by_step in captions:
            caption_tokens.append(tokens)
            for step, regions in regions_by_step.items():
                pair_counts.update({(example.regions.labels[region], str(tokens[step].name)) for region in regions})
    vocabulary = Vocabulary.build(caption_tokens, _add_categories(lexicon, new_labels.detected), min_count)
    label_pairs = [(label, label) for label in sorted(new_labels.annotated)]
    frequent_pairs = [pair for pair, count in sorted(pair_counts.items()) if count >= min_count]
    vocabulary = vocabulary.add_names(label_pairs + frequent_pairs)
    return vocabulary.add_nouns(new_labels.noun_categories, get_default_taxonomy())


def _find_new_labels(
    rows: Sequence[StoreRow], candidates: Sequence[Detections], source: RegionSource, config: TrainConfig
) -> NewLabels:
    detected: set[str] = set()
    annotated: set[str] = set()
    noun_categories: dict[str, str] = {}
    for row, boxes in zip(rows, candidates, strict=True):
        if source.has_detected_regions(row):
            store_nouns = source.get_noun_categories(row.store)
            noun_categories = store_nouns or noun_categories
            detected.update(label for label in boxes.labels if label not in store_nouns)
        if not row.record.phrases:
            annotated.update(source.get_ground_truth(row).labels)
    # Phrase annotations have thousands of labels. They count only as regions, and only if they are frequent.
    if config.data.true_boxes:
        image_counts = Counter(label for row in rows for label in set(row.record.ground_truth.labels))
        annotated.update(label for label, count in image_counts.items() if count >= config.data.min_word_count)
    categories = set(source.lexicon.categories)
    return NewLabels(detected - categories, annotated - categories - detected, noun_categories)


def _add_categories(lexicon: Lexicon, labels: Iterable[str]) -> Lexicon:
    return lexicon.merge_categories({label: [label] for label in sorted(labels)})


def _ground_captions(example: Example, source: RegionSource, lexicon: Lexicon) -> list[GroundedCaption]:
    """Return the captions of `example` that have at least one token."""
    row, regions = example
    if row.record.phrases:
        captions = ground_by_phrase(row.record, regions, lexicon)
    else:
        has_boxes = row.record.has_box_annotations
        ground_truth = source.get_ground_truth(row) if has_boxes else select_confident_regions(regions)
        captions = ground_by_label(row.record.captions, regions, ground_truth, lexicon, source.get_region_labels(row))
    nouns = source.get_noun_categories(row.store) if source.has_detected_regions(row) else {}
    return [ground_nouns(caption, regions, nouns) for caption in captions if caption.tokens]
