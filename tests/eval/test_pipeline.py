"""The benchmark scripts that train models."""

import json
import re

import pytest
from factories import ARCHS, write_flickr30k

from nbt.data.splits import SUBSETS, Split
from nbt.models.file import load_model


@pytest.fixture
def run_benchmark(coco, run_script):
    """Return a function that runs a benchmark script, and returns its table and its report entries by system."""

    def run_and_parse(name, *options, data_directory=coco, max_steps=20, work_name="work"):
        work_directory = coco / work_name
        shared_options = ["--work", work_directory, "--configs", coco, "--max-steps", max_steps, "--no-java"]
        table = run_script(name, data_directory, *options, *shared_options)
        report = json.loads((work_directory / name / "test/scores.json").read_text())
        return table, {entry["system"]: entry for entry in [report, *report["against"]]}

    return run_and_parse


def make_split(train_ids, val_ids, test_ids):
    return Split("standard", dict(zip(SUBSETS, map(frozenset, (train_ids, val_ids, test_ids)), strict=True)))


def test_standard_scores_every_architecture_and_reuses_finished_runs(run_benchmark, coco):
    table, systems = run_benchmark("standard")
    assert list(systems) == ["nbt", "nbt+true-boxes", "updown", "transformer"]
    assert [systems[arch]["scores"]["BLEU-4"] for arch in ARCHS] == [100] * 3
    assert "nbt - transformer" in table
    assert "nbt's own word list" in table

    modification_times = {path: path.stat().st_mtime_ns for path in coco.glob("work/standard/*/model.safetensors")}
    assert len(modification_times) == len(ARCHS)
    assert run_benchmark("standard")[0] == table
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times
    with pytest.raises(SystemExit, match="other settings"):
        run_benchmark("standard", max_steps=30)


def test_standard_selects_a_rate_trains_both_stages_and_times_the_model(run_benchmark, coco):
    (coco / "self-critical.yaml").write_text("validations: 1\nself_critical: {imagined: 2}")
    options = ["--models", "transformer", "--rates", 1e-7, 0.02, "--trial-steps", 20, "--self-critical", 2]
    table, _ = run_benchmark("standard", *options, "--timed", 2, work_name="staged")
    history = load_model(coco / "staged/standard/transformer-self-critical/model.safetensors").history
    assert history.step == 2
    assert history.base.config["learning_rate"] == 0.02
    assert re.search(r"over 2 images: transformer \d+ \(\d+\)", table)


def test_build_tuning_split_excludes_the_test_ids_of_every_benchmark(import_script):
    splits = [make_split("abc", "de", "f"), make_split("ade", "bf", "c"), make_split("a", "c", "d")]
    assert import_script("rates").build_tuning_split(*splits) == make_split("ac", "be", "f")


def test_robust_scores_the_test_ids_of_the_split_file(run_benchmark):
    table, systems = run_benchmark("robust")
    assert list(systems) == ARCHS
    assert "robust test, 3 images" in table
    assert "(3 of the split's 3)" in table


def test_robust_scores_exactly_the_listed_ids(run_benchmark, tmp_path):
    ids_path = tmp_path / "ids.txt"
    ids_path.write_text("4\n8\n")
    _, systems = run_benchmark("robust", "--models", "nbt", "--ids", ids_path)
    assert systems["nbt"]["images"] == 2

    ids_path.write_text("4\n6\n")
    with pytest.raises(SystemExit, match="--ids: 6 are not among the images of the robust test split"):
        run_benchmark("robust", "--models", "nbt", "--ids", ids_path)


def test_novel_scores_constrained_decoding_and_the_rule_based_baseline(run_benchmark):
    table, systems = run_benchmark("novel")
    f1 = {name: entry["scores"]["F1 cup"] for name, entry in systems.items()}
    assert list(f1) == ["nbt", "nbt+T1", "nbt+T2", "updown", "updown+detected", "transformer", "transformer+detected"]
    assert f1["transformer+detected"] == 100
    assert "cup 0.8 and 0%" in table
    assert (f1["nbt+T1"], f1["nbt+T2"], f1["updown"], f1["transformer"]) == (100, 100, 0, 0)


@pytest.mark.parametrize(("name", "source"), [("standard", "caption_datasets.zip"), ("novel", "NeuralBabyTalk")])
def test_benchmark_names_the_source_of_a_missing_file(run_benchmark, tmp_path, name, source):
    with pytest.raises(SystemExit, match=source):
        run_benchmark(name, data_directory=tmp_path)


def test_flickr30k_scores_detected_and_ground_truth_boxes(run_benchmark, coco, tmp_path):
    for name, true_boxes in {"flickr30k": "false", "flickr30k-true-boxes": "true"}.items():
        settings = f"data: {{min_word_count: 1, true_boxes: {true_boxes}}}\nmodel: {{hidden: 16}}"
        (coco / f"{name}.yaml").write_text(f"learning_rate: 0.01\nvalidations: 1\n{settings}")
    table, systems = run_benchmark("flickr30k", data_directory=write_flickr30k(tmp_path).parent, max_steps=40)
    assert [entry["scores"]["BLEU-4"] for entry in systems.values()] == [100, 100]
    f1 = {name: (entry["scores"]["F1_all"], entry["scores"]["F1_loc"]) for name, entry in systems.items()}
    assert f1 == {"nbt": (50, 50), "nbt+true-boxes": (100, 100)}  # The detector finds the cat, but not its eyes.
    assert "a detection overlaps 50.0%" in table
