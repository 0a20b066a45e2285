"""The `nbt` program, and the results of `nbt caption`."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from factories import EXAMPLES, write_coco
from PIL import Image

import nbt
from nbt.results import NO_SCENE_CAPTION
from nbt.structures import compute_box_iou

pytestmark = pytest.mark.usefixtures("shared_extractor")

NBT_EXECUTABLE = Path(sys.executable).with_name("nbt")


def test_main_prints_version(command):
    assert command("--version") == (0, f"nbt {nbt.__version__}\n", "")


def test_main_imports_no_torch_before_first_image():
    script = (
        "import sys, nbt_apps.cli.main, nbt_apps.cli.caption_job;"
        "assert not {'torch', 'h5py', 'gradio', 'nbt.training'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["caption", "none.jpg"], "none.jpg: no such file"),
        (["caption", "cat", "--out", "cat"], "would overwrite"),
        (["caption", "cat", "--out", "coco/val2014/COCO_val2014_000000000001.jpg"], "would overwrite"),
        (["caption", "cat", "--out", "cat/x.txt"], "cat: is not a directory"),
        (["caption", "cat", "--out", "coco"], "coco: is a directory"),
        (["caption", "cat", "--out", "new", "--draw", "new"], "--out needs a file"),
        (["caption", "cat", "--out", "new/x.txt", "--draw", "drawings", "--avoid", "red car"], "red car"),
        (["caption", "cat", "--model", "cat"], "not a model file"),
        (["train", "none.h5", "--out", "run"], "none.h5: no such store"),
        (["prepare", "cat", "--images", ".", "--out", "x.h5"], "not UTF-8"),
        (["prepare", "coco/dataset_coco.json", "--images", EXAMPLES, "--out", "x.h5"], "none of the 5"),
        (["prepare", "coco/dataset_coco.json", "--images", "coco", "--out", "cat"], "as a store"),
    ],
)
def test_main_reports_error_in_one_line_and_changes_no_file(command, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / "cat.jpg", "cat")
    write_coco(tmp_path / "coco")
    status, output, messages = command(*arguments)
    assert (status, output) == (1, "")
    assert cause in messages.splitlines()[-1]
    assert Path("cat").read_bytes() == (EXAMPLES / "cat.jpg").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cat", "coco"]


def test_caption_grounds_subject_of_each_example(tmp_path):
    arguments = [NBT_EXECUTABLE, "caption", EXAMPLES, "--format", "jsonl", "--draw", tmp_path]
    output = subprocess.run(arguments, check=True, capture_output=True).stdout
    subjects = [
        ("astronaut", "person", [20, 15, 365, 510]),
        ("cat", "cat", [0, 0, 430, 300]),
        ("coffee", "cup", [170, 18, 410, 308]),
        ("photographer", "person", [0, 60, 330, 510]),
    ]
    for line, (name, label, expected_box) in zip(output.splitlines(), subjects, strict=True):
        record = json.loads(line)
        assert record["image"] == str(EXAMPLES / f"{name}.jpg")
        assert record["caption"][0].isupper()
        assert record["caption"].endswith(".")
        assert f"<{label}>" in record["template"]
        assert all(record["caption"][slice(*mention["span"])] == mention["text"] for mention in record["mentions"])
        boxes = [mention["boxes"][0] for mention in record["mentions"] if mention["label"] == label]
        assert compute_box_iou(np.array(boxes), np.array([expected_box])).max() > 0.5
        assert Image.open(tmp_path / f"{name}.boxes.jpg").width == 640


def test_caption_writes_every_format(command, cat, tmp_path):
    image_path = shutil.copy(EXAMPLES / "cat.jpg", tmp_path / "42.jpg")
    confidence_line = f"  low confidence ({cat.confidence:.2f})\n" if cat.doubtful else ""
    assert command("caption", image_path)[1].startswith(f"{image_path}: {cat.text}\n{confidence_line}  cat (cat, ")

    (entry,) = json.loads(command("caption", image_path, "--format", "coco")[1])
    assert (entry["image_id"], entry["caption"]) == (42, cat.text)

    csv_path = tmp_path / "new/out.csv"
    assert command("caption", image_path, "--format", "csv", "--out", csv_path) == (0, "", "")
    assert [row["caption"] for row in csv.DictReader(csv_path.read_text().splitlines())] == [cat.text]


def test_caption_names_blank_image(command, tmp_path):
    blank_path = tmp_path / "blank.png"
    Image.new("RGB", (640, 480), "white").save(blank_path)
    assert command("caption", blank_path)[1] == f"{blank_path}: A blank image.\n"


def test_caption_reports_low_confidence_for_blank_image_without_naming(command, captioner, tmp_path, monkeypatch):
    monkeypatch.setattr(captioner.extractor, "_namer", None)
    blank_path = tmp_path / "blank.png"
    Image.new("RGB", (640, 480), "white").save(blank_path)
    assert command("caption", blank_path)[1] == f"{blank_path}: {NO_SCENE_CAPTION}\n  low confidence (0.00)\n"
    output = command("caption", blank_path, EXAMPLES / "coffee.jpg", "--format", "jsonl")[1]
    assert [json.loads(line)["confidence"] > 0.5 for line in output.splitlines()] == [False, True]


def test_caption_reports_unreadable_image_and_continues(command, tmp_path):
    (tmp_path / "a.jpg").write_text("no image")
    shutil.copy(EXAMPLES / "cat.jpg", tmp_path / "b.jpg")
    status, output, messages = command("caption", tmp_path, "--format", "jsonl")
    assert (status, json.loads(output)["image"]) == (1, str(tmp_path / "b.jpg"))
    assert "a.jpg: not an image" in messages


def test_caption_applies_steering_options(command, tmp_path):
    (tmp_path / "boxes.csv").write_text("label,x1,y1,x2,y2\n=1+1,170,18,410,308\n")
    options = ["--boxes", tmp_path / "boxes.csv", "--mention", "Spoon", "--avoid", "table", "--top", 2]
    record = json.loads(command("caption", EXAMPLES / "coffee.jpg", *options, "--format", "jsonl")[1])
    assert {mention["label"] for mention in record["mentions"]} - {"espresso"} == {"=1+1", "spoon"}
    assert len(record["alternatives"]) == 2
    assert len(record["words"]) > 3


def test_caption_mentions_region_by_number_from_details(command):
    output = command("caption", EXAMPLES / "astronaut.jpg", "--details", "--neutral", "--mention", 2)[1]
    assert "region 1: person" in output
    second_label = output.partition("region 2: ")[2].partition(" (")[0]
    assert f"({second_label}, " in output
