"""Pretrained models: locating, downloading, identifying and loading them.

A model name is one of:

- a local directory;
- `OWNER/NAME` on the Hugging Face hub, which `$NBT_MODELS/OWNER/NAME` replaces if that directory exists;
- `local:TOKEN`, the opaque name that a shareable file holds in place of a path (see `make_shareable_name`).
"""

import hashlib
import logging
import os
import re
import secrets
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from platformdirs import user_cache_path, user_data_path
from safetensors import SafetensorError, safe_open

from nbt.errors import NbtError, format_truncated_list
from nbt.io.files import open_json, write_atomically

log = logging.getLogger(__name__)


class PinnedModel(NamedTuple):
    revision: str  # the commit on the hub
    weights_digest: str  # `compute_weights_digest` of that commit


PINNED_MODELS = {
    "facebook/detr-resnet-50": PinnedModel(
        "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b", "4659fec31416ee4e-8d3f98ff21487cd4"
    ),
    "facebook/dinov2-small": PinnedModel(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056", "29305a448c372b07-71a1679bb209a42d"
    ),
    "google/owlvit-base-patch32": PinnedModel(
        "cbc355fb364588351c5d51c7f74465e8e7ec6f72", "93e732f09c718fc9-ee5ced83dd6d5e8a"
    ),
    "google/siglip2-base-patch16-224": PinnedModel(
        "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2", "c7307a6d04ddbcf5-089962c16832bacb"
    ),
    "sentence-transformers/all-MiniLM-L6-v2": PinnedModel(
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41", "8d88d1be708723a3-3439b80647fbf592"
    ),
}

_CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"
_SHARD_INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = (_CONFIG_FILE, _WEIGHTS_FILE)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_OPAQUE_NAME = re.compile(r"local:(?P<token>[0-9a-f]{16})(:(?P<hub_name>.+))?")
_WEIGHTS_DIGEST = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")
_LAYER_INDEX = re.compile(r"\.\d+\.")

_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
_DEFAULT_TIMEOUT_SECONDS = 10  # huggingface_hub's own default
_MAX_TIMEOUT_SECONDS = 3600


def resolve_model_directory(name: str, files: Sequence[str] = WEIGHT_FILES) -> Path:
    """Return a directory that holds `files` of the model `name`, downloading them if necessary.

    `model.safetensors` in `files` also stands for a sharded checkpoint. A cached model costs no request.
    """
    limit_hub_timeouts()
    name = resolve_opaque_name(name)
    directory = _find_local_directory(name)
    if directory is None and not _HUB_NAME.fullmatch(name):
        raise NbtError(f"{name}: no such directory; expected a model directory, or OWNER/NAME on huggingface.co")
    if directory is None:
        return _find_cached_snapshot(name, files) or _download_snapshot(name, files)
    missing_files = _list_missing_files(directory, files)
    if missing_files:
        raise NbtError(
            f"{directory}: the directory lacks {format_truncated_list(missing_files)}; "
            "save the model there with save_pretrained"
        )
    return directory


def read_model_config(directory: Path) -> dict[str, Any]:
    """Return the content of the `config.json` in `directory`."""
    with open_json(directory / _CONFIG_FILE, "the config.json that save_pretrained writes") as config:
        return dict(config)


def read_shard_paths(index_path: Path) -> list[Path]:
    """Return the files that the index of a sharded safetensors checkpoint lists."""
    with open_json(index_path, "the index of a sharded safetensors checkpoint") as index:
        return [index_path.parent / file_name for file_name in sorted(set(index["weight_map"].values()))]


def read_tensors(directory: Path, prefix: str) -> dict[str, np.ndarray]:
    """Return the checkpoint's tensors whose names start with `prefix`, as float32 and without the prefix."""
    tensors = {}
    for path in _list_weight_paths(directory):
        with safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118 (it is not iterable)
            is_bfloat16 = any(file.get_slice(name).get_dtype() == "BF16" for name in names)
        with safe_open(path, "pt" if is_bfloat16 else "numpy") as file:  # NumPy has no bfloat16.
            for name in names:
                tensor = file.get_tensor(name)
                tensors[name.removeprefix(prefix)] = np.asarray(tensor.float() if is_bfloat16 else tensor, np.float32)
    return tensors


