"""Image captions whose object words are grounded in boxes, after Neural Baby Talk (Lu et al. 2018)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbt.errors import NbtError
from nbt.results import Caption, Mention

if TYPE_CHECKING:
    from nbt.captioner import Captioner
    from nbt.decoding.request import CaptionRequest
    from nbt.structures import LabelledBox

__version__ = "0.6.0"  # pyproject.toml reads the package version from here.
__all__ = ["Caption", "CaptionRequest", "Captioner", "LabelledBox", "Mention", "NbtError", "__version__"]

# These modules import NumPy or torch. They load on first access, which keeps `import nbt` fast.
_LAZY_EXPORTS = {
    "CaptionRequest": "nbt.decoding.request",
    "Captioner": "nbt.captioner",
    "LabelledBox": "nbt.structures",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_EXPORTS:
        return getattr(import_module(_LAZY_EXPORTS[name]), name)
    raise AttributeError(f"module 'nbt' has no attribute '{name}'")
