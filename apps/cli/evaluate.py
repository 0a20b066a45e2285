"""The evaluation commands: score, evaluate, split and frequencies. Each imports its dependencies when it runs."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nbt import NbtError
from nbt.output.formats import escape_control_characters

from .options import (
    Beam,
    Device,
    Entities,
    GroundObjects,
    Instances,
    Model,
    SplitFile,
    check_output_path,
    print_message,
)

if TYPE_CHECKING:
    from nbt.evaluation.report import Report


class ReportFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


ReferencesPath = Annotated[
    Path, Argument(metavar="REFERENCES", help="Annotations in any format that nbt prepare reads, or a store.")
]
Subset = Annotated[str | None, Option("--split", metavar="val|test", help="The subset to score. Default: test.")]
Partial = Annotated[bool, Option("--partial", help="Score only the available images, and report the coverage.")]
MinReferences = Annotated[
    int, Option("--min-references", min=1, help="The number of reference captions that an image must have.")
]
BaselinePaths = Annotated[
    list[Path] | None, Option("--against", metavar="FILE", help="Another system's results, for a paired test.")
]
Format = Annotated[ReportFormat, Option("--format", case_sensitive=False, help="The format of the printed scores.")]
ReportPath = Annotated[
    Path | None, Option("--report", metavar="FILE.html", help="Also write an HTML report with plots and examples.")
]
ImageDirectory = Annotated[
    Path | None, Option("--images", metavar="DIR", help="The directory of the images, for the HTML report.")
]
FrequenciesPath = Annotated[
    Path | None, Option("--frequencies", metavar="FILE", help="CIDEr's document frequencies, from nbt frequencies.")
]
ChairWordsPath = Annotated[
    Path | None, Option("--chair-words", metavar="FILE", help="CHAIR's synonyms.txt, in place of nbt's word list.")
]
Java = Annotated[bool, Option("--java/--no-java", help="Run METEOR and SPICE if Java and their jars are installed.")]
JavaTimeout = Annotated[
    float, Option("--java-deadline", min=0, metavar="SECONDS", help="The timeout for each of METEOR and SPICE.")
]


def run_score(
    results_path: Annotated[
        Path, Argument(metavar="RESULTS", help="A COCO results file, or the jsonl or csv output of nbt caption.")
    ],
    references_path: ReferencesPath,
    instances: Instances = None,
    entities: Entities = None,
    subset: Subset = None,
    split_path: SplitFile = None,
    partial: Partial = False,
    min_references: MinReferences = 1,
    baseline_paths: BaselinePaths = None,
    report_format: Format = ReportFormat.TEXT,
    report_path: ReportPath = None,
    image_directory: ImageDirectory = None,
    frequencies_path: FrequenciesPath = None,
    chair_words_path: ChairWordsPath = None,
    java: Java = True,
    java_timeout: JavaTimeout = 600,
) -> None:
    """Score any system's captions."""
    from nbt.data.readers.coco import find_instances
    from nbt.data.readers.factory import read_annotations
    from nbt.data.splits import read_split
    from nbt.evaluation.benchmark import Selection, select_benchmark
    from nbt.evaluation.evaluator import Evaluator
    from nbt.evaluation.predictions import read_predictions
    from nbt.evaluation.report import compare_systems
    from nbt.metrics.scorer import MetricOptions

    results_paths = [results_path, *(baseline_paths or ())]
    instances_paths = instances or find_instances([references_path])
    input_paths = [*results_paths, references_path, *instances_paths, split_path, frequencies_path, chair_words_path]
    with _lock_outputs([report_path], input_paths):
        systems = [read_predictions(path) for path in results_paths]
        split = read_split(split_path) if split_path else None
        records = read_annotations([references_path], image_directory, instances or (), entities)
        systems = [predictions.align_ids(records) for predictions in systems]
        selection = Selection(subset, partial, min_references)
        with _add_partial_flag_hint():
            benchmark = select_benchmark(records, split, selection, systems[0].captions.keys(), results_path, "caption")
            for predictions in systems:
                benchmark.check_predictions(predictions, partial)

        evaluator = Evaluator(benchmark, MetricOptions(frequencies_path, chair_words_path, java, java_timeout))
        _write_report(compare_systems(systems, evaluator), report_format, report_path, image_directory)


