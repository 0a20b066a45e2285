"""The interface between the trainer and a training objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from nbt.data.splits import Split
from nbt.data.store import FeatureStore
from nbt.models.file import TrainedModel
from nbt.runtime.distributed import DistributedContext
from nbt.training.config import TrainConfig


@dataclass(frozen=True)
class TaskInputs:
    """Everything that a task is built from. `base` is the model to fine-tune, if any."""

    stores: Sequence[FeatureStore]
    split: Split
    config: TrainConfig
    context: DistributedContext
    base: TrainedModel | None = None


@dataclass(frozen=True)
class ValidationResult:
    """The outcome of one validation. A task may subclass it to pass fitted postprocessors to `save_model`."""

    scores: Mapping[str, float | None]  # None if the validation data does not define the metric.
    image_count: int
    sample_outputs: Sequence[str]  # Shown in TensorBoard.

    def to_dict(self) -> dict[str, Any]:
        """Return the scores as the run's log and the model's history store them."""
        return {**self.scores, "photos": self.image_count}


class DeviceBatch(Protocol):
    def to(self, device: torch.device) -> Self: ...


class TrainingTask[Model: nn.Module, Batch: DeviceBatch, Result: ValidationResult](ABC):
    """A dataset, a model, a loss and a validation. To add a task, subclass this and list it in `registry.TASKS`.

    The constructor takes `TaskInputs`. It raises NbtError for unsuitable inputs, and writes no file. Every process
    builds the task, and data loader workers receive it by pickling.

    Attributes:
        selection_metric: The key of `ValidationResult.scores` whose highest value selects the saved model.
        min_selection_images: With fewer validation images the metric is too noisy, and the latest model is saved.
        adamw_layers: The names of the linear layers that Muon must leave to AdamW.
        sample_weights: [samples], the weight of each sample in its batch's loss.
        samples_per_epoch: The length of the result of `sample_epoch`.
        dataset_statistics: Counts that describe the data. They are logged, and must be equal for a run to resume.
    """

    selection_metric: ClassVar[str]
    min_selection_images: ClassVar[int] = 1
    adamw_layers: ClassVar[frozenset[str]] = frozenset()

    sample_weights: np.ndarray
    samples_per_epoch: int
    dataset_statistics: Mapping[str, Mapping[str, int]]

    @abstractmethod
    def build_model(self) -> Model:
        """Return the initial model, on the CPU. It must depend only on the task's inputs."""

    def prepare_training(self) -> None:  # noqa: B027 (an optional hook)
        """Do expensive setup. All processes call this once before their first step, so it may run collectives."""

    def sample_epoch(self, rng: np.random.Generator) -> np.ndarray:
        """Return the sample indices of one epoch. Adjacent indices share a batch."""
        return rng.permutation(self.samples_per_epoch)

    @abstractmethod
    def collate_batch(self, sample_indices: np.ndarray) -> Batch:
        """Load the samples into one batch on the CPU. This may run in a data loader worker."""

    @abstractmethod
    def compute_loss(self, model: Model, batch: Batch) -> Tensor:
        """Return the scalar loss of `batch`, averaged according to `sample_weights`."""

    @abstractmethod
    def validate_model(self, model: Model) -> Result:
        """Score `model`, which is in evaluation mode, without modifying it. Only the main process calls this."""

    @abstractmethod
    def save_model(self, model: Model, validation: Result, step: int, loss: float, path: Path) -> None:
        """Atomically write `model`, the best so far. `loss` is the mean since the previous validation."""


type AnyTask = TrainingTask[Any, Any, Any]
