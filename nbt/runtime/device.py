"""Device selection and the CPU count. torch is imported only when a GPU may be present."""

import ctypes
import logging
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from nbt.errors import NbtError
from nbt.io.hub import describe_root_cause

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_CUDA_DRIVER_LIBRARIES = ("libcuda.so.1", "nvcuda.dll")
_ROCM_DRIVER_PATH = "/dev/kfd"


def select_device(name: str = "auto") -> "torch.device":
    """Return the device called `name`. "auto" is a CUDA GPU if torch can compute on one, otherwise the CPU."""
    import torch

    if name != "auto":
        return _check_device(name)
    if torch.cuda.is_available():
        try:
            return _check_device("cuda")
        except NbtError as error:
            log.warning("Using the CPU, because torch cannot use the GPU (%s)", describe_root_cause(error))
    return torch.device("cpu")


def resolve_device_name(name: str = "auto") -> str:
    """Return `str(select_device(name))`, without importing torch if the result can only be "cpu"."""
    if name == "cpu" or (name == "auto" and not _has_gpu_driver()):
        return "cpu"
    return str(select_device(name))


def get_cpu_count() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _check_device(name: str) -> "torch.device":
    """Launch a kernel on the device: `cuda.is_available()` is also true for a GPU that is full or unsupported."""
    import torch

    try:
        return torch.ones(1, device=name).add(1).device
    except (RuntimeError, AssertionError, ImportError, torch.cuda.DeferredCudaCallError) as error:
        raise NbtError(
            f"device '{name}' is not available here ({describe_root_cause(error)}); use auto, cpu, or cuda:N for a GPU"
        ) from error


def _has_gpu_driver() -> bool:
    for library in _CUDA_DRIVER_LIBRARIES:
        with suppress(OSError):
            return bool(ctypes.CDLL(library))
    return os.path.exists(_ROCM_DRIVER_PATH)
