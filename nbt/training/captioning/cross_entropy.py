"""Cross-entropy training with teacher forcing. A sample is one caption."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbt.data.regions import RegionBatch
from nbt.data.targets import CaptionTarget, GroundedCaption, TargetBatch, collate_targets, encode_target
from nbt.errors import NbtError
from nbt.models.base import CaptionModel
from nbt.models.factory import ARCHITECTURES
from nbt.models.loss import compute_caption_loss
from nbt.training.captioning.base import CaptioningTask
from nbt.training.captioning.grounding import GroundedExample, build_vocabulary, ground_examples, truncate_captions
from nbt.training.captioning.initialization import initialize_model, initialize_word_vectors
from nbt.training.task import TaskInputs

logger = logging.getLogger(__name__)

MAX_AUTOMATIC_WORDS = 100  # The limit of the caption length if data.max_words is not set.

_LENGTH_JITTER = 3  # Captions are batched by length plus this much noise, which saves padding but keeps variety.


class CrossEntropyBatch(NamedTuple):
    regions: RegionBatch
    targets: TargetBatch

    def to(self, device: torch.device) -> "CrossEntropyBatch":
        return CrossEntropyBatch(self.regions.to(device), self.targets.to(device))


class CrossEntropyTask(CaptioningTask[CrossEntropyBatch]):
    """Captions and boxes are held in memory. Image features are read from the stores for each batch."""

    def __init__(self, inputs: TaskInputs) -> None:
        super().__init__(inputs)
        data_config = self._config.data
        rows = [
            row for row in self._training_rows if row.record.captions and (row.has_image or data_config.layout_captions)
        ]
        grounded, new_labels = ground_examples(rows, self._region_source, self._config, inputs.split.held_out)
        if not grounded:
            raise NbtError(
                f"{inputs.stores[0].path}: no training record has a caption and an image or boxes; "
                "let nbt prepare finish"
            )
        self._max_words = self._select_max_words(grounded)
        grounded = [truncate_captions(example, self._max_words) for example in grounded]

        vocabulary = build_vocabulary(grounded, self._region_source.lexicon, new_labels, data_config.min_word_count)
        self.vocabulary = self._base_vocabulary.merge_vocabulary(vocabulary) if self._base_vocabulary else vocabulary

        self._has_pointer = ARCHITECTURES[self._config.model.arch].has_pointer
        self._targets, statistics = self._encode_captions(grounded)
        self._set_examples([example for example, _ in grounded], statistics)
        self._check_pointer_targets()
        self._index_samples(np.array([len(captions) for _, captions in grounded]))

    def build_model(self) -> CaptionModel:
        model_config = self._build_model_config(self._max_words)
        model = initialize_model(model_config, self.vocabulary, self._channels, self._config.seed, self._base_network)
        if not self._base_network:
            initialize_word_vectors(model, self._count_words())
        return model

    def sample_epoch(self, rng: np.random.Generator) -> np.ndarray:
        """Return the epoch's captions, approximately sorted by length."""
        shuffled_within_examples = np.lexsort((rng.random(len(self._targets)), self._example_indices))
        sample_indices: np.ndarray = shuffled_within_examples[self._epoch_mask]
        noisy_lengths = self.sample_weights[sample_indices] + _LENGTH_JITTER * rng.random(len(sample_indices))
        return sample_indices[np.argsort(noisy_lengths)]

    def collate_batch(self, sample_indices: np.ndarray) -> CrossEntropyBatch:
        regions = self._collate_regions([self.examples[index] for index in self._example_indices[sample_indices]])
        targets = [self._targets[index] for index in sample_indices]
        return CrossEntropyBatch(regions, collate_targets(targets, regions.valid_mask.shape[1]))

    def compute_loss(self, model: CaptionModel, batch: CrossEntropyBatch) -> Tensor:
        return compute_caption_loss(model, batch.regions, batch.targets, self._config.label_smoothing)

    def _select_max_words(self, grounded: Sequence[GroundedExample]) -> int:
        """Return data.max_words, or else the length of the longest caption, but at least model.max_words."""
        lengths = [len(caption.tokens) for _, captions in grounded for caption in captions]
        max_words = self._config.data.max_words
        if max_words is None:
            max_words = max(self._config.model.max_words, min(max(lengths), MAX_AUTOMATIC_WORDS))
        if truncated_count := sum(length > max_words for length in lengths):
            message = "%s captions have more than %d words and are truncated; data.max_words sets this limit"
            logger.warning(message, f"{truncated_count:,}", max_words)
        return max_words

    def _encode_captions(
        self, grounded: Sequence[GroundedExample]
    ) -> tuple[list[CaptionTarget], dict[str, Counter[str]]]:
        """Return the target of every caption, and the statistics of images and of annotation-only records."""
        targets = []
        statistics: dict[str, Counter[str]] = {"photos": Counter(), "layouts": Counter()}
        for example, captions in grounded:
            counts = statistics["photos" if example.row.has_image else "layouts"]
            counts["records"] += 1
            for caption in captions:
                target = encode_target(caption, example.regions.labels, self.vocabulary)
                counts["captions"] += 1
                counts["object_words"] += len(caption.regions)
                counts["grounded"] += len(set(target.positive_pairs[:, 0].tolist()))
                if not self._has_pointer:
                    target = encode_target(GroundedCaption(caption.tokens, {}), (), self.vocabulary)
                targets.append(target)
        return targets, statistics

    def _check_pointer_targets(self) -> None:
        has_slots = any(counts["grounded"] for counts in self.dataset_statistics.values())
        if self._has_pointer and not self._base_network and not has_slots:
            raise NbtError(
                f"{self._inputs.stores[0].path}: no object word found a region, so the pointer has no targets; "
                "fine-tune the default model, or prepare the store with ground-truth boxes or another detector"
            )

    def _index_samples(self, caption_counts: np.ndarray) -> None:
        """Set up `sample_epoch` from the number of captions of each example.

        An epoch has every caption of an image, and data.layout_captions of each annotation-only record.
        """
        has_image = [example.row.has_image for example in self.examples]
        epoch_counts = np.where(has_image, caption_counts, self._config.data.layout_captions)
        self._example_indices = np.repeat(np.arange(len(caption_counts)), caption_counts)
        first_sample_indices = caption_counts.cumsum() - caption_counts
        indices_within_example = np.arange(len(self._targets)) - first_sample_indices[self._example_indices]
        self._epoch_mask = indices_within_example < epoch_counts[self._example_indices]
        self.samples_per_epoch = int(self._epoch_mask.sum())
        self.sample_weights = np.array([len(target.tokens) for target in self._targets])

    def _count_words(self) -> Tensor:
        """Return [V], the number of times that each text word is a target."""
        word_count = len(self.vocabulary.words)
        tokens = np.concatenate([target.tokens for target in self._targets])
        return torch.from_numpy(np.bincount(tokens[tokens < word_count], minlength=word_count))
