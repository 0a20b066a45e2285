import os

import pytest

from nbt import NbtError
from nbt.io.paths import PathIndex, expand_directory, normalize_file_name


def test_expand_directory_lists_only_images(tmp_path):
    images = ["a.HIF", "b.JPG", "sub dir/猫.png"]
    for name in [*images, "._b.jpg", "Thumbs.db", ".trash/c.jpg", "b.boxes.jpg", "empty/note.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert expand_directory(tmp_path) == [str(tmp_path / name) for name in images]
    with pytest.raises(NbtError, match="contains no images"):
        expand_directory(tmp_path / "empty")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("1.jpg", ["a/1.jpg", "b/1.jpg"]),
        ("/data/A/1.JPG", ["a/1.jpg"]),
        ("c/1.jpg", []),
        ("cafe\u0301", ["café.png"]),
        ("images/dog.jpg", ["dog"]),
        ("café.jpg", []),
    ],
)
def test_path_index_matches_by_suffix(name, expected):
    assert PathIndex(["a/1.jpg", "b/1.jpg", "café.png", "dog"]).find_paths(name) == expected


@pytest.mark.parametrize("value", ["a b/1.jpg#3", ".\\a b\\1.jpg", "/data/local-files/?d=a%20b/1.jpg"])
def test_normalize_file_name_returns_plain_path(value):
    assert normalize_file_name(value) == "a b/1.jpg"
