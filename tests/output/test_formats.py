import csv
import io
import json
from dataclasses import replace

import pytest

from nbt import Caption, Mention, NbtError
from nbt.output.formats import OutputFormat, write_captions

DOG = Mention("dog", (2, 5), "dog", False, 0.9, ((100, 100, 300, 300),))
CAT = Mention("cat", (12, 15), "cat", False, 0.8, ((400, 50, 600, 200),))
CAPTION = Caption("a.jpg", 640, 400, "A dog and a cat.", "A <dog> and a <cat>.", (DOG, CAT))


def format_captions(output_format, *image_paths):
    file = io.StringIO()
    write_captions([replace(CAPTION, image=path) for path in image_paths], output_format, file)
    return file.getvalue()


def test_text_format_escapes_control_characters():
    assert format_captions(OutputFormat.TEXT, "a\n\x1b[2J猫.jpg").splitlines() == [
        "a\\n\\x1b[2J猫.jpg: A dog and a cat.",
        "  dog (dog, 0.90) [100, 100, 300, 300]",
        "  cat (cat, 0.80) [400, 50, 600, 200]",
    ]


def test_csv_format_escapes_formulas():
    rows = list(csv.DictReader(io.StringIO(format_captions(OutputFormat.CSV, "=1+1.jpg", 'a,"b"\n.jpg'))))
    assert [row["image"] for row in rows] == ["'=1+1.jpg", 'a,"b"\n.jpg']
    assert json.loads(rows[0]["mentions"]) == CAPTION.to_dict()["mentions"]


def test_coco_format_writes_unique_ids_and_file_names():
    paths = ["x/COCO_val2014_000000000042.jpg", "007.png", "y/42.jpg", "IMG_1.jpg"]
    results = json.loads(format_captions(OutputFormat.COCO, *paths))
    assert [result["image_id"] for result in results] == [42, 7, "y/42.jpg", "IMG_1.jpg"]
    assert [result["file_name"] for result in results] == paths
    assert json.loads(format_captions(OutputFormat.COCO)) == []


def test_coco_format_leaves_invalid_json_after_failure():
    def generate_captions():
        yield CAPTION
        raise NbtError("the job failed")

    file = io.StringIO()
    with pytest.raises(NbtError, match="the job failed"):
        write_captions(generate_captions(), OutputFormat.COCO, file)
    assert CAPTION.text in file.getvalue()
    with pytest.raises(json.JSONDecodeError):
        json.loads(file.getvalue())
