"""The process group that torchrun, or a launcher with the same environment variables, starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from nbt.errors import NbtError

# The other processes wait in a collective while the main process reads annotations or validates.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)
_MAX_PORT = 65_535
_LAUNCH_REMEDY = "start the command with torchrun, or unset WORLD_SIZE to run one process"


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. The default is a single process, for which every collective is a no-op.

    All processes must call each collective method, in the same order.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only process that writes files and reports progress."""
        return self.rank == 0

    def broadcast_object[T](self, value: T) -> T:
        """Return the main process's `value`."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def gather_object[T](self, value: T) -> list[T]:
        """Return each rank's `value` in the main process, and an empty list in the others."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_main_process else []
        distributed.gather_object(value, values or None)
        return values

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return each rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Join the launcher's process group if WORLD_SIZE is above 1. On CUDA, LOCAL_RANK selects the GPU."""
    world_size = _read_integer_variable("WORLD_SIZE", 1, 2**31 - 1) if os.environ.get("WORLD_SIZE") else 1
    if world_size == 1:
        yield DistributedContext(device)
        return
    rank = _read_integer_variable("RANK", 0, world_size - 1)
    _read_integer_variable("MASTER_PORT", 0, _MAX_PORT)
    if not os.environ.get("MASTER_ADDR"):
        raise NbtError(f"environment variable MASTER_ADDR is not set, but WORLD_SIZE is; {_LAUNCH_REMEDY}")
    backend = "gloo"
    if device.type == "cuda":
        backend = "cpu:gloo,cuda:nccl"
        device = torch.device("cuda", _read_integer_variable("LOCAL_RANK", 0, torch.cuda.device_count() - 1))
        torch.cuda.set_device(device)
    distributed.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield DistributedContext(device, rank, world_size)
    finally:
        distributed.destroy_process_group()


def _read_integer_variable(name: str, minimum: int, maximum: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        raise NbtError(f"environment variable {name} is not set, but WORLD_SIZE is; {_LAUNCH_REMEDY}")
    if not (text.isdecimal() and minimum <= int(text) <= maximum):
        raise NbtError(
            f"environment variable {name} is {text!r}, expected an integer from {minimum} to {maximum}; "
            f"{_LAUNCH_REMEDY}"
        )
    return int(text)
