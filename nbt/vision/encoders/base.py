"""The interface of an image encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nbt.errors import NbtError
from nbt.io.hub import read_model_config, resolve_model_directory
from nbt.io.images import LoadedImage
from nbt.runtime.backend import NetworkSpec
from nbt.runtime.factory import create_backend
from nbt.structures import ImageEmbedding

if TYPE_CHECKING:
    from nbt.runtime.network import FrozenNetwork


class ImageEncoder(ABC):
    """Maps an image to an S x S grid of C-channel features and a global embedding.

    The whole image is stretched to a square, because a crop would shift the boxes against the grid. A subclass
    implements the three abstract methods, and is listed in `factory.ENCODERS`.

    Args:
        name: a model name, as `resolve_model_directory` accepts it.
        input_size: the width and height of the network's input, in pixels.
        device: a resolved device name.

    Attributes:
        grid_shape: (S, S, C).
        precision: the runtime and its number formats, which a feature store records.
    """

    def __init__(self, name: str, input_size: int, device: str) -> None:
        directory = resolve_model_directory(name)
        try:
            self.grid_shape = self.compute_grid_shape(read_model_config(directory), input_size)
        except KeyError as error:
            raise NbtError(f"{name}: its config.json lacks {error}; save the model with save_pretrained") from error
        self._input_size = input_size
        builder = f"{type(self).__module__}:{type(self).__qualname__}.build_network"
        spec = NetworkSpec(name=name, directory=directory, builder=builder, input_sizes=((input_size, input_size),))
        self._backend = create_backend(spec, device)
        self.precision = self._backend.precision

    def __call__(self, images: Sequence[LoadedImage]) -> list[ImageEmbedding]:
        """Return the embedding of each image. Thread-safe."""
        pixels = np.stack([image.resize_pixels(self._input_size, self._input_size) for image in images])
        patch_tokens, global_embeddings = self.split_outputs(self._backend(pixels))
        grids = patch_tokens.reshape(len(images), *self.grid_shape)
        return list(map(ImageEmbedding.from_float_arrays, grids, global_embeddings))

    @staticmethod
    @abstractmethod
    def build_network(directory: Path) -> "FrozenNetwork":
        """Load the checkpoint in `directory`, with its normalization. Import torch inside this method only."""

    @staticmethod
    @abstractmethod
    def compute_grid_shape(model_config: dict[str, Any], input_size: int) -> tuple[int, int, int]:
        """Return (S, S, C) from the checkpoint's config.json."""

    @staticmethod
    @abstractmethod
    def split_outputs(outputs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Map the network's outputs to patch tokens [B, S * S, C], row by row, and global embeddings [B, C]."""
