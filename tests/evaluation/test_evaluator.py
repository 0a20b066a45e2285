from dataclasses import replace

import pytest
from factories import make_annotation

from nbt import Caption
from nbt.data.splits import Split
from nbt.evaluation import evaluator
from nbt.evaluation.benchmark import Benchmark
from nbt.evaluation.predictions import Predictions
from nbt.evaluation.report import compare_systems
from nbt.metrics.base import build_ratio_metric
from nbt.metrics.scorer import MetricOptions, NotRun, Scorer

RECORDS = [make_annotation("1", "A dog and a cat.", "dog", "cat"), make_annotation("2", "A red bus.", "bus")]
BENCHMARK = Benchmark.from_records("test", RECORDS)
PREDICTIONS = Predictions("copy", {record.id: Caption(None, 1, 1, record.captions[0], "", ()) for record in RECORDS})


class LengthScorer(Scorer):
    def compute_metrics(self, hypotheses):
        return {"Length": build_ratio_metric(list(map(len, hypotheses.words))), "Rhyme": NotRun("no dictionary")}

    def get_notes(self):
        return ["Length is in words."]


def build_report(benchmark=BENCHMARK):
    return compare_systems([PREDICTIONS], evaluator.Evaluator(benchmark, MetricOptions(java=False))).to_dict()


def test_evaluator_reports_registered_scorer(monkeypatch):
    monkeypatch.setattr(evaluator, "SCORERS", [*evaluator.SCORERS, LengthScorer])
    report = build_report()
    assert report["scores"]["Length"] == 4
    assert report["intervals"]["Length"] == [3, 5]
    assert report["not_run"]["Rhyme"] == "no dictionary"
    assert report["notes"][-1] == "Length is in words."


def test_evaluator_orders_metrics_of_novel_object_split():
    split = replace(BENCHMARK.split, kind="novel", held_out=("bus",))
    report = build_report(replace(BENCHMARK, split=split))
    assert list(report["scores"]) == [
        *("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "ROUGE-L"),
        *("F1 bus", "F1 mean", "BLEU-4 in-domain", "BLEU-4 out-of-domain"),
        *("CHAIRs", "CHAIRi", "Objects a caption", "Object recall", "Dangling endings", "Repeated words"),
    ]
    assert list(report["not_run"]) == ["CIDEr", "METEOR", "SPICE", "Count accuracy"]
    assert report["scores"]["F1 bus"] == 100


@pytest.mark.parametrize("has_training_records", [True, False])
def test_evaluator_needs_training_records_for_compositional_accuracy(has_training_records):
    split = Split("robust", {"train": frozenset({"3"}), "val": frozenset(), "test": frozenset({"1", "2"})})
    training_records = {"3": make_annotation("3", "A dog.", "dog")} if has_training_records else {}
    report = build_report(replace(BENCHMARK, split=split, records_by_id=BENCHMARK.records_by_id | training_records))
    name = "Compositional accuracy (reconstruction)"
    assert report["scores"].get(name) == (100 if has_training_records else None)
    assert (name in report["not_run"]) != has_training_records
