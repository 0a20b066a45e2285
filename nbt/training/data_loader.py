"""Seeded batches of a task's samples, split into micro-batches that any number of processes can share."""

import math
import os
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset

from nbt.runtime.device import get_cpu_count
from nbt.runtime.distributed import DistributedContext
from nbt.training.config import TrainConfig
from nbt.training.task import AnyTask

_MAX_WORKERS = 8


class MicroBatch(NamedTuple):
    batch_position: int  # Its index in the whole batch, which seeds its dropout and sampling.
    loss_weight: float  # Its fraction of the whole batch's sample weight.
    data: Any  # The result of `TrainingTask.collate_batch`.


class BatchLoader(Dataset[list[MicroBatch]]):
    """The batches depend only on `config.seed`, so a run can resume at any step with any number of processes."""

    def __init__(self, task: AnyTask, config: TrainConfig, context: DistributedContext) -> None:
        self._task = task
        self._config = config
        self._context = context
        self.batches_per_epoch = math.ceil(task.samples_per_epoch / config.batch_size)

    def iterate_batches(self, start_step: int = 0, workers: int | None = None) -> Iterator[list[MicroBatch]]:
        """Endlessly yield this process's micro-batches of each batch, skipping the first `start_step` batches."""
        if workers is None:
            workers = self._get_default_worker_count()
        sampler = islice(self._sample_batches(), start_step, None)
        return iter(DataLoader(self, batch_size=None, sampler=sampler, num_workers=workers))

    def __getitem__(self, sample_indices: np.ndarray) -> list[MicroBatch]:
        """Split a batch into a multiple of `world_size` micro-batches, and collate those of this process."""
        world_size = self._context.world_size
        micro_batch_count = math.ceil(self._config.batch_parts / world_size) * world_size
        shards = np.array_split(sample_indices, micro_batch_count)
        weights = self._task.sample_weights
        total_weight = weights[sample_indices].sum()
        micro_batches = []
        for position in range(self._context.rank, micro_batch_count, world_size):
            shard = shards[position]
            loss_weight = float(weights[shard].sum() / total_weight)
            # Every process must run each backward pass, so an empty shard gets one sample with a weight of zero.
            data = self._task.collate_batch(shard if len(shard) else sample_indices[:1])
            micro_batches.append(MicroBatch(position, loss_weight, data))
        return micro_batches

    def _sample_batches(self) -> Iterator[np.ndarray]:
        for epoch in count():
            rng = np.random.default_rng([self._config.seed, epoch])
            batches = np.array_split(self._task.sample_epoch(rng), self.batches_per_epoch)
            for index in rng.permutation(self.batches_per_epoch):
                yield batches[index]

    def _get_default_worker_count(self) -> int:
        if self._context.device.type == "cpu":
            return 0  # Workers would compete with the model for cores.
        cores_per_process = get_cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return max(0, min(cores_per_process - 1, _MAX_WORKERS))
