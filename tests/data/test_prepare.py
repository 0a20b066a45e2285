import errno
import fcntl
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from factories import CHANNELS, LEFT, make_detections, make_embedding
from training_helpers import CPU

from nbt import NbtError
from nbt.data.annotations import ImageAnnotation
from nbt.data.prepare import prepare_store
from nbt.data.store import FeatureStore
from nbt.io.files import lock_output
from nbt.structures import ImageFeatures
from nbt.vision.extractor import FeatureExtractorConfig

FILE_NAMES = ["0.jpg", "1.jpg", "2.jpg"]
RECORDS = [ImageAnnotation.from_captions(name, "train", name, ("A cat.",)) for name in FILE_NAMES]
DEFAULT_CONFIG = FeatureExtractorConfig()


class FakeExtractor:
    """Reads an "image" file as the seed of its embedding, and records the file names."""

    def __init__(self, config, extracted_names):
        self.config = config
        self.labels = ["cat"]
        self.detector = SimpleNamespace(precision="fake")
        self.encoder = SimpleNamespace(grid_shape=(4, 4, CHANNELS), precision="fake")
        self._extracted_names = extracted_names

    def extract_many(self, paths):
        for path in map(Path, paths):
            self._extracted_names.append(path.name)
            content = path.read_text()
            if content.isdigit():
                yield ImageFeatures(9, 9, make_detections(("cat", LEFT)), make_embedding(int(content)))
            else:
                yield NbtError(f"{path.name}: not an image")


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "data").mkdir()
    for seed, name in enumerate(FILE_NAMES):
        (tmp_path / "data" / name).write_text(str(seed))
    return tmp_path / "data"


@pytest.fixture
def prepare(monkeypatch):
    """A function that prepares DIRECTORY/store.h5, and returns the names of the extracted files and the errors."""

    def prepare_directory(directory, records=RECORDS, config=DEFAULT_CONFIG):
        names = []
        monkeypatch.setattr("nbt.vision.extractor.FeatureExtractor", lambda config, _: FakeExtractor(config, names))
        errors = prepare_store(records, directory, directory / "store.h5", config, CPU)
        return SimpleNamespace(extracted_names=names, errors=list(map(str, errors)))

    return prepare_directory


def assert_embedding_seeds(directory, seeds):
    with FeatureStore(directory / "store.h5") as store:
        assert store.done.all()
        for row, seed in enumerate(seeds):
            np.testing.assert_array_equal(store.read_global_embedding(row), make_embedding(seed).global_embedding)


def replace_keeping_mtime(path, content):
    status = path.stat()
    time.sleep(0.02)  # File times have a granularity of several milliseconds.
    path.write_text(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def convert_to_format_1(path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 1
        del file["photos/digest"]


@pytest.mark.parametrize("version", [1, 2])
def test_prepare_resumes_with_missing_rows(prepare, directory, version):
    assert prepare(directory).extracted_names == FILE_NAMES
    if version == 1:
        convert_to_format_1(directory / "store.h5")
    with FeatureStore(directory / "store.h5", writable=True) as store:
        store.invalidate_rows([2])
    assert prepare(directory).extracted_names == ["2.jpg"]
    assert prepare(directory).extracted_names == []
    assert_embedding_seeds(directory, [0, 1, 2])


@pytest.mark.parametrize("version", [1, 2])
def test_prepare_extracts_replaced_image_again(prepare, directory, version):
    prepare(directory)
    if version == 1:
        convert_to_format_1(directory / "store.h5")
    replace_keeping_mtime(directory / "1.jpg", "7")
    assert prepare(directory).extracted_names == ["1.jpg"]
    assert_embedding_seeds(directory, [0, 7, 2])


def test_prepare_keeps_features_of_copied_store(prepare, directory, tmp_path):
    prepare(directory)
    copy = shutil.copytree(directory, tmp_path / "copy", copy_function=shutil.copyfile)
    assert prepare(copy).extracted_names == []


def test_prepare_spot_checks_moved_store_of_format_1(prepare, directory, tmp_path):
    prepare(directory)
    convert_to_format_1(directory / "store.h5")
    moved = directory.rename(tmp_path / "moved")
    assert prepare(moved).errors == []
    replace_keeping_mtime(moved / "1.jpg", "7")
    with pytest.raises(NbtError, match=r"1\.jpg is not the image that was extracted"):
        prepare(moved)
    assert_embedding_seeds(moved, [0, 1, 2])


def test_prepare_extracts_again_after_box_file_changes(prepare, directory, tmp_path):
    (tmp_path / "boxes.csv").write_text("old")
    config = FeatureExtractorConfig(detector=str(tmp_path / "boxes.csv"))
    prepare(directory, config=config)
    assert prepare(directory, config=config).extracted_names == []
    (tmp_path / "boxes.csv").write_text("new")
    assert prepare(directory, config=config).extracted_names == FILE_NAMES


def test_prepare_continues_after_failed_image(prepare, directory):
    (directory / "0.jpg").write_text("damaged")
    assert prepare(directory).errors == ["0.jpg: not an image"]
    with FeatureStore(directory / "store.h5") as store:
        assert store.done.tolist() == [False, True, True]
    (directory / "0.jpg").write_text("5")
    assert prepare(directory).extracted_names == ["0.jpg"]


def test_prepare_resumes_with_copy_of_encoder(prepare, directory, tmp_path):
    prepare(directory)
    digest = DEFAULT_CONFIG.find_encoder_digest()
    config = FeatureExtractorConfig(encoder=str(tmp_path / "copy"), encoder_digest=digest)
    (directory / "2.jpg").write_text("9")
    assert prepare(directory, config=config).extracted_names == ["2.jpg"]


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        (
            {"records": [*RECORDS, *(replace(RECORDS[0], id=f"x{n}", file=f"x{n}.jpg") for n in range(11))]},
            "annotations",
        ),
        ({"config": FeatureExtractorConfig(encoder="some/other")}, "dinov2-small.*some/other"),
        ({"config": FeatureExtractorConfig(detector="some/other")}, "detr-resnet-50.*some/other"),
    ],
)
def test_prepare_rejects_other_inputs_without_writing(prepare, directory, changes, expected_message):
    prepare(directory)
    times = {path: path.stat().st_mtime_ns for path in directory.iterdir()}
    with pytest.raises(NbtError, match=f"cannot resume.*{expected_message}"):
        prepare(directory, **changes)
    assert {path: path.stat().st_mtime_ns for path in directory.iterdir()} == times


def test_prepare_rejects_second_writer_without_flock(prepare, directory, monkeypatch):
    def raise_not_supported(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", raise_not_supported)
    with lock_output(directory / "store.h5"), pytest.raises(NbtError, match="another process is writing"):
        prepare(directory)
    assert prepare(directory).extracted_names == FILE_NAMES