def run_evaluate(
    store_path: Annotated[Path, Argument(metavar="STORE.h5", help="A store that nbt prepare wrote.")],
    model: Model = "default",
    subset: Subset = None,
    split_path: SplitFile = None,
    partial: Partial = False,
    min_references: MinReferences = 1,
    beam: Beam = None,
    constraint_count: Annotated[
        int, Option("--constrain", min=0, max=3, help="Require the top N detected categories: 1 is T1, 2 is T2.")
    ] = 0,
    true_boxes: Annotated[
        bool, Option("--true-boxes", help="Use the ground-truth boxes in place of the detections.")
    ] = False,
    ground_objects: GroundObjects = True,
    output_path: Annotated[
        Path | None, Option("--out", metavar="FILE", help="Save the captions as a COCO results file.")
    ] = None,
    baseline_paths: BaselinePaths = None,
    report_format: Format = ReportFormat.TEXT,
    report_path: ReportPath = None,
    image_directory: ImageDirectory = None,
    frequencies_path: FrequenciesPath = None,
    chair_words_path: ChairWordsPath = None,
    java: Java = True,
    java_timeout: JavaTimeout = 600,
    device: Device = "auto",
) -> None:
    """Score a model on the images of a store."""
    from nbt.data.splits import read_split
    from nbt.data.store import FeatureStore
    from nbt.decoding.config import DecodeConfig
    from nbt.evaluation.benchmark import Selection
    from nbt.evaluation.evaluator import Evaluator
    from nbt.evaluation.inference import caption_benchmark, select_store_benchmark
    from nbt.evaluation.predictions import read_predictions, write_predictions
    from nbt.evaluation.report import compare_systems
    from nbt.metrics.scorer import MetricOptions
    from nbt.runtime.device import select_device

    baseline_paths = baseline_paths or []
    input_paths = [store_path, Path(model), split_path, frequencies_path, chair_words_path, *baseline_paths]
    with _lock_outputs([output_path, report_path], input_paths), FeatureStore(store_path) as store:
        baselines = [read_predictions(path).align_ids(store.records) for path in baseline_paths]
        split = read_split(split_path) if split_path else None
        with _add_partial_flag_hint():
            benchmark = select_store_benchmark(store, split, Selection(subset, partial, min_references))
            for baseline in baselines:
                benchmark.check_predictions(baseline, partial)
        evaluator = Evaluator(benchmark, MetricOptions(frequencies_path, chair_words_path, java, java_timeout))

        config = DecodeConfig(beam=beam, ground_objects=ground_objects)
        predictions = caption_benchmark(
            model, store, benchmark, config, select_device(device), constraint_count, true_boxes
        )
        if output_path:
            write_predictions(predictions, output_path)
        report = compare_systems([predictions, *baselines], evaluator)
        _write_report(report, report_format, report_path, image_directory or store.image_directory)


def run_split(
    annotation_paths: Annotated[
        list[Path],
        Argument(metavar="ANNOTATIONS...", help="Annotations in any format that nbt prepare reads, or stores."),
    ],
    output_path: Annotated[Path, Option("--out", metavar="FILE", help="The split file to write.")],
    held_out: Annotated[
        list[str] | None,
        Option("--hold-out", metavar="CATEGORY", help="Make a novel-object split that holds out these categories."),
    ] = None,
    instances: Instances = None,
) -> None:
    """Make a robust or a novel-object split of captioned data."""
    from nbt.data.readers.factory import read_annotations
    from nbt.data.splits import build_novel_split, build_robust_split, write_split
    from nbt.io.files import lock_output
    from nbt.text.lexicon import get_default_lexicon

    names = ",".join(held_out or ()).split(",")
    categories = [name.strip().lower() for name in names if name.strip()]
    with lock_output(output_path):
        if output_path.exists():
            raise NbtError(f"{output_path}: already exists, and a model may depend on it; choose another --out")
        records = read_annotations(annotation_paths, None, instances or ())
        if categories:
            split = build_novel_split(records, categories, get_default_lexicon())
        else:
            split = build_robust_split(records, get_default_lexicon())
        write_split(split, output_path)
    sizes = ", ".join(f"{len(image_ids):,} {subset}" for subset, image_ids in split.ids.items())
    print_message(f"{output_path}: a {split.kind} split, with {sizes}")


def run_frequencies(
    references_path: ReferencesPath,
    output_path: Annotated[Path, Option("--out", metavar="FILE", help="The file to write.")],
) -> None:
    """Store the n-gram frequencies of many references, so that CIDEr can score a few images."""
    from nbt.data.readers.coco import find_instances
    from nbt.data.readers.factory import read_annotations
    from nbt.metrics.language import MIN_CIDER_IMAGES, DocumentFrequencies
    from nbt.text.ngrams import Ngrams
    from nbt.text.tokenization import tokenize_caption

    with _lock_outputs([output_path], [references_path, *find_instances([references_path])]):
        records = read_annotations([references_path])
        references = [list(map(tokenize_caption, record.captions)) for record in records if record.captions]
        image_count = sum(map(any, references))
        if image_count < MIN_CIDER_IMAGES:
            raise NbtError(
                f"{references_path}: has references for {image_count} images; give at least {MIN_CIDER_IMAGES}"
            )
        empty_hypotheses = [()] * len(references)
        DocumentFrequencies.from_ngrams(Ngrams(empty_hypotheses, references)).save(output_path)


@contextmanager
def _lock_outputs(output_paths: Sequence[Path | None], input_paths: Sequence[Path | None]) -> Iterator[None]:
    """Validate and lock `output_paths` before any work starts. None stands for an option that was not given."""
    from nbt.io.files import lock_output

    paths = [path for path in output_paths if path]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise NbtError(f"{paths[0]}: is given for two outputs; give each its own path")
    for path in paths:
        check_output_path(path, input_paths)
    with ExitStack() as locks:
        for path in paths:
            locks.enter_context(lock_output(path))
        yield


@contextmanager
def _add_partial_flag_hint() -> Iterator[None]:
    from nbt.evaluation.benchmark import CoverageError

    try:
        yield
    except CoverageError as error:
        raise NbtError(f"{error} with --partial") from error


def _write_report(
    report: "Report", report_format: ReportFormat, report_path: Path | None, image_directory: Path | None
) -> None:
    """Print `report`, and write its HTML form if there is a `report_path`."""
    if report_format == ReportFormat.JSON:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        print("\n".join(map(escape_control_characters, report.to_text().split("\n"))))
    if report_path:
        from nbt.evaluation.html_report import write_html_report

        write_html_report(report, report_path, image_directory)
