"""A report as one self-contained HTML page, with plots, per-category scores and the best and worst examples."""

import base64
import io
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from nbt.data.annotations import ImageAnnotation
from nbt.data.matching import locate_images
from nbt.errors import NbtError
from nbt.evaluation.report import Estimate, Report, Table
from nbt.io.files import write_atomically
from nbt.io.images import load_image
from nbt.metrics.base import Metric, compute_confidence_interval, sample_bootstrap
from nbt.output.draw import BOX_COLORS, draw
from nbt.results import Caption

_PLOTTED_METRICS = ("BLEU-4", "ROUGE-L", "METEOR", "SPICE", "CIDEr", "CHAIRi", "Box accuracy", "F1 mean")
_HISTOGRAM_BIN_COUNT = 16
_GALLERY_SIZE = 8
_THUMBNAIL_SIZE = (520, 520)


@dataclass(frozen=True)
class _Bar:
    system_name: str
    score: Estimate
    color: str


@dataclass(frozen=True)
class _Example:
    record: ImageAnnotation
    caption: str
    score: float
    thumbnail: str | None  # A base64 JPEG.


def write_html_report(report: Report, path: Path, image_directory: Path | None) -> None:
    """Write `report` to `path`. Without `image_directory`, the examples have captions but no images."""
    system = report.systems[0]
    ranking_metric = "CIDEr" if "CIDEr" in system.metrics else "ROUGE-L"
    image_scores = system.metrics[ranking_metric].stats[:, 0]
    histogram_max = max(1.0, image_scores.max())
    histogram_counts, _ = np.histogram(image_scores, _HISTOGRAM_BIN_COUNT, (0, histogram_max))
    galleries, gallery_notice = _build_galleries(report, image_scores, image_directory)

    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    page = environment.get_template("html_report.html").render(
        benchmark_name=report.benchmark.name,
        system_name=system.name,
        heading=report.heading,
        tables=report.build_tables(),
        footnotes=report.footnotes,
        bar_charts={name: _build_bars(report, name) for name in _PLOTTED_METRICS if name in system.scores},
        ranking_metric=ranking_metric,
        histogram_counts=histogram_counts.tolist(),
        histogram_max=histogram_max,
        histogram_color=BOX_COLORS[0],
        category_table=_build_category_table(report, ranking_metric),
        galleries=galleries,
        gallery_notice=gallery_notice,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")


def _build_bars(report: Report, metric_name: str) -> list[_Bar]:
    bars = []
    for index, system in enumerate(report.systems):
        if metric_name in system.scores:
            bars.append(_Bar(system.name, system.scores[metric_name], BOX_COLORS[index % len(BOX_COLORS)]))
    return bars


def _build_galleries(
    report: Report, image_scores: np.ndarray, image_directory: Path | None
) -> tuple[dict[str, list[_Example]], str | None]:
    """Return the first system's best and worst examples by `image_scores` [I], and a notice if they have no images."""
    ranking = np.argsort(-image_scores, kind="stable")
    best_indices = ranking[: min(_GALLERY_SIZE, (len(ranking) + 1) // 2)]
    worst_indices = ranking[::-1][: min(_GALLERY_SIZE, len(ranking) // 2)]
    records = report.benchmark.records
    shown_records = [records[index] for index in (*best_indices, *worst_indices)]
    image_paths, notice = _find_image_paths(shown_records, image_directory)

    def build_example(index: int) -> _Example:
        record = records[index]
        caption = report.systems[0].predictions.captions[record.id]
        thumbnail = _encode_thumbnail(image_paths[record.id], caption) if record.id in image_paths else None
        return _Example(record, caption.text, image_scores[index], thumbnail)

    return {"Best": list(map(build_example, best_indices)), "Worst": list(map(build_example, worst_indices))}, notice


def _find_image_paths(
    records: list[ImageAnnotation], image_directory: Path | None
) -> tuple[dict[str, str], str | None]:
    """Return the image path of each record by id, and a notice if there are none. The notice names no local path."""
    if image_directory is None:
        return {}, "Images are not shown, because no image directory was given."
    try:
        return locate_images(records, image_directory), None
    except NbtError:
        return {}, "Images are not shown, because they were not found in the image directory."


def _encode_thumbnail(image_path: str, caption: Caption) -> str | None:
    """Return the drawing of `caption` as a base64 JPEG, or None if the image is unreadable."""
    try:
        image = load_image(image_path, min_side=max(_THUMBNAIL_SIZE))
    except NbtError:
        return None
    if not caption.mentions:  # A result without boxes has no size.
        caption = replace(caption, width=image.width, height=image.height)
    drawing = draw(image, caption)
    drawing.thumbnail(_THUMBNAIL_SIZE)
    buffer = io.BytesIO()
    drawing.save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()


def _build_category_table(report: Report, ranking_metric: str) -> Table:
    """Return the scores over the images with a ground-truth box of each category, most frequent category first."""
    records = report.benchmark.records
    masks: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(records), bool))
    for index, record in enumerate(records):
        for label in record.ground_truth.labels:
            masks[label][index] = True
    if not masks:
        return []

    labels = sorted(masks, key=lambda label: (-masks[label].sum(), label))
    columns = [["Category", *labels], ["Images", *(f"{masks[label].sum():,}" for label in labels)]]
    for system in report.systems:
        for name in (ranking_metric, "CHAIRi"):
            if name in system.metrics:
                metrics = [system.metrics[name].select_images(masks[label]) for label in labels]
                cells = map(_format_category_score, metrics, sample_bootstrap(metrics))
                columns.append([f"{name}, {system.name}", *cells])
    return [list(row) for row in zip(*columns, strict=True)]


def _format_category_score(metric: Metric, samples: np.ndarray) -> str:
    if np.isnan(metric.value):
        return "-"
    low, high = compute_confidence_interval(samples)
    return f"{metric.value:.1f} [{low:.0f}, {high:.0f}]"
