"""The interface between a frozen network and the runtimes that execute it."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from nbt.config import BaseConfig
from nbt.errors import NbtError

if TYPE_CHECKING:
    from nbt.runtime.network import FrozenNetwork


class BackendError(NbtError):
    """A backend cannot run its network on any input."""


class NetworkSpec(BaseConfig):
    """How to build a network. A backend that has it compiled already builds nothing, and so imports no torch."""

    name: str  # for messages
    directory: Path  # the checkpoint
    builder: str  # "package.module:callable", which maps `directory` to a FrozenNetwork
    input_sizes: tuple[tuple[int, int], ...]  # every (width, height) that the network will be given
    int8: bool = True  # whether to quantize, if the activation ranges of these weights are known

    def build_network(self) -> "FrozenNetwork":
        return pkgutil.resolve_name(self.builder)(self.directory).eval()


class InferenceBackend(Protocol):
    precision: str  # the runtime and its number formats, such as "torch f32"

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Run the network on uint8 `pixels` [B, H, W, 3], and return its outputs as float32. Thread-safe."""
