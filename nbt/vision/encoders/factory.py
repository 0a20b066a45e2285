"""The registry of image encoders."""

import pkgutil
from pathlib import Path

from nbt.errors import NbtError
from nbt.io.hub import read_model_config
from nbt.vision.encoders.base import ImageEncoder

# The `model_type` in a checkpoint's config.json, and the ImageEncoder subclass for it.
ENCODERS = {
    "dinov2": "nbt.vision.encoders.dinov2:Dinov2Encoder",
    "siglip": "nbt.vision.encoders.siglip:SiglipEncoder",
}


def get_encoder_class(directory: Path) -> type[ImageEncoder]:
    """Return the encoder class for the checkpoint in `directory`."""
    model_type = str(read_model_config(directory).get("model_type"))
    if model_type not in ENCODERS:
        raise NbtError(
            f"{directory}: its model type is {model_type}; choose an image encoder of type {' or '.join(ENCODERS)}"
        )
    return pkgutil.resolve_name(ENCODERS[model_type])
