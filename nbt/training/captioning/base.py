"""What the captioning tasks share: region batches, validation, and writing the model file."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from nbt.data.regions import ModelInput, RegionBatch, collate_regions
from nbt.metrics.language import MIN_CIDER_IMAGES
from nbt.models.base import CaptionModel, ModelConfig
from nbt.models.file import TrainedModel, save_model
from nbt.models.provenance import TrainingHistory, TrainingSet
from nbt.text.vocabulary import Vocabulary
from nbt.training.captioning.examples import Example, RegionSource, StoreRow, partition_stores
from nbt.training.captioning.validation import CaptionValidationResult, CaptionValidator
from nbt.training.task import DeviceBatch, TaskInputs, TrainingTask

logger = logging.getLogger(__name__)

_RECORD_KIND_NAMES = {"photos": "images", "layouts": "annotation-only records"}


class CaptioningTask[Batch: DeviceBatch](TrainingTask[CaptionModel, Batch, CaptionValidationResult]):
    """A task that trains a `CaptionModel`. A subclass's constructor sets `vocabulary` and calls `_set_examples`."""

    selection_metric = "CIDEr"
    min_selection_images = MIN_CIDER_IMAGES
    adamw_layers = frozenset({"scene.location.0", "plurality"})  # Too few inputs or outputs to orthogonalize.

    vocabulary: Vocabulary

    def __init__(self, inputs: TaskInputs) -> None:
        self._inputs = inputs
        self._config = inputs.config
        self._channels = inputs.stores[0].channels
        self._base_network = inputs.base.network if inputs.base else None
        self._base_vocabulary = inputs.base.network.vocabulary if inputs.base else None
        if inputs.base:
            inputs.stores[0].check_encoder_compatibility(inputs.base.extractor_config, "the initial model")
        self._region_source = RegionSource(inputs.config, inputs.split.held_out, self._base_vocabulary)
        training_rows, self._validation_rows = partition_stores(inputs.stores, inputs.split, inputs.config.seed)
        self._training_rows: list[StoreRow] = self._region_source.exclude_held_out(training_rows)

    def validate_model(self, model: CaptionModel) -> CaptionValidationResult:
        return self._validator.validate_model(model)

    def save_model(
        self, model: CaptionModel, validation: CaptionValidationResult, step: int, loss: float, path: Path
    ) -> None:
        """Write `model` with the calibrator of `validation`. The initial model's reranker is not kept."""
        base = self._inputs.base
        history = TrainingHistory(
            held_out=[name for name in self._inputs.split.held_out if not base or name in base.history.held_out],
            dataset_statistics={kind: dict(counts) for kind, counts in self.dataset_statistics.items()},
            config=self._config.model_dump(exclude={"model": True, "data": {"category_names"}}),
            step=step,
            loss=loss,
            validation_scores=validation.to_dict(),
            base=base.history if base else None,
        )
        training_set = base.training_set if base else TrainingSet()
        training_set = training_set.add_images(example.row.record for example in self.examples)
        extractor_config = self._inputs.stores[0].extractor_config
        save_model(TrainedModel(model, extractor_config, history, training_set, calibrator=validation.calibrator), path)

    def _set_examples(self, examples: Sequence[Example], statistics: Mapping[str, Mapping[str, int]]) -> None:
        """Set the training examples and log their `statistics`, which are keyed by "photos" and "layouts"."""
        self.examples = examples
        self.dataset_statistics = statistics
        trained_rows = [example.row for example in examples]
        self._validator = CaptionValidator(
            self._validation_rows, trained_rows, self._config, self._region_source.lexicon
        )
        for kind, counts in statistics.items():
            if counts.get("records"):
                logger.info("%s", _format_statistics(_RECORD_KIND_NAMES[kind], counts))

    def _build_model_config(self, max_words: int) -> ModelConfig:
        """Return the model's config with a search length of `max_words`, or the initial model's if that is longer."""
        if self._base_network:
            max_words = max(max_words, self._base_network.config.max_words)
        return self._config.model.model_copy(update={"max_words": max_words})

    def _collate_regions(self, examples: Sequence[Example]) -> RegionBatch:
        model_inputs = [ModelInput(example.regions, example.row.read_embedding()) for example in examples]
        grid_side = self._config.model.regions.grid_side
        return collate_regions(model_inputs, self.vocabulary.label_ids, grid_side, self._channels)


def _format_statistics(record_kind: str, counts: Mapping[str, int]) -> str:
    message = f"{counts['records']:,} {record_kind}, {counts['captions']:,} captions"
    if object_word_count := counts.get("object_words"):
        grounded_count = counts["grounded"]
        fraction = grounded_count / object_word_count
        message += f": {grounded_count:,} of {object_word_count:,} object words found a region ({fraction:.0%})"
    return message