def get_checkpoint_signature(directory: Path) -> str:
    """Return a string that changes whenever the config or the weights in `directory` are written."""
    entries = []
    for path in [directory / _CONFIG_FILE, *_list_weight_paths(directory)]:
        status = path.stat()
        entries.append((str(path), status.st_size, status.st_mtime_ns))
    return repr(entries)


def get_cache_directory() -> Path:
    """Return the root of nbt's cache, whose content can always be rebuilt."""
    return Path(os.environ.get("NBT_CACHE") or user_cache_path("nbt"))


def limit_hub_timeouts() -> None:
    """Bring the hub's timeout variables into the range that its client accepts. Call this before importing it.

    huggingface_hub raises on import if a value is not an integer, and its sockets overflow above about 2,000,000
    seconds. The variables override the `etag_timeout` argument, so they have to be corrected in the environment.
    """
    constants = sys.modules.get("huggingface_hub.constants")
    for variable in _TIMEOUT_VARIABLES:
        if variable not in os.environ:
            continue
        seconds = _DEFAULT_TIMEOUT_SECONDS
        with suppress(ValueError):
            if int(os.environ[variable]) > 0:
                seconds = min(int(os.environ[variable]), _MAX_TIMEOUT_SECONDS)
        os.environ[variable] = str(seconds)
        if constants is not None:
            setattr(constants, variable, seconds)


def compute_weights_digest(directory: Path) -> str:
    """Return the identity of the weights in `directory`, for `is_same_weights`.

    It is two hashes of the tensors, one rounded to bfloat16 and one to float16, so neither sharding nor saving in half
    precision makes a copy another model. The tensors are read once per checkpoint, and never for a pinned revision.
    """
    for pinned in PINNED_MODELS.values():
        if directory.parts[-2:] == ("snapshots", pinned.revision):
            return pinned.weights_digest
    key = hashlib.sha256(get_checkpoint_signature(directory).encode()).hexdigest()[:16]
    cache_path = get_cache_directory() / "digests" / key
    with suppress(OSError):
        digest = cache_path.read_text(encoding="ascii", errors="replace")
        if _WEIGHTS_DIGEST.fullmatch(digest):
            return digest
    digest = _hash_tensors(_list_weight_paths(directory))
    with suppress(OSError, NbtError), write_atomically(cache_path) as temporary_path:
        temporary_path.write_text(digest, encoding="ascii")
    return digest


def find_weights_digest(name: str) -> str | None:
    """Return the digest of the model `name` if it is pinned or on this machine, otherwise None. Downloads nothing."""
    if name in PINNED_MODELS:
        return PINNED_MODELS[name].weights_digest
    with suppress(NbtError):
        name = resolve_opaque_name(name)
        directory = _find_local_directory(name)
        if directory is None and _HUB_NAME.fullmatch(name):
            directory = _find_cached_snapshot(name, WEIGHT_FILES)
        if directory is not None and not _list_missing_files(directory, WEIGHT_FILES):
            return compute_weights_digest(directory)
    return None


def is_same_weights(digest: str, other_digest: str) -> bool:
    """Return whether two digests belong to weights that are equal in bfloat16 or in float16."""
    return not set(digest.split("-")).isdisjoint(other_digest.split("-"))


def make_absolute_name(name: str) -> str:
    """Return the absolute path if `name` is an existing path, otherwise `name`."""
    return os.path.realpath(name) if os.path.exists(name) else name


def make_shareable_name(name: str) -> str:
    """Return a name for the same model that reveals no local path.

    A hub name is returned as it is. A path is recorded in the user's data directory under a random token, and becomes
    `local:TOKEN`. A copy of a pinned model becomes `local:TOKEN:OWNER/NAME`, which other machines can download.
    """
    location = make_absolute_name(name)
    if _OPAQUE_NAME.fullmatch(location) or _HUB_NAME.fullmatch(location):
        return name
    opaque_name = f"local:{_register_location(location)}"
    digest = find_weights_digest(location)
    for hub_name, pinned in PINNED_MODELS.items():
        if digest is not None and is_same_weights(digest, pinned.weights_digest):
            return f"{opaque_name}:{hub_name}"
    return opaque_name


