"""Time nbt through each of its interfaces, compare it with BLIP-base and Florence-2-base, and check the targets.

python eval/speed.py IMAGES --out eval/results/speed.json

The baselines have random weights, generate exactly 12 tokens with a beam of 3, and use their fastest precision and
batch size. Exits with status 1 if a target is missed. Run it on an idle machine.
"""

import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path

from reporting import add_output_argument, create_parser, print_report, report_errors
from timing import captioning, demo, training
from timing.measure import NBT_EXECUTABLE, Measurements, Workload, create_large_image, run_in_subprocess

from nbt.io.paths import expand_directory

PARTS = ("library", "command", "demo", "peers", "data")
ROUND_COUNT = 3
LARGE_IMAGE_COUNT = 7

# The section, measurement and target names are the keys of eval/results/speed.json. They must stay the same, so that
# the reports of different releases can be compared.
Report = dict[str, Measurements]
Targets = dict[str, tuple[float, Callable[[Report], float]]]  # name: (bound, function that computes the value)

LOWER_BOUNDS: Targets = {
    "one photo, times as fast as BLIP-base": (
        8,
        lambda report: report["BLIP-base"]["ms"] / report["one photo"]["ms"],
    ),
    "one photo, times as fast as Florence-2-base": (
        15,
        lambda report: report["Florence-2-base"]["ms"] / report["one photo"]["ms"],
    ),
    "a folder, times as fast as BLIP-base in batches": (
        6,
        lambda report: report["BLIP-base"]["batched, ms"] / report["folder"]["ms"],
    ),
    "demo clients with their own result": (8, lambda report: report["demo"]["clients with their own result"]),
}
UPPER_BOUNDS: Targets = {
    "12 megapixels, times a small photo": (
        2,
        lambda report: report["one photo"]["12 megapixels, ms"] / report["one photo"]["ms"],
    ),
    "peak MB": (
        1500,
        lambda report: max(report[section]["peak MB"] for section in ("one photo", "folder", "command")),
    ),
    "nbt caption as a whole process, ms": (3000, lambda report: report["command"]["ms"]),
    "nbt --help, ms": (300, lambda report: report["command"]["--help, ms"]),
    "demo upload of 12 megapixels, ms": (500, lambda report: report["demo"]["12 megapixels, ms"]),
    "demo steering, ms": (
        150,
        lambda report: max(report["demo"]["require a region, ms"], report["demo"]["name a new box, ms"]),
    ),
    "prepare, time for ten times the photos": (
        10,
        lambda report: report["prepare more"]["ms"] / report["prepare"]["ms"],
    ),
    "prepare, memory for ten times the photos": (
        1.1,
        lambda report: report["prepare more"]["peak MB"] / report["prepare"]["peak MB"],
    ),
    "training's loader, % of a step": (10, lambda report: report["train"]["loader, % of a step"]),
}


def run_benchmarks(
    workload: Workload, parts: Collection[str], store_size: int, round_count: int
) -> Iterator[tuple[str, Measurements]]:
    """Yield `(section name, measurements)` for the selected `parts`. Each section runs in a new process.

    `store_size` is the number of images in the smaller of the two stores that `nbt prepare` creates.
    """
    yield "machine", run_in_subprocess(_describe_machine, workload)

    systems: dict[str, Callable[[], Measurements]] = {}
    if "library" in parts:
        systems["one photo"] = partial(run_in_subprocess, captioning.measure_single_images, workload)
    if "peers" in parts:
        systems["BLIP-base"] = partial(run_in_subprocess, _measure_baseline, workload, "blip")
        systems["Florence-2-base"] = partial(run_in_subprocess, _measure_baseline, workload, "florence")
    yield from measure_interleaved(systems, round_count).items()

    if "library" in parts:
        yield "folder", run_in_subprocess(captioning.measure_directory, workload)
    if "command" in parts:
        yield "command", run_in_subprocess(captioning.measure_command, workload)
    if "demo" in parts:
        yield "demo", run_in_subprocess(demo.measure_demo, workload)
    if "peers" in parts:
        yield "BLIP-base's image encoder on OpenVINO", run_in_subprocess(_measure_baseline, workload, "blip_encoder")
    if "data" in parts:
        yield "prepare", run_in_subprocess(training.measure_prepare, workload, store_size)
        yield "prepare more", run_in_subprocess(training.measure_prepare, workload, 10 * store_size)
        yield "train", run_in_subprocess(training.measure_training, workload, 10 * store_size)
        yield "score", run_in_subprocess(training.measure_scoring, workload)


