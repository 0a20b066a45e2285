import json
from dataclasses import replace

import pytest
from factories import make_annotation

from nbt import Caption, Mention, NbtError
from nbt.evaluation.predictions import Predictions, read_predictions, write_predictions
from nbt.output.formats import OutputFormat, write_captions

DOG = Mention("dog", (2, 5), "dog", False, 0.9, ((100.5, 100, 300, 300),))
CAPTION = Caption("a.jpg", 640, 400, 'A dog, "asleep".', 'A <dog>, "asleep".', (DOG,))


def write_results(path, output_format, captions):
    with path.open("w", encoding="utf-8", newline="") as file:
        write_captions(captions, output_format, file, details=True)
    return path


def make_record(image_id, file_name):
    return replace(make_annotation(image_id, "A dog."), file=file_name)


@pytest.mark.parametrize("output_format", [OutputFormat.JSONL, OutputFormat.CSV])
def test_read_predictions_inverts_caption_output(tmp_path, output_format):
    captions = [
        CAPTION,
        replace(CAPTION, image="-1, кошка.jpg"),
        Caption("empty.jpg", 1, 1, "", "", ()),
    ]
    path = write_results(tmp_path / "results.txt", output_format, captions)
    assert read_predictions(path).captions == {caption.image: caption for caption in captions}


def test_read_predictions_inverts_write_predictions(tmp_path):
    predictions = Predictions("results", {"7": CAPTION, "x": replace(CAPTION, image=None)})
    write_predictions(predictions, tmp_path / "results.json")
    assert read_predictions(tmp_path / "results.json") == predictions


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"label": 3}, "must be strings"),
        ({"span": [1]}, "not two integers"),
        ({"boxes": [[9, 0, 1, 5]]}, "x1, y1, x2, y2"),
        ({"boxes": [[0, 0, float("nan"), 5]]}, "nan"),
        ({"boxes": []}, "no box"),
    ],
)
def test_read_predictions_rejects_malformed_mention(tmp_path, change, cause):
    entry = CAPTION.to_dict() | {"mentions": [DOG.to_dict() | change]}
    (tmp_path / "results.json").write_text(json.dumps([entry]))
    with pytest.raises(NbtError, match=f"entry 1: .*{cause}"):
        read_predictions(tmp_path / "results.json")


@pytest.mark.parametrize(
    "content",
    ["", "a.jpg: A dog.\n", '{"1": "A dog."}', '[{"image_id": 1, "caption": "A dog."}', "[" * 200_000],
    ids=["empty", "text-format", "dictionary", "unterminated", "deeply-nested"],
)
def test_read_predictions_rejects_other_formats(tmp_path, content):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(NbtError, match="expected a COCO results file"):
        read_predictions(tmp_path / "results.json")


@pytest.mark.parametrize(
    ("content", "cause"),
    [("image,caption\na.jpg,\n", "has no rows with"), ("image,caption\na.jpg,A dog.\n,A cat.\n", "line 3: .*neither")],
)
def test_read_predictions_rejects_table_without_captions_or_image(tmp_path, content, cause):
    (tmp_path / "results.csv").write_text(content)
    with pytest.raises(NbtError, match=cause):
        read_predictions(tmp_path / "results.csv")


@pytest.mark.parametrize("output_format", [OutputFormat.COCO, OutputFormat.JSONL, OutputFormat.CSV])
def test_align_ids_prefers_file_name_and_falls_back_to_id(tmp_path, output_format):
    captions = [replace(CAPTION, image=f"images/{number}.jpg") for number in (1, 2)]
    predictions = read_predictions(write_results(tmp_path / "results", output_format, captions))

    swapped = predictions.align_ids([make_record("1", "2.jpg"), make_record("2", "1.jpg")])
    assert swapped.captions["1"].image == "images/2.jpg"
    unnamed = predictions.align_ids([make_record("1", ""), make_record("2", "")])
    assert unnamed.captions["1"].image == "images/1.jpg"
    with pytest.raises(NbtError, match="none of its 2 images"):
        predictions.align_ids([make_record("1", "cat.jpg"), make_record("2", "dog.jpg")])
    with pytest.raises(NbtError, match=r"images/2\.jpg are not in the references"):
        predictions.align_ids([make_record("1", "1.jpg"), make_record("2", "dog.jpg")])


def test_align_ids_accepts_path_as_image_id():
    predictions = Predictions("results", {"images/cat.jpg": replace(CAPTION, image=None)})
    assert list(predictions.align_ids([make_record("5", "cat.jpg")]).captions) == ["5"]