def resolve_opaque_name(name: str) -> str:
    """Return the path or hub name behind a result of `make_shareable_name`. Any other name is returned as it is."""
    match = _OPAQUE_NAME.fullmatch(name)
    if match is None:
        return name
    entry_path = _get_registry_directory() / match["token"]
    location = _read_registry_entry(entry_path)
    if location is not None and (os.path.exists(location) or not match["hub_name"]):
        return location
    if match["hub_name"]:
        return match["hub_name"]
    raise NbtError(
        f"{name}: stands for a local file or directory on the machine that trained the model; get a copy, "
        f"and give it as the detector or the encoder, or write its absolute path into {entry_path}"
    )


def load_pretrained(auto_class: str, directory: Path, unused_layers: tuple[str, ...] = ()) -> Any:
    """Load a frozen float32 model with transformers. Code that comes with the model is never run.

    Args:
        auto_class: the name of the class to load with, such as "AutoModel".
        directory: a result of `resolve_model_directory`.
        unused_layers: prefixes of tensors that the checkpoint may lack, because the caller ignores their output.
    """
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = getattr(transformers, auto_class).from_pretrained(
            directory,
            dtype=torch.float32,
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # They are reported below, by name.
            output_loading_info=True,
        )
    except Exception as error:  # Config validation, safetensors and each architecture raise their own types.
        raise NbtError(
            f"{directory}: transformers cannot load it with {auto_class} ({describe_root_cause(error)}); "
            "check that its files are complete, or choose another model"
        ) from error
    check_loaded_tensors(
        directory,
        expected=model.state_dict().keys(),
        missing=[name for name in report["missing_keys"] if not name.startswith(unused_layers)],
        mismatched=[name for name, *_ in report["mismatched_keys"]],
        unexpected=report["unexpected_keys"],
    )
    return model.eval().requires_grad_(False)


def check_loaded_tensors(
    source: Path,
    expected: Iterable[str],
    missing: Collection[str],
    mismatched: Collection[str],
    unexpected: Iterable[str],
) -> None:
    """Raise NbtError unless the checkpoint `source` filled the whole network.

    Args:
        expected: the names of the network's tensors.
        missing: those that the checkpoint lacks.
        mismatched: those that have another shape in the checkpoint.
        unexpected: the checkpoint's other tensors. An unused head is allowed; more layers of a stack are not.
    """
    patterns = {_LAYER_INDEX.sub(".N.", name) for name in expected}
    surplus = [name for name in unexpected if _LAYER_INDEX.sub(".N.", name) in patterns]
    problems = {
        "lacks {count} of the network's tensors": missing,
        "does not fit: {count} of its tensors have another shape": mismatched,
        "does not fit: {count} of its tensors belong to a deeper network": surplus,
    }
    for template, names in problems.items():
        if names:
            raise NbtError(
                f"{source}: {template.format(count=len(names))} ({format_truncated_list(sorted(names))}); "
                "give weights that were saved from the same architecture, with the same classes"
            )


