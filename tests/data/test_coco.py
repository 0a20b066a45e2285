import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from factories import write_coco
from hypothesis import given
from hypothesis import strategies as st
from log_capture import capture_log
from PIL import Image

from nbt import NbtError
from nbt.data.matching import drop_misaligned_boxes, locate_images
from nbt.data.readers.factory import read_annotations
from nbt.io.boxes import BoxFile

LABELS = ["cat", "cup", "dog", "bus"]


def write_instances(path, image_ids=(1, 2, 3, 4), category_ids=(1, 2, 3, 4)):
    """Write a file in which the 200 x 100 image LABEL.jpg has one box of LABEL, further right for each label."""
    document = {"images": [], "categories": [], "annotations": []}
    for index, (label, image_id, category_id) in enumerate(zip(LABELS, image_ids, category_ids, strict=True)):
        document["images"].append({"id": image_id, "file_name": f"{label}.jpg", "width": 200, "height": 100})
        document["categories"].append({"id": category_id, "name": label})
        bbox = [25 * index, 0, 50, 50]
        document["annotations"].append({"image_id": image_id, "category_id": category_id, "bbox": bbox})
    path.write_text(json.dumps(document))
    return path


def test_karpathy_and_official_files_agree(tmp_path):
    karpathy = read_annotations([write_coco(tmp_path)])
    official = read_annotations([tmp_path / "annotations/captions_val2014.json"])
    assert [annotation.split for annotation in karpathy] == ["train", "restval", "val", "val", "train"]
    assert {annotation.split for annotation in official} == {"val"}
    for annotations in (karpathy, official):
        cup = annotations[1]
        assert (cup.id, cup.width, cup.captions) == ("2", 600, ("A cup of coffee.",) * 5)
        assert cup.ground_truth.labels == ("cup",)
        np.testing.assert_allclose(cup.ground_truth.xyxy, [[170 / 600, 18 / 400, 410 / 600, 308 / 400]])
        for directory in (tmp_path, tmp_path / "val2014"):
            assert set(locate_images(annotations, directory)) == set("1234")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_json_reads_windows_encodings(tmp_path, encoding):
    path = write_coco(tmp_path)
    path.write_text(path.read_text().replace("A cat", "Un chat\\r\\n\\u0000 café"), encoding=encoding)
    assert read_annotations([path])[0].captions == ("Un chat café looks up.",)


def test_json_reads_references_as_dictionary(tmp_path):
    (tmp_path / "x.json").write_text(json.dumps({"1": ["A cat.", "Wet."], "2": [{"caption": "A cup."}]}))
    actual = [(entry.id, entry.file, entry.captions) for entry in read_annotations([tmp_path / "x.json"])]
    assert actual == [("1", "", ("A cat.", "Wet.")), ("2", "", ("A cup.",))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ("[]", "has no captions"),
        ("3", "unexpected content"),
        ('{"images": []}', "no captions"),
        ('{"images": [{"split": "train"}]}', "lacks 'filename'"),
        ('{"images": [{"split": "later"}]}', "split 'later'"),
        (json.dumps({"images": [], "annotations": [{"image_id": 3, "caption": "x"}]}), "image 3"),
        (json.dumps({"images": [], "annotations": [{"image_id": 3, "bbox": []}]}), "lacks 'caption'"),
    ],
)
def test_json_error_names_cause(tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(NbtError, match=f"bad.json.*{message}"):
        read_annotations([tmp_path / "bad.json"])


def test_read_annotations_rejects_repeated_ids(tmp_path):
    with pytest.raises(NbtError, match="more than once"):
        read_annotations([write_coco(tmp_path), tmp_path / "annotations/captions_val2014.json"])


def test_instances_accept_numbers_as_strings(tmp_path):
    path = write_coco(tmp_path)
    instances_path = tmp_path / "annotations/instances_val2014.json"
    expected = [vars(annotation.ground_truth) for annotation in read_annotations([path])]
    instances_path.write_text(json.dumps(json.loads(instances_path.read_text(), parse_int=str)))
    np.testing.assert_equal([vars(annotation.ground_truth) for annotation in read_annotations([path])], expected)


@given(*[st.permutations([0, 1, 2, 3, 4])] * 3)
def test_instances_join_ignores_shuffled_ids(caption_ids, image_ids, category_ids):
    captions = {"images": [], "annotations": []}
    for label, image_id in zip(LABELS, caption_ids, strict=False):
        captions["images"].append({"id": image_id, "file_name": f"{label}.jpg"})
        captions["annotations"].append({"image_id": image_id, "caption": f"A {label}."})
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "captions.json").write_text(json.dumps(captions))
        box_file = BoxFile(write_instances(Path(directory, "instances_default.json"), image_ids[:4], category_ids[:4]))
        annotations = read_annotations([Path(directory, "captions.json")])
    for index, (label, annotation) in enumerate(zip(LABELS, annotations, strict=True)):
        expected_box = [index / 8, 0, index / 8 + 0.25, 0.5]
        assert (annotation.captions, annotation.ground_truth.labels) == ((f"A {label}.",), (label,))
        assert annotation.ground_truth.xyxy.tolist() == [expected_box]
        assert [(box.label, list(box.box)) for box in box_file.get_boxes(annotation.file)] == [(label, expected_box)]


def test_instances_join_table_by_file_name(tmp_path):
    (tmp_path / "x.csv").write_text("file_name,caption\ncup.jpg,A cup.\ncat.jpg,A cat.\nowl.jpg,An owl.")
    annotations = read_annotations([tmp_path / "x.csv"], instances=[write_instances(tmp_path / "export.json")])
    assert [annotation.ground_truth.labels for annotation in annotations] == [("cup",), ("cat",), ()]
    assert [annotation.has_box_annotations for annotation in annotations] == [True, True, False]


def test_instances_without_match_fail_only_if_requested(tmp_path):
    instances_path = write_instances(tmp_path / "instances_other.json")
    (tmp_path / "x.json").write_text('{"owl.jpg": "An owl."}')
    assert not read_annotations([tmp_path / "x.json"])[0].has_box_annotations
    with pytest.raises(NbtError, match=r"instances_other\.json: none of its 4 images"):
        read_annotations([tmp_path / "x.json"], instances=[instances_path])


def test_instances_reject_repeated_image_id(tmp_path):
    instances_path = write_instances(tmp_path / "export.json", image_ids=(1, 1, 2, 3))
    with pytest.raises(NbtError, match="lists the ID 1 twice"):
        read_annotations([write_coco(tmp_path)], instances=[instances_path])


def test_instances_with_swapped_size_lose_boxes(tmp_path):
    Image.new("RGB", (100, 200)).save(tmp_path / "cat.jpg")
    Image.new("RGB", (100, 50)).save(tmp_path / "cup.jpg")
    (tmp_path / "x.csv").write_text("file_name,caption\ncat.jpg,A cat.\ncup.jpg,A cup.")
    annotations = read_annotations([tmp_path / "x.csv"], instances=[write_instances(tmp_path / "export.json")])
    with capture_log() as log:
        rotated, resized = drop_misaligned_boxes(annotations, locate_images(annotations, tmp_path))
    assert (rotated.has_box_annotations, rotated.captions) == (False, ("A cat.",))
    assert resized.ground_truth.labels == ("cup",)
    assert "cat.jpg is 100 x 200, not 200 x 100" in log.getvalue()
