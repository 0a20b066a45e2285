"""The task-independent training loop: gradient accumulation, data parallelism, validation and checkpoints."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from nbt.data.splits import Split
from nbt.data.store import FeatureStore
from nbt.errors import NbtError
from nbt.models.file import TrainedModel
from nbt.runtime.distributed import DistributedContext
from nbt.training.config import TrainConfig
from nbt.training.data_loader import BatchLoader, MicroBatch
from nbt.training.monitor import TrainingMonitor
from nbt.training.optimizers import build_optimizers, compute_learning_rate, has_bfloat16
from nbt.training.registry import create_task
from nbt.training.run_directory import RunDirectory, TrainingProgress, TrainingState
from nbt.training.task import AnyTask, TaskInputs

logger = logging.getLogger(__name__)


def train_model(
    stores: Sequence[FeatureStore],
    output_directory: Path,
    config: TrainConfig,
    context: DistributedContext,
    split: Split | None = None,
    *,
    base: TrainedModel | None = None,
    overwrite: bool = False,
    workers: int | None = None,
) -> Path:
    """Train a model, or resume the unfinished run in `output_directory`. Every process must call this.

    Args:
        split: By default, the split that the stores' records have.
        base: The model to fine-tune. By default, the task initializes a new one.
        overwrite: Replace another run in `output_directory` once this one is complete.
        workers: The number of data loader processes. By default none on a CPU, and up to 8 on a GPU.

    Returns:
        The path of the model with the best validation score.
    """
    output_run = RunDirectory(output_directory)
    if not overwrite:
        output_run.check_unfinished()
    for store in stores:  # A store that is still filling can look different to each process.
        store.restrict_rows(np.all(context.all_gather_object(store.done), axis=0))
    split = split or Split.from_annotations([record for store in stores for record in store.records])
    task = create_task(TaskInputs(stores, split, config, context, base))
    loader = BatchLoader(task, config, context)
    total_steps = config.max_steps or max(config.min_steps, round(config.epochs * loader.batches_per_epoch))
    trainer = Trainer(task.build_model().to(context.device), task, config, total_steps, context)

    if not context.is_main_process:
        trainer.run_steps(loader, workers, recorder=None)
        return output_run.model_path

    inputs = {
        "data": task.dataset_statistics,
        "stores": [store.compute_content_digest() for store in stores],
        "from": base.history.loss if base else None,
    }
    with (
        _wrap_os_errors(output_directory),
        output_run.open_run(config, inputs, trainer.state, overwrite) as run,
        closing(RunRecorder(run, trainer.state, task, config, total_steps)) as recorder,
    ):
        trainer.run_steps(loader, workers, recorder)
    logger.info("The model is %s", output_run.model_path)
    return output_run.model_path


class Trainer:
    """Optimizes `model` for `task`. Every process has one, and all must call its methods together."""

    def __init__(
        self, model: nn.Module, task: AnyTask, config: TrainConfig, total_steps: int, context: DistributedContext
    ) -> None:
        self._task = task
        self._config = config
        self._total_steps = total_steps
        self._context = context
        self._loss_module: nn.Module = _LossModule(model, task)
        if context.world_size > 1:
            # A batch can leave a head unused, such as the slot refinement if no caption has a slot.
            self._loss_module = DistributedDataParallel(
                self._loss_module, broadcast_buffers=False, find_unused_parameters=True
            )
        self._uses_bfloat16 = config.mixed_precision and has_bfloat16(context.device)
        precision = torch.bfloat16 if self._uses_bfloat16 else torch.float32
        self.state = TrainingState(model, build_optimizers(model, config, precision, task.adamw_layers))

    def run_steps(self, loader: BatchLoader, workers: int | None, recorder: "RunRecorder | None") -> None:
        """Train from the run's checkpoint to the last step. Only the main process has a `recorder`."""
        position = (recorder.run, recorder.progress.step) if recorder else None
        position = self._context.broadcast_object(position)
        assert position is not None
        run, start_step = position
        if start_step == self._total_steps:
            return
        if start_step:
            run.restore_checkpoint(self.state)
        with self._enable_autocast():
            self._task.prepare_training()
        batches = loader.iterate_batches(start_step, workers)
        for step in range(start_step + 1, self._total_steps + 1):
            loss = self.train_step(step, next(batches))
            if not math.isfinite(loss):
                raise NbtError(f"{run.path}: the loss became {loss} at step {step}; lower learning_rate")
            if recorder:
                recorder.record_step(loss, compute_learning_rate(step, self._total_steps, self._config))

    def train_step(self, step: int, micro_batches: Sequence[MicroBatch]) -> float:
        """Update the weights from this process's `micro_batches`, and return the loss of the whole batch."""
        self._loss_module.train()
        self._loss_module.zero_grad()
        total_loss = torch.zeros((), device=self._context.device)
        for micro_batch in micro_batches:
            # With gradient accumulation, DDP needs to synchronize only in the last backward pass.
            gradient_sync: Any = nullcontext()
            if isinstance(self._loss_module, DistributedDataParallel) and micro_batch is not micro_batches[-1]:
                gradient_sync = self._loss_module.no_sync()
            with gradient_sync:
                total_loss += self._accumulate_gradients(step, micro_batch)
        if self._context.world_size > 1:
            distributed.all_reduce(total_loss)
        torch.nn.utils.clip_grad_norm_(self._loss_module.parameters(), self._config.max_grad_norm)
        learning_rate = compute_learning_rate(step, self._total_steps, self._config)
        for optimizer in self.state.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
        return total_loss.item()

    def _accumulate_gradients(self, step: int, micro_batch: MicroBatch) -> Tensor:
        """Run one forward and backward pass. Its random numbers do not depend on which process runs it."""
        seed_sequence = np.random.SeedSequence([self._config.seed, step, micro_batch.batch_position])
        torch.manual_seed(seed_sequence.generate_state(1)[0])
        with self._enable_autocast():
            loss: Tensor = micro_batch.loss_weight * self._loss_module(micro_batch.data.to(self._context.device))
        (loss * self._context.world_size).backward()  # DDP divides the summed gradients by world_size.
        return loss.detach()

    def _enable_autocast(self) -> torch.autocast:
        return torch.autocast(self._context.device.type, torch.bfloat16, enabled=self._uses_bfloat16)


