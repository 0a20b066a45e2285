"""SigLIP and the fixed-resolution SigLIP 2, whose global embedding shares a space with text embeddings."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nbt.io.hub import load_pretrained
from nbt.vision.encoders.base import ImageEncoder

if TYPE_CHECKING:
    from nbt.runtime.network import FrozenNetwork

_MEAN = _STD = (0.5, 0.5, 0.5)
# The defaults of transformers' SiglipVisionConfig, which a config.json omits.
_DEFAULT_VISION_CONFIG = {"patch_size": 16, "hidden_size": 768}
# In SigLIP 2 B/16, a few tokens have very large inputs to these MLP outputs, which int8 cannot represent.
_FLOAT_LAYERS = ("head", *(f"layers.{index}.mlp.fc2" for index in (5, 8, 9, 10)))


class SiglipEncoder(ImageEncoder):
    """The grid is the patch tokens of the last layer, and the global embedding is their attention pooling."""

    @staticmethod
    def build_network(directory: Path) -> "FrozenNetwork":
        from nbt.vision.networks import Normalize, TransformersNetwork

        model = load_pretrained("SiglipVisionModel", directory)
        return TransformersNetwork(
            model,
            Normalize(_MEAN, _STD),
            ["last_hidden_state", "pooler_output"],
            float_layers=_FLOAT_LAYERS,
            smoothing_exponent=0.5,
        )

    @staticmethod
    def compute_grid_shape(model_config: dict[str, Any], input_size: int) -> tuple[int, int, int]:
        vision_config = _DEFAULT_VISION_CONFIG | model_config["vision_config"]
        grid_size = input_size // vision_config["patch_size"]
        return grid_size, grid_size, vision_config["hidden_size"]

    @staticmethod
    def split_outputs(outputs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        patch_tokens, global_embeddings = outputs
        return patch_tokens, global_embeddings
