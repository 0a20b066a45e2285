import os
import pickle
import resource
import shutil
from dataclasses import asdict
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from factories import ROOT, make_detections, make_embedding, make_pet_annotation, write_store
from training_helpers import caption_rows, make_pet_annotations

from nbt import NbtError
from nbt.data import store as store_module
from nbt.data.annotations import ImageAnnotation
from nbt.data.store import FORMAT_VERSION, FeatureStore
from nbt.models.file import load_model


def read_done_flags(path):
    with FeatureStore(path) as store:
        return store.done.tolist()


def test_store_round_trips_records_and_features(tmp_path):
    without_boxes = ImageAnnotation("é", "test", "ü/x.jpg", 0, 0, ("Un café.", "Two."), make_detections())
    records = [make_pet_annotation(0, "train"), without_boxes, make_pet_annotation(1, "val")]
    with FeatureStore(write_store(tmp_path / "store.h5", records[:2], records[2:])) as store:
        np.testing.assert_equal(list(map(asdict, store.records)), list(map(asdict, records)))
        assert [store.has_image(row) for row in range(3)] == [True, True, False]
        for row in range(2):
            features = store.read_features(row)
            np.testing.assert_equal(asdict(features.embedding), asdict(make_embedding(row)))
            np.testing.assert_equal(asdict(features.detections), asdict(records[row].ground_truth))


def test_store_syncs_rows_in_batches_before_marking_them_done(tmp_path, monkeypatch):
    path = write_store(tmp_path / "store.h5", make_pet_annotations("train", 3))
    monkeypatch.setattr(store_module, "_COMMIT_INTERVAL_SECONDS", 3600)
    flags_at_sync = []
    with FeatureStore(path, writable=True) as store:
        features = store.read_features(0)
        store.invalidate_rows([0, 1, 2])
        monkeypatch.setattr(os, "fsync", lambda _: flags_at_sync.append(read_done_flags(path)))
        for row in range(3):
            store.write_features(row, features)
    assert flags_at_sync == [[False] * 3, [True] * 3]


def test_store_keeps_its_view_when_pickled(tmp_path):
    with FeatureStore(write_store(tmp_path / "store.h5", make_pet_annotations("train", 2))) as store:
        assert list(store.image_rows) == ["train0", "train1"]
        store.restrict_rows(np.array([True, False]))
        assert list(store.image_rows) == ["train0"]
        with pickle.loads(pickle.dumps(store)) as copy:
            assert copy.done.tolist() == [True, False]


def test_create_store_reports_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(NbtError, match=r"store\.h5: the store needs 0\.1 MB, but 0\.0 MB are free"):
        write_store(tmp_path / "store.h5", make_pet_annotations("train", 2))
    assert not list(tmp_path.iterdir())


def test_create_store_reports_file_size_limit(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(NbtError, match="File too large"):
            write_store(tmp_path / "store.h5", make_pet_annotations("train", 2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_store_explains_unreadable_files(tmp_path):
    (tmp_path / "text.h5").write_text("hello")
    h5py.File(tmp_path / "foreign.h5", "w").close()
    (tmp_path / "cut.h5").write_bytes((ROOT / "tests/fixtures/store_v1.h5").read_bytes()[:-99])
    with h5py.File(write_store(tmp_path / "newer.h5", make_pet_annotations("train", 1)), "r+") as file:
        file.attrs["format_version"] = FORMAT_VERSION + 1
    with h5py.File(write_store(tmp_path / "partial.h5", make_pet_annotations("train", 1)), "r+") as file:
        del file["photos/grid"]
    expected_messages = {
        "none": "no such",
        "text": "not an HDF5",
        "cut": "truncated",
        "foreign": "not a store",
        "newer": "upgrade",
        "partial": "damaged",
    }
    for name, message in expected_messages.items():
        with pytest.raises(NbtError, match=f"{name}.h5.*{message}"):
            FeatureStore(tmp_path / f"{name}.h5")


@pytest.mark.parametrize(("version", "confidence"), [(1, None), (2, 0.731), (3, 0.731)])
def test_store_of_format_1_works_with_earlier_models(version, confidence):
    """Releases 0.1.0, 0.2.0 and 0.5.0 wrote the fixtures of formats 1, 2 and 3. Never regenerate them."""
    model = load_model(ROOT / f"tests/fixtures/model_v{version}.safetensors")
    with FeatureStore(ROOT / "tests/fixtures/store_v1.h5") as store:
        captions = caption_rows(model, store, 2)
        assert [caption.text for caption in captions] == ["A cat purrs here.", "A dog barks here."]
        assert captions[0].confidence == confidence
        assert [record.captions[0] for record in store.records[:2]] == [caption.text for caption in captions]
