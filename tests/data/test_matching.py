from pathlib import Path

import pytest

from nbt import NbtError
from nbt.data.annotations import ImageAnnotation
from nbt.data.matching import ImageKey, locate_images, match_annotations


def make_annotations(files_by_id):
    return [ImageAnnotation.from_captions(image_id, "", file, ("x",)) for image_id, file in files_by_id.items()]


ANNOTATIONS = make_annotations(
    {
        "1": "2.jpg",
        "2": "1.jpg",
        "3": "",
        "4": "a/cat.jpg",
        "5": "b/cat.jpg",
        "42": "val2014/COCO_val2014_000000000042.jpg",
    }
)


@pytest.mark.parametrize(
    ("key", "expected_id"),
    [
        (ImageKey("1", "images/1.jpg"), "2"),
        (ImageKey("1", None), "1"),
        (ImageKey("3", "dog.jpg"), "3"),
        (ImageKey("1", "dog.jpg"), None),
        (ImageKey(None, "C:\\data\\A\\Cat.JPG"), "4"),
        (ImageKey("data/b/cat.jpg", None), "5"),
        (ImageKey("4", "b/cat.jpg"), "5"),
        (ImageKey("9", "c/cat.jpg"), None),
        (ImageKey("42", "copy/COCO_val2014_000000000042.jpg"), "42"),
        (ImageKey("42", "000000000042.jpg"), "42"),
    ],
)
def test_match_annotations_prefers_file_name_to_id(key, expected_id):
    anchor = make_annotations({"0": "anchor.jpg"})
    match, _ = match_annotations([key, ImageKey("0", None)], ANNOTATIONS + anchor, "results.json")
    assert (match and match.id) == expected_id


def test_match_annotations_prefers_exact_path():
    keys = [ImageKey(None, "thumbnails/1.jpg"), ImageKey(None, "1.jpg")]
    assert [match and match.id for match in match_annotations(keys, ANNOTATIONS, "results.json")] == [None, "2"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([ImageKey("1", "dog.jpg")], "none of its 1 images"),
        ([ImageKey("4", "cat.jpg")], "matches both a/cat.jpg and b/cat.jpg"),
        ([ImageKey(None, "x/1.jpg"), ImageKey(None, "y/1.jpg")], "x/1.jpg and y/1.jpg both match"),
    ],
)
def test_match_annotations_rejects_no_match_and_ambiguity(keys, message):
    with pytest.raises(NbtError, match=rf"results\.json: .*{message}"):
        match_annotations(keys, ANNOTATIONS, "results.json")


def test_locate_images_does_not_reuse_file_of_same_name(tmp_path):
    for name in ("a/1.jpg", "deep/2.JPG", "deep/3.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    annotations = make_annotations({name: name for name in ("a/1.jpg", "b/1.jpg", "2.jpg", "3")})
    image_paths = locate_images(annotations, tmp_path)
    actual = {image_id: Path(path).relative_to(tmp_path).as_posix() for image_id, path in image_paths.items()}
    assert actual == {"a/1.jpg": "a/1.jpg", "2.jpg": "deep/2.JPG", "3": "deep/3.png"}


@pytest.mark.parametrize(
    ("name", "message"), [("missing", "no such directory"), ("empty", "is outside it"), ("empty/inner", "none of")]
)
def test_locate_images_rejects_wrong_directory(tmp_path, name, message):
    (tmp_path / "empty/inner").mkdir(parents=True)
    (tmp_path / "1.jpg").touch()
    with pytest.raises(NbtError, match=message):
        locate_images(ANNOTATIONS, tmp_path / name)
