"""Opening a model file and reading its header. Nothing here imports torch, so feature extraction can start first."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from safetensors import SafetensorError, safe_open

from nbt.errors import NbtError
from nbt.vision.extractor import FeatureExtractorConfig

FORMAT_NAME = "nbt-model"
FORMAT_VERSION = 4
DEFAULT_MODEL_PATH = Path(__file__).parent.parent / "default.safetensors"

_REMEDY = "use a model.safetensors that training wrote, or 'default'"
_MAX_HEADER_SCAN_BYTES = 2**22
_PARSE_ERRORS = (SafetensorError, ValueError, TypeError, LookupError, RuntimeError, EOFError, BadZipFile, zlib.error)


class ModelFile(NamedTuple):
    """An open model file."""

    reader: Any  # the handle of `safetensors.safe_open`
    format_version: int
    header: dict[str, Any]

    def parse_extractor_config(self) -> FeatureExtractorConfig:
        return FeatureExtractorConfig.model_validate(self.header["front_end"])


def read_extractor_config(model: str | Path) -> FeatureExtractorConfig:
    """Return the feature extractor settings of `model`, which is a model file's path or "default"."""
    with open_model_file(model, "numpy") as file:
        return file.parse_extractor_config()


@contextmanager
def open_model_file(source: str | Path, framework: str) -> Iterator[ModelFile]:
    """Open the model file `source`, or the shipped model if `source` is "default".

    Args:
        source: The path of a model file, or "default".
        framework: The safetensors framework of the returned tensors, "pt" or "numpy".

    Raises:
        NbtError: The file is missing, of another type or too new, or parsing it fails inside the `with` block.
    """
    path = DEFAULT_MODEL_PATH if source == "default" else Path(source)
    if not path.is_file():
        raise NbtError(f"{path}: no such model file; {_REMEDY}")
    try:
        with safe_open(path, framework) as reader:
            metadata = reader.metadata() or {}
            if metadata.get("format") != FORMAT_NAME:
                raise NbtError(f"{path}: a safetensors file, but not an nbt model; {_REMEDY}")
            version = int(metadata["format_version"])
            if version > FORMAT_VERSION:
                raise NbtError(
                    f"{path}: has model format {version}, but this release reads 1 to {FORMAT_VERSION}; upgrade nbt"
                )
            yield ModelFile(reader, version, json.loads(metadata["header"]))
    except _PARSE_ERRORS as error:
        cause = "truncated or damaged" if _has_format_name(path) else "not a model file"
        raise NbtError(f"{path}: {cause}; {_REMEDY}") from error


def _has_format_name(path: Path) -> bool:
    """Return whether the start of the file at `path` contains `FORMAT_NAME`."""
    with path.open("rb") as file:
        return FORMAT_NAME.encode() in file.read(_MAX_HEADER_SCAN_BYTES)