def describe_root_cause(error: BaseException) -> str:
    """Return the type and the first line of the exception at the bottom of the chain of `error`."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def _find_local_directory(name: str) -> Path | None:
    candidates = [Path(name)]
    if os.environ.get("NBT_MODELS"):
        candidates.append(Path(os.environ["NBT_MODELS"], name))
    return next((path.resolve() for path in candidates if os.path.isdir(path)), None)


def _list_weight_paths(directory: Path) -> list[Path]:
    if not (directory / _WEIGHTS_FILE).is_file() and (directory / _SHARD_INDEX_FILE).is_file():
        return read_shard_paths(directory / _SHARD_INDEX_FILE)
    return [directory / _WEIGHTS_FILE]


def _list_missing_files(directory: Path, files: Sequence[str]) -> list[str]:
    paths = []
    for file_name in files:
        paths += _list_weight_paths(directory) if file_name == _WEIGHTS_FILE else [directory / file_name]
    return [path.name for path in paths if not path.is_file()]


def _get_revision(name: str) -> str:
    return PINNED_MODELS[name].revision if name in PINNED_MODELS else "main"


def _find_cached_snapshot(name: str, files: Sequence[str]) -> Path | None:
    limit_hub_timeouts()
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # For an invalid name, the download reports the cause.
        config_path = try_to_load_from_cache(name, _CONFIG_FILE, revision=_get_revision(name))
        if isinstance(config_path, str) and not _list_missing_files(Path(config_path).parent, files):
            return Path(config_path).parent
    return None


def _download_snapshot(name: str, files: Sequence[str]) -> Path:
    from huggingface_hub import hf_hub_download

    log.info("Downloading %s", name)
    try:
        snapshot = Path(hf_hub_download(name, _CONFIG_FILE, revision=_get_revision(name))).parent

        def download_file(file_name: str) -> Path:
            # A snapshot is named after its commit, so all files come from one commit even if the branch moves.
            return Path(hf_hub_download(name, file_name, revision=snapshot.name))

        for file_name in files:
            if file_name == _WEIGHTS_FILE:
                _download_weights(download_file)
            else:
                download_file(file_name)
    except Exception as error:  # The client passes on the errors of its HTTP library and of the file system.
        raise NbtError(
            f"{name}: cannot fetch this model from huggingface.co ({describe_root_cause(error)}); try again once that "
            f"is resolved, or put its {', '.join(files)} in the directory $NBT_MODELS/{name} (see docs/install.md)"
        ) from error
    return snapshot


def _download_weights(download_file: Callable[[str], Path]) -> None:
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        download_file(_WEIGHTS_FILE)
    except RemoteEntryNotFoundError:
        try:
            index_path = download_file(_SHARD_INDEX_FILE)
        except RemoteEntryNotFoundError:
            raise FileNotFoundError("the repository has no safetensors weights") from None
        for shard_path in read_shard_paths(index_path):
            download_file(shard_path.name)


def _hash_tensors(paths: Sequence[Path]) -> str:
    import torch

    tensor_hashes: dict[torch.dtype, list[str]] = {torch.bfloat16: [], torch.float16: []}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (the file is not iterable)
                    tensor = file.get_tensor(name)
                    if not tensor.is_floating_point():  # Index buffers and counters are not weights.
                        continue
                    for dtype, hashes in tensor_hashes.items():
                        content = tensor.to(dtype).flatten().view(torch.uint8).numpy()
                        hashes.append(f"{name}:{hashlib.sha256(content.data).hexdigest()}")
        except (SafetensorError, OSError) as error:
            raise NbtError(f"{path}: cannot read the weights ({error}); copy the file again") from error
    listings = ["\n".join(sorted(hashes)) for hashes in tensor_hashes.values()]
    return "-".join(hashlib.sha256(listing.encode()).hexdigest()[:16] for listing in listings)


def _get_registry_directory() -> Path:
    return user_data_path("nbt") / "local_models"


def _read_registry_entry(entry_path: Path) -> str | None:
    with suppress(OSError):
        return os.fsdecode(entry_path.read_bytes()).rstrip("\r\n")
    return None


def _register_location(location: str) -> str:
    """Return the token of `location`. It is random, because a hash would confirm a guessed path."""
    registry = _get_registry_directory()
    for entry_path in sorted(registry.glob("[0-9a-f]" * 16)):
        if _read_registry_entry(entry_path) == location:
            return entry_path.name
    token = secrets.token_hex(8)
    try:
        with write_atomically(registry / token) as temporary_path:
            temporary_path.write_bytes(os.fsencode(location))
    except (OSError, NbtError) as error:  # A trained model is worth saving without the entry.
        log.warning("Cannot record %s in %s (%s); name it again when loading the model", location, registry, error)
    return token
