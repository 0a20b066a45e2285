"""Speed of the data commands: `nbt prepare`, a training step and `nbt score`."""

import csv
import json
import resource
import time
from itertools import cycle
from pathlib import Path
from random import Random
from statistics import fmean

from .measure import Measurements, Workload, get_peak_memory_mb, measure_ms, run_nbt

_CAPTIONS_PER_IMAGE = 5
_VOCABULARY_SIZE = 7000
_WARMUP_STEPS = 2
_TIMED_STEPS = 10
_SCHEDULE_STEPS = 1000  # The length of the learning-rate schedule.
_SCORED_IMAGE_COUNT = 5000


def measure_prepare(workload: Workload, image_count: int) -> Measurements:
    """Measure a whole `nbt prepare` process on `image_count` images. The store is kept for `measure_training`."""
    image_directory = workload.temporary_directory / f"prepare{image_count}"
    image_directory.mkdir()
    file_names = [f"{index}.jpg" for index in range(image_count)]
    for file_name, source_path in zip(file_names, cycle(workload.image_paths)):
        (image_directory / file_name).symlink_to(Path(source_path).absolute())
    captions_path = image_directory / "captions.csv"
    _write_synthetic_captions(captions_path, file_names)

    store_path = _get_store_path(workload, image_count)
    elapsed_ms = measure_ms(run_nbt, ["prepare", captions_path, "--out", store_path, "--device", workload.device])
    return {"photos": image_count, "ms": elapsed_ms, "peak MB": get_peak_memory_mb(resource.RUSAGE_CHILDREN)}


def measure_training(workload: Workload, image_count: int) -> Measurements:
    """Measure training steps of the default model and batch size, on the store that `measure_prepare` created."""
    from nbt.data.splits import Split
    from nbt.data.store import FeatureStore
    from nbt.runtime.device import select_device
    from nbt.runtime.distributed import DistributedContext
    from nbt.training.config import DataConfig, TrainConfig
    from nbt.training.data_loader import BatchLoader
    from nbt.training.registry import create_task
    from nbt.training.task import TaskInputs
    from nbt.training.trainer import Trainer

    config = TrainConfig(data=DataConfig(min_word_count=1))
    context = DistributedContext(select_device(workload.device))
    loader_ms = []
    update_ms = []
    caption_counts = []
    with FeatureStore(_get_store_path(workload, image_count)) as store:
        # The vocabulary, and with it the cost of a step, grows with the training set. Hold out the minimum: one image.
        val_id, *train_ids = (record.id for record in store.records)
        split = Split("standard", {"train": frozenset(train_ids), "val": frozenset([val_id]), "test": frozenset()})
        task = create_task(TaskInputs([store], split, config, context))
        trainer = Trainer(task.build_model().to(context.device), task, config, _SCHEDULE_STEPS, context)
        batches = BatchLoader(task, config, context).iterate_batches()
        for step in range(1, _WARMUP_STEPS + _TIMED_STEPS + 1):
            start_time = time.perf_counter()
            micro_batches = next(batches)
            loader_ms.append(1000 * (time.perf_counter() - start_time))
            update_ms.append(measure_ms(trainer.train_step, step, micro_batches))
            caption_counts.append(sum(len(micro_batch.data.targets.tokens) for micro_batch in micro_batches))

    mean_loader_ms = fmean(loader_ms[_WARMUP_STEPS:])
    mean_step_ms = mean_loader_ms + fmean(update_ms[_WARMUP_STEPS:])
    return {
        "ms a step": mean_step_ms,
        "captions a second": 1000 * fmean(caption_counts[_WARMUP_STEPS:]) / mean_step_ms,
        "loader, % of a step": 100 * mean_loader_ms / mean_step_ms,
    }


def measure_scoring(workload: Workload) -> Measurements:
    """Measure a whole `nbt score --no-java` process on synthetic captions."""
    file_names = [f"{index}.jpg" for index in range(_SCORED_IMAGE_COUNT)]
    references_path = workload.temporary_directory / "references.csv"
    _write_synthetic_captions(references_path, file_names)
    results = [{"image_id": name, "caption": f"a person word{index} word1"} for index, name in enumerate(file_names)]
    results_path = workload.temporary_directory / "results.json"
    results_path.write_text(json.dumps(results))
    elapsed_ms = measure_ms(run_nbt, ["score", results_path, references_path, "--no-java"])
    return {"images": len(file_names), "ms": elapsed_ms}


def _get_store_path(workload: Workload, image_count: int) -> Path:
    return workload.temporary_directory / f"{image_count}.h5"


def _write_synthetic_captions(output_path: Path, file_names: list[str]) -> None:
    """Write a CSV file of random captions for `file_names`, with COCO's caption length and vocabulary size."""
    rng = Random(0)
    vocabulary = [f"word{index}" for index in range(_VOCABULARY_SIZE)]
    with output_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file_name", "caption"])
        for file_name in file_names * _CAPTIONS_PER_IMAGE:
            words = rng.choices(vocabulary, k=rng.randint(6, 11))
            writer.writerow([file_name, " ".join(["a", "person", *words])])
