"""Inference with OpenVINO on a CPU, from an on-disk cache of compiled networks.

A cache entry is a directory with one blob per input size, and `precision.txt`, which is written last. Each blob ends
with its CRC-32, which is verified when the blob is loaded. An incomplete or damaged entry is compiled again.
"""

import hashlib
import importlib
import logging
import mmap
import os
import subprocess
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from nbt.io.hub import get_cache_directory, get_checkpoint_signature
from nbt.runtime.backend import BackendError, NetworkSpec

log = logging.getLogger(__name__)

PRECISION_FILE = "precision.txt"
PROGRESS_LINE = "step done"  # The compiler process prints it after each step.
USER_ERROR_STATUS = 3  # The compiler's exit status when its last line is a complete error message.

_CACHE_VERSION = 6  # Increase it when a network's forward pass, the quantization, the ranges or the blob layout change.
_CHECKSUM_BYTES = 4

_performance_hint = ContextVar("performance_hint", default="LATENCY")


class OpenVinoBackend:
    """An `InferenceBackend` for batches of one image. Each input size is loaded when it is first used."""

    def __init__(self, spec: NetworkSpec) -> None:
        self._spec = spec
        self._directory = _get_entry_directory(spec)
        self._models: dict[tuple[int, int, str], _CompiledModel] = {}
        self._lock = threading.Lock()
        self.precision = self._read_or_compile(partial(_read_precision, self._directory))

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        _, height, width, _ = pixels.shape
        key = (width, height, _performance_hint.get())
        with self._lock:
            if key not in self._models:
                self._models[key] = self._load_model(*key)
        return self._models[key](pixels)

    def _load_model(self, width: int, height: int, performance_hint: str) -> "_CompiledModel":
        blob = self._read_or_compile(partial(_map_blob, get_blob_path(self._directory, width, height)))
        float_precision = self.precision.split()[-1]
        return _CompiledModel(blob, {"PERFORMANCE_HINT": performance_hint, "INFERENCE_PRECISION_HINT": float_precision})

    def _read_or_compile[Content](self, read_file: Callable[[], Content | None]) -> Content:
        """Return `read_file()`. If that is None, the file is absent or damaged, so compile the entry first."""
        content = read_file()
        if content is None:
            with _lock_entry(self._directory):
                if read_file() is None:  # Another process may have compiled it while this one waited.
                    _run_compiler(self._spec, self._directory)
            content = read_file()
        if content is None:
            raise BackendError(f"{self._directory}: damaged right after compilation; set NBT_CACHE to another disk")
        return content


@contextmanager
def use_throughput_hint() -> Iterator[None]:
    """Make this thread's OpenVINO calls share the cores with other threads' calls, at the cost of latency."""
    token = _performance_hint.set("THROUGHPUT")
    try:
        yield
    finally:
        _performance_hint.reset(token)


@cache
def import_openvino() -> Any:
    """Import OpenVINO with its telemetry package hidden, so that it falls back to its own inert stub."""
    telemetry_name = "openvino_telemetry"
    telemetry_module = sys.modules.get(telemetry_name)
    sys.modules[telemetry_name] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[telemetry_name]
        if telemetry_module:
            sys.modules[telemetry_name] = telemetry_module


@cache
def get_core() -> Any:
    """Return the process's `openvino.Core`."""
    return import_openvino().Core()


def get_float_precision() -> str:
    """Return the type of the layers that are not int8: the CPU's fastest, unless NBT_RUNTIME is "float32"."""
    if os.environ.get("NBT_RUNTIME") == "float32":
        return "f32"
    return str(get_core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name())


def describe_precision(is_quantized: bool) -> str:
    """Return the content of `PRECISION_FILE`, such as "openvino int8 and bf16"."""
    prefix = "openvino int8 and" if is_quantized else "openvino"
    return f"{prefix} {get_float_precision()}"


def get_blob_path(directory: Path, width: int, height: int) -> Path:
    return directory / f"{width}x{height}.blob"


