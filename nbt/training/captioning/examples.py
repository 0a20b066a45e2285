"""Selecting the training and validation records of a set of stores, and the regions of each record."""

import logging
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nbt.data.annotations import ImageAnnotation
from nbt.data.splits import SUBSETS, Split, has_category_mention, sample_subsets
from nbt.data.store import FeatureStore
from nbt.errors import NbtError
from nbt.structures import Detections, ImageEmbedding
from nbt.text.lexicon import Lexicon
from nbt.text.nouns import get_default_taxonomy
from nbt.text.vocabulary import Vocabulary
from nbt.training.config import TrainConfig

logger = logging.getLogger(__name__)

_MIN_PSEUDO_LABEL_SCORE = 0.8


class StoreRow(NamedTuple):
    """A reference to one record of a store."""

    store: FeatureStore
    row: int

    @property
    def record(self) -> ImageAnnotation:
        return self.store.records[self.row]

    @property
    def has_image(self) -> bool:
        return self.store.has_image(self.row)

    def read_embedding(self) -> ImageEmbedding | None:
        """Read the encoder's features, or return None for an annotation-only record."""
        return self.store.read_embedding(self.row) if self.has_image else None

    def read_global_embedding(self) -> np.ndarray:
        return self.store.read_global_embedding(self.row)


class Example(NamedTuple):
    """A record with the regions that the model sees."""

    row: StoreRow
    regions: Detections


class RegionSource:
    """The lexicon of a run, and each record's candidate regions and ground truth under its data settings.

    Args:
        held_out: The categories that training must not see.
        base_vocabulary: The vocabulary of the initial model, whose categories extend the lexicon.
    """

    def __init__(
        self, config: TrainConfig, held_out: Sequence[str] = (), base_vocabulary: Vocabulary | None = None
    ) -> None:
        base_categories = base_vocabulary.slot_only_categories if base_vocabulary else {}
        self.lexicon = Lexicon.load(config.data.category_names).merge_categories(base_categories)
        self.lexicon.check_categories(held_out)
        self._noun_categories = get_default_taxonomy().map_categories(self.lexicon.categories)
        self._config = config
        self._held_out = held_out
        self._detector_labels: dict[FeatureStore, set[str]] = {}
        self._ground_truth_cache: dict[StoreRow, Detections] = {}

    def exclude_held_out(self, rows: Sequence[StoreRow]) -> list[StoreRow]:
        """Return the `rows` whose captions mention no held-out category."""
        if not self._held_out:
            return list(rows)
        return [row for row in rows if not has_category_mention(row.record, self._held_out, self.lexicon)]

    def get_noun_categories(self, store: FeatureStore) -> dict[str, str]:
        """Return `Vocabulary.noun_categories` if `store` is open-vocabulary, and otherwise an empty mapping."""
        return self._noun_categories if store.extractor_config.noun_detector else {}

    def has_detected_regions(self, row: StoreRow) -> bool:
        """Return whether the regions of `row` are detections rather than ground-truth boxes."""
        return row.has_image and not (self._config.data.true_boxes and row.record.has_box_annotations)

    def get_region_labels(self, row: StoreRow) -> Container[str]:
        """Return the labels that a region of `row` can have."""
        if self.has_detected_regions(row):
            return self._get_detector_labels(row.store)
        return self.get_ground_truth(row).labels

    def read_candidates(self, row: StoreRow) -> Detections:
        """Return the boxes from which the regions of `row` are selected. A "beagle" is labeled "dog"."""
        if not self.has_detected_regions(row):
            return self.get_ground_truth(row)
        detections = row.store.read_detections(row.row)
        noun_categories = self.get_noun_categories(row.store)
        detections = replace(detections, labels=tuple(noun_categories.get(label, label) for label in detections.labels))
        return detections.select_indices(np.flatnonzero(detections.scores >= self._config.model.regions.min_score))

    def get_ground_truth(self, row: StoreRow) -> Detections:
        """Return the ground truth of `row`, with labels mapped to the detector's: "puppy" becomes "dog"."""
        ground_truth = row.record.ground_truth
        if self._config.data.true_boxes:
            return ground_truth
        if row not in self._ground_truth_cache:
            known = self._get_detector_labels(row.store)
            labels = (label if label in known else self.lexicon.get_category(label) for label in ground_truth.labels)
            self._ground_truth_cache[row] = replace(ground_truth, labels=tuple(labels))
        return self._ground_truth_cache[row]

    def _get_detector_labels(self, store: FeatureStore) -> set[str]:
        if store not in self._detector_labels:
            # A noun is detected only as an image's subject, so ground truth cannot count on a region of that label.
            self._detector_labels[store] = set(store.labels).difference(self.get_noun_categories(store))
        return self._detector_labels[store]