def measure_interleaved(systems: Mapping[str, Callable[[], Measurements]], round_count: int = ROUND_COUNT) -> Report:
    """Measure `systems` in alternation, and return the round of each that has the median "ms".

    Alternating the systems exposes them equally to drift in a shared machine's speed.
    """
    rounds_by_system = defaultdict(list)
    for _ in range(round_count):
        for name, measure in systems.items():
            rounds_by_system[name].append(measure())

    report = {}
    for name, rounds in rounds_by_system.items():
        median_round = sorted(rounds, key=lambda measurements: measurements["ms"])[round_count // 2]
        report[name] = median_round | {"each round, ms": [measurements["ms"] for measurements in rounds]}
    return report


def check_targets(report: Report) -> Report:
    """Return the value, bound and outcome of each target whose sections are in `report`."""
    outcomes = {}
    for name, (bound, compute_value) in (LOWER_BOUNDS | UPPER_BOUNDS).items():
        try:
            value = compute_value(report)
        except KeyError:
            continue  # A section that the target needs was not run.
        is_met = value >= bound if name in LOWER_BOUNDS else value <= bound
        outcomes[name] = {"value": round(value, 2), "target": bound, "met": is_met}
    return outcomes


@report_errors()
def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("images", help="a directory of images")
    parser.add_argument("--count", type=int, default=1000, help="use the first COUNT images")
    parser.add_argument("--prepared", type=int, default=40, help="prepare this many images, then ten times as many")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="the benchmarks to run")
    parser.add_argument("--rounds", type=int, default=ROUND_COUNT, help="of the comparison with the baselines")
    parser.add_argument("--device", default="auto")
    add_output_argument(parser)
    args = parser.parse_args()

    image_paths = expand_directory(args.images)[: args.count]
    # Download and compile the vision networks before anything is timed.
    warmup_command = [NBT_EXECUTABLE, "caption", image_paths[0], "--device", args.device]
    subprocess.run(warmup_command, check=True, stdout=subprocess.DEVNULL)

    report = {}
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        large_image_paths = [create_large_image(path, directory) for path in image_paths[:LARGE_IMAGE_COUNT]]
        workload = Workload(image_paths, large_image_paths, args.device, directory)
        for section, measurements in run_benchmarks(workload, args.parts, args.prepared, args.rounds):
            print(f"{section}: {measurements}", file=sys.stderr, flush=True)
            report[section] = measurements
    report["targets"] = check_targets(report)
    print_report(report, args.output_path)

    missed = [name for name, outcome in report["targets"].items() if not outcome["met"]]
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


# The functions below import torch in their bodies. Every subprocess imports this module, so an import at the top would
# add to the peak memory of every section.


def _describe_machine(workload: Workload) -> Measurements:
    import numpy as np
    import torch

    from nbt.runtime.device import select_device
    from nbt.runtime.openvino_backend import get_core

    device = select_device(workload.device)
    return {
        "cpu": get_core().get_property("CPU", "FULL_DEVICE_NAME"),
        "instructions": np.show_config("dicts")["SIMD Extensions"]["found"],
        "bfloat16": torch.cpu._is_avx512_bf16_supported(),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "versions": {name: version(name) for name in ("torch", "transformers", "openvino")},
    }


def _measure_baseline(workload: Workload, name: str) -> Measurements:
    from timing.baselines import BASELINES

    return BASELINES[name](workload)


if __name__ == "__main__":
    main()
