import json

import pytest
from log_capture import capture_log

from nbt import NbtError
from nbt.data.readers.factory import read_annotations


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_directory_reads_sidecar_files(tmp_path):
    create_files(tmp_path, "a.jpg", "sub/b.png", "sub/a.jpg")
    (tmp_path / "A.TXT").write_text('A dog, wet.\r\n\r\nA "big" dog.\r\n')
    (tmp_path / "sub/b.png.txt").write_text("Un café.", "utf-8-sig")
    (tmp_path / "b.txt").write_text("No image has this name here.")
    with capture_log() as log:
        captions = {annotation.id: annotation.captions for annotation in read_annotations([tmp_path])}
    assert captions == {"a.jpg": ("A dog, wet.", 'A "big" dog.'), "sub/b.png": ("Un café.",)}
    assert "images that have no caption: sub/a.jpg" in log.getvalue()
    assert str(tmp_path / "b.txt") in log.getvalue()


def test_directory_rejects_yolo_labels_as_captions(tmp_path):
    create_files(tmp_path, "a.jpg")
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.2 0.2")
    with pytest.raises(NbtError, match=r"a\.txt: contains no words"):
        read_annotations([tmp_path])


def test_directory_takes_splits_from_subdirectory_names(tmp_path):
    create_files(tmp_path, "train/1.jpg", "validation/1.jpg")
    for name in ("train", "validation"):
        (tmp_path / name / "metadata.jsonl").write_text(json.dumps({"file_name": "1.jpg", "text": name}))
    actual = [(annotation.file, annotation.split, annotation.captions) for annotation in read_annotations([tmp_path])]
    assert actual == [("train/1.jpg", "train", ("train",)), ("validation/1.jpg", "val", ("validation",))]
