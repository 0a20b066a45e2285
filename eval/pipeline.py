"""The pipeline of the training benchmarks: extract features, train, caption and score. Finished steps are reused."""

import argparse
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from karpathy import MIN_REFERENCES
from reporting import create_parser, report_errors, write_report
from runs import TrainingRunner, check_run_config
from thresholds import append_detected_labels, describe_thresholds, select_thresholds
from timing.measure import measure_median_ms

from nbt import Captioner
from nbt.data.matching import locate_images
from nbt.data.prepare import prepare_store
from nbt.data.readers.factory import read_annotations
from nbt.data.splits import read_split
from nbt.data.store import FeatureStore
from nbt.decoding.config import DecodeConfig
from nbt.decoding.request import DetectionThreshold
from nbt.errors import NbtError, format_truncated_list
from nbt.evaluation.benchmark import Benchmark, Selection
from nbt.evaluation.evaluator import Evaluator
from nbt.evaluation.html_report import write_html_report
from nbt.evaluation.inference import caption_benchmark, select_store_benchmark
from nbt.evaluation.predictions import Predictions, write_predictions
from nbt.evaluation.report import Report, compare_systems
from nbt.io.files import read_ids
from nbt.metrics.scorer import MetricOptions
from nbt.models.factory import ARCHITECTURES
from nbt.models.file import load_model
from nbt.runtime.device import select_device
from nbt.runtime.distributed import DistributedContext
from nbt.training.config import TrainConfig, load_config
from nbt.vision.extractor import FeatureExtractorConfig

CONFIG_DIRECTORY = Path(__file__).parent / "configs"
_CHAIR_FILE_NAMES = ("chair_synonyms.txt", "synonyms.txt")


@dataclass(frozen=True)
class Experiment:
    """What a benchmark script trains and scores.

    Attributes:
        name: The name of its output directory.
        dataset: The name of its feature store, which the experiments on one dataset share.
        annotation_file: The name of the annotation file in the data directory.
        models: The models to train. Each has its settings in `configs/MODEL.yaml`.
        split_file: The name of the split file in the data directory. None selects the annotations' own split.
        constraint_counts: Also score pointer models with each of these numbers of required detections.
        score_oracle: Also score pointer models with ground-truth boxes in place of the detections.
        build_notes: Returns further notes for the report.
    """

    name: str
    dataset: str = "coco"
    annotation_file: str = "dataset_coco.json"
    models: Sequence[str] = tuple(ARCHITECTURES)
    split_file: str | None = None
    constraint_counts: Sequence[int] = ()
    score_oracle: bool = False
    build_notes: Callable[[FeatureStore, Benchmark], list[str]] | None = None


@report_errors()
def run_experiment(experiment: Experiment, description: str | None) -> None:
    """Run `experiment` with the command line's options, and print its table. `description` is the help text."""
    args = _parse_arguments(experiment, description)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("nbt").setLevel(logging.INFO)

    # Read and check the small inputs first, because feature extraction can take hours.
    output_directory = args.work / experiment.name
    split = read_split(args.data / experiment.split_file) if experiment.split_file else None
    image_ids = read_ids(args.ids) if args.ids else None
    configs = {name: load_config(args.configs / f"{name}.yaml", max_steps=args.max_steps) for name in args.models}
    if not args.rates:  # With --rates, the final settings are not known yet.
        for name, config in configs.items():
            check_run_config(output_directory / name, config)

    context = DistributedContext(select_device(args.device))
    store_path = args.work / f"{experiment.dataset}.h5"
    annotations = read_annotations([args.data / experiment.annotation_file])
    for error in prepare_store(annotations, args.data, store_path, FeatureExtractorConfig(), context):
        print(error, file=sys.stderr)

    with FeatureStore(store_path) as store:
        runner = TrainingRunner(store, split, context)
        benchmark = _select_benchmark(runner, args.split, args.partial, image_ids)
        report = _run_benchmark(experiment, runner, benchmark, configs, args)

    report_directory = output_directory / args.split
    write_report(report.to_dict(), report_directory / "scores.json")
    write_report(report.to_text(), report_directory / "table.md")
    write_html_report(report, report_directory / "report.html", args.data)
    print(report.to_text())


def _parse_arguments(experiment: Experiment, description: str | None) -> argparse.Namespace:
    parser = create_parser(description)
    parser.add_argument("data", type=Path, help=f"the directory with {experiment.annotation_file} and the images")
    parser.add_argument("--work", type=Path, default=Path("runs"), help="the directory for the store, runs and results")
    parser.add_argument("--models", nargs="+", choices=experiment.models, default=experiment.models)
    parser.add_argument("--configs", type=Path, default=CONFIG_DIRECTORY, help="the directory of the MODEL.yaml files")
    parser.add_argument("--max-steps", type=int, help="train each model for this many steps")
    parser.add_argument("--rates", nargs="+", type=float, help="select each model's learning rate from these, on val")
    parser.add_argument("--trial-steps", type=int, default=1000, help="the number of steps for which a rate is tried")
    parser.add_argument("--self-critical", type=int, metavar="STEPS", help="add that stage, with self-critical.yaml")
    parser.add_argument("--timed", type=int, metavar="N", help="time each model on N images; use an idle machine")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--partial", action="store_true", help="score only the ids with an image and five references")
    parser.add_argument("--ids", type=Path, metavar="FILE", help="score only these ids of the split; see eval/ids")
    parser.add_argument("--no-java", action="store_true", help="skip METEOR and SPICE")
    parser.add_argument("--device", default="auto")
    return parser.parse_args()