class RunRecorder:
    """The main process's work after each step: logging, validation, and saving the best model and the checkpoint."""

    def __init__(
        self, run: RunDirectory, state: TrainingState, task: AnyTask, config: TrainConfig, total_steps: int
    ) -> None:
        self.run = run
        self.progress: TrainingProgress = run.read_progress()
        self._state = state
        self._task = task
        self._validation_steps = {
            math.ceil(total_steps * number / config.validations) for number in range(1, config.validations + 1)
        }
        self._checkpoint_interval_seconds = 60 * config.checkpoint_minutes
        self._last_checkpoint_time = time.monotonic()
        self._monitor = TrainingMonitor(run.tensorboard_path, self.progress, total_steps)

    def record_step(self, loss: float, learning_rate: float) -> None:
        self.progress.losses.append(loss)
        self._monitor.log_step(learning_rate)
        is_validation_step = self.progress.step in self._validation_steps
        if is_validation_step:
            self._validate_and_save_best()
        if is_validation_step or time.monotonic() - self._last_checkpoint_time >= self._checkpoint_interval_seconds:
            self.run.save_checkpoint(self._state, self.progress)
            self._last_checkpoint_time = time.monotonic()

    def close(self) -> None:
        self._monitor.close()

    def _validate_and_save_best(self) -> None:
        model = self._state.model.eval()
        metric = self._task.selection_metric
        result = self._task.validate_model(model)
        self._monitor.log_validation(result, metric)
        is_best = all(result.scores[metric] >= score for score in self.progress.get_scores(metric))
        if is_best or result.image_count < self._task.min_selection_images:
            self._task.save_model(model, result, self.progress.step, self.progress.mean_loss, self.run.model_path)
        self.progress.add_validation(result.to_dict())


class _LossModule(nn.Module):
    """Computes the whole loss in one `forward` call, as DistributedDataParallel requires."""

    def __init__(self, model: nn.Module, task: AnyTask) -> None:
        super().__init__()
        self.model = model
        self._task = task

    def forward(self, batch: Any) -> Tensor:
        return self._task.compute_loss(self.model, batch)


@contextmanager
def _wrap_os_errors(output_directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NbtError(
            f"{output_directory}: cannot write the run ({error.strerror or error}); "
            "check the path, its permissions and the free space, then run the same command to resume"
        ) from error
