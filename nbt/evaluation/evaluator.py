"""`Evaluator`: runs the registered scorers on a benchmark."""

import numpy as np

from nbt.errors import NbtError
from nbt.evaluation.benchmark import Benchmark
from nbt.evaluation.predictions import Predictions, format_id_list
from nbt.metrics.base import Metric
from nbt.metrics.registry import SCORERS
from nbt.metrics.scorer import Hypotheses, MetricOptions, NotRun, References


class Evaluator:
    """Scores any number of systems on `benchmark`. Construction validates the references and `options`."""

    def __init__(self, benchmark: Benchmark, options: MetricOptions) -> None:
        references = References(benchmark.records, benchmark.records_by_id, benchmark.split)
        empty_ids = [record.id for record, words in zip(benchmark.records, references.words, strict=True) if not words]
        if empty_ids:
            raise NbtError(f"the references of ids {format_id_list(empty_ids)} contain no word; correct or remove them")
        self.benchmark = benchmark
        self._scorers = [scorer_class(references, options) for scorer_class in SCORERS]

    def compute_metrics(self, predictions: Predictions) -> tuple[dict[str, Metric], dict[str, str]]:
        """Return the metrics of `predictions`, and the reason for each metric that could not be computed."""
        captions = [predictions.captions[record.id] for record in self.benchmark.records]
        hypotheses = Hypotheses(captions, predictions.is_grounded)
        not_run = {}
        for scorer in self._scorers:
            for name, result in scorer.compute_metrics(hypotheses).items():
                if isinstance(result, NotRun):
                    not_run[name] = result.reason
                else:
                    hypotheses.metrics[name] = result

        metrics = {}
        for name, metric in hypotheses.metrics.items():
            if np.isnan(metric.value):
                not_run[name] = "no image counts toward it"
            else:
                metrics[name] = metric
        return metrics, not_run

    def get_notes(self) -> list[str]:
        """Return the scorers' statements of how their metrics are computed."""
        return [note for scorer in self._scorers for note in scorer.get_notes()]
