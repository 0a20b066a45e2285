"""Captioning speed, through the library and through the command line."""

import os
import resource
import time
from functools import partial

from .measure import Measurements, Workload, get_peak_memory_mb, measure_median_ms, measure_ms, run_nbt

_SINGLE_IMAGE_COUNT = 60
_WARMUP_IMAGE_COUNT = 15
_STAGE_IMAGE_COUNT = 20  # Images on which the detector, the encoder and the search are timed separately.
_COMMAND_IMAGE_COUNT = 100  # Images that one `nbt caption` process receives.


def measure_single_images(workload: Workload) -> Measurements:
    """Measure the latency of `Captioner.caption` after a warmup, and of each of its stages."""
    from nbt import Captioner

    captioner = Captioner.load(device=workload.device)
    extractor = captioner.extractor
    image_paths = workload.image_paths[:_SINGLE_IMAGE_COUNT]
    for path in image_paths[:_WARMUP_IMAGE_COUNT]:
        captioner.caption(path)
    end_to_end = {
        "ms": measure_median_ms(captioner.caption, image_paths),
        "12 megapixels, ms": measure_median_ms(captioner.caption, workload.large_image_paths),
        "peak MB": get_peak_memory_mb(),
    }

    images = [extractor.load(path) for path in image_paths[:_STAGE_IMAGE_COUNT]]
    multi_object_features = [features for features in map(captioner.detect, images) if len(features.detections) > 1]
    caption_with_constraints = partial(captioner.caption, mention=[1, 2])
    return end_to_end | {
        "reading, ms": measure_median_ms(extractor.load, image_paths),
        "detector, ms": measure_median_ms(lambda image: extractor.detector([image]), images),
        "encoder, ms": measure_median_ms(lambda image: extractor.encoder([image]), images),
        "search, ms": measure_median_ms(captioner.caption, multi_object_features),
        "search with two required regions, ms": measure_median_ms(caption_with_constraints, multi_object_features),
        "runtime": extractor.detector.precision,
    }


def measure_directory(workload: Workload) -> Measurements:
    """Measure the mean time per image of `Captioner.caption_many`, including the lazy loading of the networks."""
    from nbt import Captioner

    captioner = Captioner.load(device=workload.device)
    start_time = time.perf_counter()
    peak_memory_mb = [get_peak_memory_mb() for _ in captioner.caption_many(workload.image_paths)]
    elapsed_ms = 1000 * (time.perf_counter() - start_time)
    image_count = len(peak_memory_mb)
    return {
        "photos": image_count,
        "ms": elapsed_ms / image_count,
        "peak MB after a fifth": peak_memory_mb[image_count // 5],
        "peak MB": peak_memory_mb[-1],
    }


def measure_command(workload: Workload) -> Measurements:
    """Measure whole `nbt` processes, with the models cached and the Hugging Face Hub offline."""
    run_offline = partial(run_nbt, environment={**os.environ, "HF_HUB_OFFLINE": "1"})

    def caption_images(*image_paths: str) -> None:
        run_offline(["caption", "--device", workload.device, *image_paths])

    batch_paths = workload.image_paths[:_COMMAND_IMAGE_COUNT]
    return {
        "ms": measure_median_ms(caption_images, workload.image_paths[:5]),
        "12 megapixels, ms": measure_median_ms(caption_images, workload.large_image_paths[:3]),
        "--help, ms": measure_median_ms(run_offline, [["--help"]] * 5),
        f"{len(batch_paths)} photos, ms a photo": measure_ms(caption_images, *batch_paths) / len(batch_paths),
        "peak MB": get_peak_memory_mb(resource.RUSAGE_CHILDREN),
    }