def select_confident_regions(regions: Detections) -> Detections:
    """Return the regions that serve as pseudo ground truth for an image without box annotations."""
    return regions.select_indices(np.flatnonzero(regions.scores >= _MIN_PSEUDO_LABEL_SCORE))


def partition_stores(stores: Sequence[FeatureStore], split: Split, seed: int) -> tuple[list[StoreRow], list[StoreRow]]:
    """Return the training rows and the validation rows. If `split` has no val subset, `seed` samples one.

    An annotation-only record is never validated, because its regions are the ground truth.
    """
    first_store = stores[0]
    subsets: dict[str | None, list[StoreRow]] = defaultdict(list)
    for store in stores:
        store.check_encoder_compatibility(first_store.extractor_config, first_store.path)
        for index, record in enumerate(store.records):
            subsets[_get_subset(record, split)].append(StoreRow(store, index))
    if not split.ids["val"]:
        val_ids = set(sample_subsets({row.record.id for row in subsets["train"] if row.has_image}, seed)["val"])
        subsets["val"] = [row for row in subsets["train"] if row.record.id in val_ids]
        logger.info("The data has no val split, so %d training images serve as one", len(val_ids))

    training_rows = _exclude_evaluation_images(subsets["train"], subsets["val"] + subsets["test"])
    if not training_rows:
        raise NbtError(f"{first_store.path}: has no training records; prepare a store with a train split")
    if unused_ids := split.ids["train"] - {row.record.id for row in training_rows}:
        total = len(split.ids["train"])
        logger.info("%s of the split's %s training ids are left out", f"{len(unused_ids):,}", f"{total:,}")
    validation_rows = [row for row in subsets["val"] if row.has_image and row.record.captions]
    if not validation_rows:
        raise NbtError(
            f"{first_store.path}: has 0 val images; add a store that has some, or move training ids to the val split"
        )
    return training_rows, validation_rows


def _get_subset(record: ImageAnnotation, split: Split) -> str | None:
    """Return the subset of `split` that lists the record's id. If several do, the record's own split decides."""
    subsets = [subset for subset in SUBSETS if record.id in split.ids[subset]]
    if len(subsets) > 1:
        return "train" if record.is_training else record.split
    return subsets[0] if subsets else None


def _exclude_evaluation_images(rows: Sequence[StoreRow], evaluation_rows: Sequence[StoreRow]) -> list[StoreRow]:
    """Return the `rows` that do not share both an id and a caption with one of `evaluation_rows`.

    Two stores can assign one image to different subsets, but they can also use one id for different images.
    """
    evaluation_captions: dict[str, set[str]] = defaultdict(set)
    for row in evaluation_rows:
        evaluation_captions[row.record.id].update(map(_normalize_caption, row.record.captions))
    kept_rows = []
    for row in rows:
        captions = evaluation_captions.get(row.record.id)
        if not captions or captions.isdisjoint(map(_normalize_caption, row.record.captions)):
            kept_rows.append(row)
    return kept_rows


def _normalize_caption(caption: str) -> str:
    """Remove case, spaces and punctuation, in which editions of one dataset differ."""
    return "".join(filter(str.isalnum, caption.casefold()))
