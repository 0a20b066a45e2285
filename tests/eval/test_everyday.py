import json
import shutil

import pytest
from factories import EXAMPLES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Two red pandas.", True),
        ("A red panda's tail.", True),
        ("A panda that is red.", False),
        ("A bred panda", False),
    ],
)
def test_has_noun_matches_whole_consecutive_words(import_script, text, expected):
    assert import_script("everyday").has_noun(text, {"red panda"}) == expected


def test_everyday_scores_the_report_split_and_cached_baseline(import_script, captioner, tmp_path, monkeypatch, capsys):
    (tmp_path / "images").mkdir()
    baseline_lines = []
    for class_id in ("cat", "otter"):
        for index in range(3):
            shutil.copy(EXAMPLES / "cat.jpg", tmp_path / f"images/{class_id}_{index}.jpg")
        baseline_lines.append(json.dumps([f"{class_id}_2.jpg", "A cat and an otter."]))
    (tmp_path / "names.json").write_text(json.dumps({"cat": ["cat"], "otter": ["otter"]}))
    (tmp_path / "baseline.jsonl").write_text("\n".join(baseline_lines))

    script = import_script("everyday")
    monkeypatch.setattr(script.Captioner, "load", lambda _: captioner)
    arguments = [tmp_path, "--split", "report", "--baseline", tmp_path / "baseline.jsonl"]
    monkeypatch.setattr("sys.argv", ["everyday.py", *map(str, arguments)])
    script.main()
    report = json.loads(capsys.readouterr().out)
    assert (report["nbt"]["named with a box"]["value"], report["nbt"]["named"]["count"]) == (50, 2)
    assert report["named, on the same images"][script.BASELINE_NAME]["value"] == 100