def _select_benchmark(
    runner: TrainingRunner, subset: str, is_partial: bool, image_ids: frozenset[str] | None = None
) -> Benchmark:
    """Select the images of `subset` to score. With `image_ids`, select exactly those."""
    selection = Selection(subset, is_partial, MIN_REFERENCES if is_partial else 1)
    benchmark = select_store_benchmark(runner.store, runner.split, selection)
    if image_ids is None:
        return benchmark
    annotations = [annotation for annotation in benchmark.records if annotation.id in image_ids]
    missing_ids = image_ids - {annotation.id for annotation in annotations}
    if missing_ids:
        raise NbtError(
            f"--ids: {format_truncated_list(sorted(missing_ids))} are not among the images of the {benchmark.name} "
            "split that can be scored; add the images, or use another id list"
        )
    return replace(benchmark, records=annotations)


def _run_benchmark(
    experiment: Experiment,
    runner: TrainingRunner,
    benchmark: Benchmark,
    configs: Mapping[str, TrainConfig],
    args: argparse.Namespace,
) -> Report:
    """Train a model for each of `configs`, save its predictions on `benchmark`, and compare all the systems."""
    output_directory = args.work / experiment.name
    evaluator = Evaluator(benchmark, MetricOptions(chair_words=_find_chair_words(args.data), java=not args.no_java))
    thresholds = {}
    if benchmark.split.held_out:
        thresholds = select_thresholds(runner.store, _select_benchmark(runner, "val", args.partial))

    model_paths = {}
    systems: list[Predictions] = []
    for name, config in configs.items():
        model_paths[name] = _train_stages(runner, output_directory / name, config, args)
        systems += _generate_predictions(experiment, model_paths[name], runner, benchmark, thresholds)
    for predictions in systems:
        write_predictions(predictions, output_directory / args.split / f"{predictions.name}.json")

    report = compare_systems(systems, evaluator)
    if thresholds:
        report.notes.append(describe_thresholds(thresholds))
    if args.timed:
        image_paths = list(locate_images(benchmark.records[: args.timed], args.data).values())
        report.notes.append(_measure_latencies(model_paths, image_paths, args.device))
    if experiment.build_notes:
        report.notes.extend(experiment.build_notes(runner.store, benchmark))
    return report


def _find_chair_words(data_directory: Path) -> Path | None:
    for file_name in _CHAIR_FILE_NAMES:
        if (data_directory / file_name).exists():
            return data_directory / file_name
    return None


def _train_stages(runner: TrainingRunner, run_path: Path, config: TrainConfig, args: argparse.Namespace) -> Path:
    """Run the training stages that `args` requests, and return the path of the final model."""
    if args.rates:
        search_directory = run_path.with_name(f"{run_path.name}-rates")
        scores = runner.search_learning_rates(search_directory, config, args.rates, args.trial_steps)
        config = config.model_copy(update={"learning_rate": max(scores, key=scores.__getitem__)})
    model_path = runner.run_training(run_path, config)
    if args.self_critical:
        return runner.run_self_critical(model_path, args.configs / "self-critical.yaml", args.self_critical)
    return model_path


def _generate_predictions(
    experiment: Experiment,
    model_path: Path,
    runner: TrainingRunner,
    benchmark: Benchmark,
    thresholds: Mapping[str, DetectionThreshold],
) -> Iterator[Predictions]:
    """Yield the model's unconstrained predictions, then those of each variant that `experiment` requests."""
    caption_images = partial(
        caption_benchmark,
        model_path,
        runner.store,
        benchmark,
        DecodeConfig(),
        runner.context.device,
        thresholds=thresholds,
    )
    model = load_model(model_path)
    is_oracle = model.history.config["data"]["true_boxes"]
    unconstrained = caption_images(true_boxes=is_oracle)
    yield unconstrained

    if model.network.has_pointer:
        for constraint_count in experiment.constraint_counts:
            yield caption_images(constraint_count=constraint_count, true_boxes=is_oracle)
        if experiment.score_oracle and not is_oracle:
            yield caption_images(true_boxes=True)
    elif thresholds:
        yield append_detected_labels(unconstrained, runner.store, thresholds)


def _measure_latencies(model_paths: Mapping[str, Path], image_paths: Sequence[str], device: str) -> str:
    """Time each model on `image_paths`, and format the result as a note for the report."""
    entries = []
    for name, model_path in model_paths.items():
        captioner = Captioner.load(model_path, device=device)
        features = [captioner.detect(path) for path in image_paths]
        total_ms = measure_median_ms(captioner.caption, image_paths)
        search_ms = measure_median_ms(captioner.caption, features)
        entries.append(f"{name} {total_ms:.0f} ({search_ms:.0f})")
    return (
        f"Median ms from file to caption, and of the search alone, over {len(image_paths)} images: "
        f"{', '.join(entries)}."
    )
