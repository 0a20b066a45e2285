"""Timers, peak memory, process isolation and test images for the speed benchmarks."""

import multiprocessing
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image

NBT_EXECUTABLE = str(Path(sys.executable).with_name("nbt"))
_LARGE_IMAGE_SIZE = (4032, 3024)  # width and height: 12 megapixels

Measurements = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """The inputs that all speed benchmarks share."""

    image_paths: list[str]
    large_image_paths: list[str]  # 12-megapixel JPEGs
    device: str
    temporary_directory: Path


def measure_ms(function: Callable[..., object], *arguments: object) -> float:
    """Return the wall time of `function(*arguments)` in milliseconds."""
    start_time = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - start_time)


def measure_median_ms(function: Callable[[Any], object], inputs: Iterable[object]) -> float:
    """Call `function` once on each of `inputs`, and return the median wall time in milliseconds."""
    return median(measure_ms(function, argument) for argument in inputs)


def get_peak_memory_mb(scope: int = resource.RUSAGE_SELF) -> int:
    """Return the peak resident memory of this process, or with `resource.RUSAGE_CHILDREN` of its largest child."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(scope).ru_maxrss * bytes_per_unit / 1e6)


def run_in_subprocess(benchmark: Callable[..., Measurements], *arguments: object) -> Measurements:
    """Run `benchmark(*arguments)` in a new process, to isolate its peak memory. Floats are rounded to one decimal."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        measurements = pool.submit(benchmark, *arguments).result()
    return {name: round(value, 1) if isinstance(value, float) else value for name, value in measurements.items()}


def run_nbt(arguments: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> None:
    """Run the `nbt` command with `arguments`, and discard its output unless it fails."""
    process = subprocess.run([NBT_EXECUTABLE, *arguments], capture_output=True, env=environment)
    if process.returncode:
        sys.stderr.buffer.write(process.stderr)
        process.check_returncode()


def create_large_image(image_path: str, output_directory: Path) -> str:
    """Write a 12-megapixel JPEG of about 4 MB, like a phone's, and return its path.

    The image is `image_path`, upscaled. Noise is added because a smooth JPEG decodes unrealistically fast.
    """
    width, height = _LARGE_IMAGE_SIZE
    with Image.open(image_path) as image:
        pixels = np.asarray(image.convert("RGB").resize(_LARGE_IMAGE_SIZE), np.int16)
    noise = np.random.default_rng(0).integers(-7, 8, (height, width, 1), np.int16)
    noisy_pixels = (pixels + noise).clip(0, 255).astype(np.uint8)
    output_path = output_directory / Path(image_path).name
    Image.fromarray(noisy_pixels).save(output_path, "JPEG", quality=92)
    return str(output_path)
