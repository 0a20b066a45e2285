"""The logic of the timing scripts, and the shared report writer. Nothing here asserts a duration."""

import json

import pytest
from factories import EXAMPLES, ROOT, make_pet_annotation, write_store

SCRIPT_NAMES = [path.stem for path in sorted(ROOT.glob("eval/*.py")) if "__main__" in path.read_text()]


@pytest.mark.parametrize("name", SCRIPT_NAMES)
def test_script_prints_its_help(run_script, capsys, name):
    with pytest.raises(SystemExit) as exit_info:
        run_script(name, "--help")
    assert exit_info.value.code == 0
    assert "usage:" in capsys.readouterr().out


def test_write_report_keeps_the_old_file_if_serialization_fails(import_script, tmp_path):
    write_report = import_script("reporting").write_report
    output_path = tmp_path / "reports/scores.json"
    write_report({"CIDEr": 1}, output_path)
    with pytest.raises(TypeError):
        write_report({"CIDEr": object()}, output_path)
    assert json.loads(output_path.read_text()) == {"CIDEr": 1}
    assert list(output_path.parent.iterdir()) == [output_path]


def test_check_targets_reproduces_the_published_outcomes(import_script, read_published_report):
    report = read_published_report("speed")
    assert import_script("speed").check_targets(report) == report["targets"]


def test_check_targets_skips_sections_that_were_not_run(import_script):
    outcomes = import_script("speed").check_targets({"command": {"ms": 3001, "--help, ms": 300}})
    assert {name: outcome["met"] for name, outcome in outcomes.items()} == {
        "nbt caption as a whole process, ms": False,
        "nbt --help, ms": True,
    }


def test_measure_interleaved_alternates_systems_and_returns_the_median_round(import_script):
    durations = iter([3, 40, 1, 60, 2, 50])

    def measure_next():
        return {"ms": next(durations)}

    report = import_script("speed").measure_interleaved({"nbt": measure_next, "baseline": measure_next})
    assert report == {
        "nbt": {"ms": 2, "each round, ms": [3, 1, 2]},
        "baseline": {"ms": 50, "each round, ms": [40, 60, 50]},
    }


def test_read_server_url_reports_a_demo_that_failed_to_start(import_script):
    read_server_url = import_script("timing.demo").read_server_url
    lines = ["Loading\n", "The demo is at http://127.0.0.1:7860/ until you press Ctrl-C\n"]
    assert read_server_url(lines) == "http://127.0.0.1:7860/"
    with pytest.raises(RuntimeError, match="Loading"):
        read_server_url(lines[:1])


def test_find_missed_targets_checks_the_time_and_each_score(import_script):
    find_missed_targets = import_script("score_speed").find_missed_targets
    scores = {"nbt": {"CIDEr": 100.04, "BLEU-4": 30.0}, "pycocoevalcap": {"CIDEr": 100.0, "BLEU-4": 30.0}}
    assert find_missed_targets(0.5, scores) == []
    scores["nbt"]["BLEU-4"] = 30.1
    time_message, score_message = find_missed_targets(0.6, scores)
    assert "0.60" in time_message
    assert "BLEU-4 is 30.1" in score_message


def test_measure_training_returns_the_published_keys(import_script, read_published_report, tmp_path, monkeypatch):
    training = import_script("timing.training")
    monkeypatch.setattr(training, "_WARMUP_STEPS", 0)
    monkeypatch.setattr(training, "_TIMED_STEPS", 1)
    write_store(tmp_path / "4.h5", [make_pet_annotation(index, "train") for index in range(4)])
    workload = training.Workload([], [], "cpu", tmp_path)
    assert training.measure_training(workload, 4).keys() == read_published_report("speed")["train"].keys()


def test_captioning_benchmarks_return_the_published_keys(
    import_script, read_published_report, captioner, tmp_path, monkeypatch
):
    captioning = import_script("timing.captioning")
    monkeypatch.setattr("nbt.Captioner.load", lambda **_: captioner)
    image_paths = [str(EXAMPLES / "coffee.jpg")]
    workload = captioning.Workload(image_paths, image_paths, "cpu", tmp_path)
    published = read_published_report("speed")
    assert captioning.measure_single_images(workload).keys() == published["one photo"].keys() - {"each round, ms"}
    assert captioning.measure_directory(workload).keys() == published["folder"].keys()
