"""`Report`: scores with confidence intervals and paired tests, and their JSON and Markdown forms."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbt.evaluation.benchmark import Benchmark
from nbt.evaluation.evaluator import Evaluator
from nbt.evaluation.predictions import Predictions
from nbt.metrics.base import (
    BOOTSTRAP_SAMPLE_COUNT,
    Metric,
    compute_confidence_interval,
    compute_p_value,
    sample_bootstrap,
)
from nbt.text.tokenization import TOKENIZER

Table = list[list[str]]  # Rows of cells, with the header first.

_JSON_DECIMALS = 3


@dataclass(frozen=True)
class Estimate:
    """A score with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} [{self.low:.2f}, {self.high:.2f}]"


@dataclass(frozen=True)
class PairedDifference(Estimate):
    """The difference between two systems' scores, with the p-value of a paired bootstrap test."""

    p_value: float

    def __str__(self) -> str:
        return f"{self.value:+.2f} [{self.low:+.2f}, {self.high:+.2f}] p={self.p_value:.3f}"

    def to_dict(self) -> dict[str, float]:
        values = {"value": self.value, "low": self.low, "high": self.high, "p": self.p_value}
        return {key: round(value, _JSON_DECIMALS) for key, value in values.items()}


@dataclass(frozen=True)
class SystemScores:
    """One system's results. Each dictionary is keyed by metric name."""

    predictions: Predictions
    metrics: dict[str, Metric]
    scores: dict[str, Estimate]
    samples: dict[str, np.ndarray]  # Bootstrap values, [BOOTSTRAP_SAMPLE_COUNT].
    not_run: dict[str, str]
    differences: dict[str, PairedDifference] = field(default_factory=dict)  # The report's first system minus this one.

    @property
    def name(self) -> str:
        return self.predictions.name

    def to_dict(self) -> dict[str, Any]:
        scores = {}
        intervals = {}
        for name, score in self.scores.items():
            scores[name] = round(score.value, _JSON_DECIMALS)
            intervals[name] = [round(score.low, _JSON_DECIMALS), round(score.high, _JSON_DECIMALS)]
        document: dict[str, Any] = {
            "system": self.name,
            "scores": scores,
            "intervals": intervals,
            "images_by_score": {name: metric.image_count for name, metric in self.metrics.items()},
            "not_run": self.not_run,
        }
        if self.differences:
            document["lead_of_first"] = {name: difference.to_dict() for name, difference in self.differences.items()}
        return document


@dataclass(frozen=True)
class Report:
    benchmark: Benchmark
    notes: list[str]
    systems: list[SystemScores]  # The system under test, then its baselines.

    @property
    def heading(self) -> str:
        image_count = len(self.benchmark.records)
        size = self.benchmark.size
        if image_count == size:
            coverage = f"{image_count:,} images"
        else:
            coverage = f"{image_count:,} of its {size:,} images ({image_count / size:.1%})"
        return (
            f"Split: {self.benchmark.name}, {coverage}. Tokenizer: {TOKENIZER}. "
            f"In brackets: 95% intervals from {BOOTSTRAP_SAMPLE_COUNT:,} resamplings of the images."
        )

    @property
    def footnotes(self) -> list[str]:
        """The notes, then the reason for each metric that was not run."""
        reasons = []
        for system in self.systems:
            reasons += [f"Not run: {name} ({reason})." for name, reason in system.not_run.items()]
        return [*self.notes, *dict.fromkeys(reasons)]

    def build_tables(self) -> list[Table]:
        """Return the table of scores and, if there are baselines, the table of paired differences."""
        first, *baselines = self.systems
        image_counts: dict[str, int] = {}
        for system in self.systems:
            image_counts |= {name: metric.image_count for name, metric in system.metrics.items()}

        score_table = [["Score", "Images", *(system.name for system in self.systems)]]
        difference_table = [["Paired difference", *(f"{first.name} - {baseline.name}" for baseline in baselines)]]
        for name, image_count in image_counts.items():
            scores = [str(system.scores.get(name, "-")) for system in self.systems]
            score_table.append([name, f"{image_count:,}", *scores])
            if any(name in baseline.differences for baseline in baselines):
                differences = [str(baseline.differences.get(name, "-")) for baseline in baselines]
                difference_table.append([name, *differences])
        return [score_table, difference_table] if baselines else [score_table]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON document that docs/formats.md describes."""
        first, *baselines = self.systems
        image_count = len(self.benchmark.records)
        return {
            "split": self.benchmark.name,
            "images": image_count,
            "coverage": round(image_count / self.benchmark.size, 4),
            "tokenizer": TOKENIZER,
            **first.to_dict(),
            "notes": self.notes,
            "against": [baseline.to_dict() for baseline in baselines],
        }

    def to_text(self) -> str:
        """Return Markdown whose columns also align in a terminal."""
        tables = map(_format_markdown_table, self.build_tables())
        footnotes = "\n".join(f"- {footnote}" for footnote in self.footnotes)
        return "\n\n".join([self.heading, *tables, footnotes]).rstrip()


def compare_systems(systems: Sequence[Predictions], evaluator: Evaluator) -> Report:
    """Score each of `systems`, and test the first against each of the others."""
    first, *baselines = (_score_system(predictions, evaluator) for predictions in systems)
    baselines = [replace(baseline, differences=_compute_differences(first, baseline)) for baseline in baselines]
    return Report(evaluator.benchmark, evaluator.get_notes(), [first, *baselines])


def _score_system(predictions: Predictions, evaluator: Evaluator) -> SystemScores:
    metrics, not_run = evaluator.compute_metrics(predictions)
    samples = dict(zip(metrics, sample_bootstrap(list(metrics.values())), strict=True))
    scores = {name: Estimate(metrics[name].value, *compute_confidence_interval(samples[name])) for name in metrics}
    return SystemScores(predictions, metrics, scores, samples, not_run)


def _compute_differences(first: SystemScores, baseline: SystemScores) -> dict[str, PairedDifference]:
    """Return `first` minus `baseline` for each metric that both have."""
    differences = {}
    for name, score in first.scores.items():
        if name not in baseline.scores:
            continue
        samples = first.samples[name] - baseline.samples[name]
        if np.isfinite(samples).any():
            value = score.value - baseline.scores[name].value
            low, high = compute_confidence_interval(samples)
            differences[name] = PairedDifference(value, low, high, compute_p_value(samples))
    return differences


def _format_markdown_table(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    header, *body = table
    rows = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
