"""Loading a detector's state dict from a user's file, without running any code that the file holds."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from nbt.errors import NbtError
from nbt.io.hub import check_loaded_tensors, describe_root_cause, read_shard_paths

# What pickles of NumPy arrays refer to. NumPy 2 renamed `core` to `_core`, and protocol 5 uses `_frombuffer`.
_ALLOWED_PICKLE_GLOBALS = {
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy.core.multiarray", "scalar"),
    ("numpy.core.numeric", "_frombuffer"),
}


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read the tensors of a checkpoint, which are at its top level or under the key "model".

    `path` is a .safetensors file, the .json index of sharded ones, a .pkl of NumPy arrays, or a file of `torch.save`.
    """
    try:
        checkpoint = _read_checkpoint(path)
        return {name: torch.as_tensor(value) for name, value in checkpoint.get("model", checkpoint).items()}
    except NbtError:
        raise
    except OSError as error:
        raise NbtError(f"{path}: {error.strerror or error}; give the path of the weights") from error
    except Exception as error:  # A damaged pickle can raise almost any type.
        # torch's message for a refused object advises turning the protection off, so it is left out.
        is_refused = isinstance(error, pickle.UnpicklingError) and path.suffix.lower() != ".pkl"
        cause = "" if is_refused else f" ({describe_root_cause(error)})"
        raise NbtError(f"{path}: damaged, or more than tensors{cause}; save the model's state_dict() alone") from error


def load_state_dict(model: nn.Module, state_dict: dict[str, Tensor], source: Path) -> None:
    """Fill all of `model` from `state_dict`, which was read from `source`. Unused heads, such as masks, are skipped."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    mismatched = {name for name, tensor in state_dict.items() if shapes.get(name, tensor.shape) != tensor.shape}
    matching = {name: tensor for name, tensor in state_dict.items() if name not in mismatched}
    report = model.load_state_dict(matching, strict=False)
    missing = [name for name in report.missing_keys if not name.endswith("num_batches_tracked")]
    check_loaded_tensors(source, shapes, set(missing) - mismatched, mismatched, report.unexpected_keys)


class _ArrayUnpickler(pickle.Unpickler):
    """Reads the pickles of NumPy arrays that detectron2's model zoo publishes, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_PICKLE_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def _read_checkpoint(path: Path) -> Any:
    match path.suffix.lower():
        case ".safetensors":
            return load_file(path)
        case ".json":
            tensors = {}
            for shard_path in read_shard_paths(path):
                tensors.update(load_file(shard_path))
            return tensors
        case ".pkl":
            with path.open("rb") as file:
                return _ArrayUnpickler(file, encoding="latin1").load()
        case _:
            return torch.load(path, "cpu", weights_only=True)