def compute_checksum(content: memoryview) -> bytes:
    """Return the bytes that follow `content` in a blob."""
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


class _CompiledModel:
    """A network loaded for one input size and one performance hint."""

    def __init__(self, blob: mmap.mmap, options: dict[str, str]) -> None:
        content = np.frombuffer(blob, np.uint8)[:-_CHECKSUM_BYTES]
        # OpenVINO reads from this tensor for as long as the model runs, but holds no reference to it.
        self._blob_tensor = import_openvino().Tensor(content, shared_memory=True)
        self._model = get_core().import_model(self._blob_tensor, "CPU", options)
        self._idle_requests: list[Any] = []
        self._resident_blob = blob if hasattr(blob, "madvise") else None

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        try:
            request = self._idle_requests.pop()
        except IndexError:
            request = self._model.create_infer_request()
        outputs = list(request.infer([pixels]).to_tuple())
        self._idle_requests.append(request)
        self._release_blob_pages()
        return outputs

    def _release_blob_pages(self) -> None:
        """The first inference copies most weights into the kernels' own layouts, so the mapped pages can go."""
        blob = self._resident_blob
        self._resident_blob = None
        if blob is not None:
            blob.madvise(mmap.MADV_DONTNEED)


def _get_entry_directory(spec: NetworkSpec) -> Path:
    identity = (
        _CACHE_VERSION,
        import_openvino().__version__,
        str(get_core().get_property("CPU", "FULL_DEVICE_NAME")),
        str(get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")),
        get_float_precision(),
        spec.builder,
        spec.input_sizes,
        spec.int8,
        get_checkpoint_signature(spec.directory),
    )
    return get_cache_directory() / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _read_precision(directory: Path) -> str | None:
    """Return the precision of a cache entry, or None if the entry is incomplete or damaged."""
    with suppress(OSError):
        precision = (directory / PRECISION_FILE).read_text(encoding="ascii", errors="replace")
        if precision in (describe_precision(is_quantized=True), describe_precision(is_quantized=False)):
            return precision
    return None


def _map_blob(path: Path) -> mmap.mmap | None:
    """Map a blob into memory, or return None if it is absent or fails its checksum."""
    try:
        with path.open("rb") as file:
            blob = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError):  # An empty file raises ValueError.
        return None
    is_intact = compute_checksum(memoryview(blob)[:-_CHECKSUM_BYTES]) == blob[-_CHECKSUM_BYTES:]
    return blob if is_intact else None


@contextmanager
def _lock_entry(directory: Path) -> Iterator[None]:
    """Create a cache entry's directory, and keep other processes from compiling it at the same time.

    The lock only saves duplicate work, because every file is replaced atomically and verified on its own. A file
    system without locks therefore goes without.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BackendError(f"{directory}: {error.strerror}; set NBT_CACHE to a writable directory") from error
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(directory / ".lock"))
        yield


def _run_compiler(spec: NetworkSpec, directory: Path) -> None:
    """Fill a cache entry in a subprocess, so that torch and about 1 GB of working memory are released afterward."""
    reason = "its cache was damaged" if (directory / PRECISION_FILE).exists() else "first run only"
    log.info("Preparing %s for this CPU (%s)", spec.name, reason)
    command = [sys.executable, "-P", "-m", "nbt.runtime.openvino_compile", spec.model_dump_json(), str(directory)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    last_message = "no output"
    with (
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
        tqdm(total=2 + len(spec.input_sizes), unit="step", leave=False, disable=None) as progress,
    ):
        for raw_line in process.stdout or ():
            line = raw_line.decode(errors="replace").strip()
            if line == PROGRESS_LINE:
                progress.update()
            elif line:
                last_message = line
    if process.returncode == USER_ERROR_STATUS:
        raise BackendError(last_message)
    if process.returncode:
        cause = f"killed by signal {-process.returncode}" if process.returncode < 0 else last_message
        raise BackendError(
            f"{spec.name}: cannot compile it for this CPU ({cause}); check the files in {spec.directory}, "
            f"the free memory, and the free space in {directory.parent}"
        )
