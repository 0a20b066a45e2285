"""DINOv2, the default image encoder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nbt.io.hub import load_pretrained
from nbt.vision.encoders.base import ImageEncoder

if TYPE_CHECKING:
    from nbt.runtime.network import FrozenNetwork


class Dinov2Encoder(ImageEncoder):
    """The grid is the patch tokens of the last layer, and the global embedding is its class token."""

    @staticmethod
    def build_network(directory: Path) -> "FrozenNetwork":
        from nbt.vision.networks import IMAGENET_MEAN, IMAGENET_STD, Normalize, TransformersNetwork

        model = load_pretrained("AutoModel", directory)
        return TransformersNetwork(model, Normalize(IMAGENET_MEAN, IMAGENET_STD), ["last_hidden_state"])

    @staticmethod
    def compute_grid_shape(model_config: dict[str, Any], input_size: int) -> tuple[int, int, int]:
        grid_size = input_size // model_config["patch_size"]
        return grid_size, grid_size, model_config["hidden_size"]

    @staticmethod
    def split_outputs(outputs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        (tokens,) = outputs  # [B, 1 + S * S, C]
        return tokens[:, 1:], tokens[:, 0]
