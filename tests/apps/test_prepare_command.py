"""`nbt prepare` on real images, and a model trained from its store."""

import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from factories import EXAMPLES, write_coco

from nbt import Captioner
from nbt.data.store import FeatureStore

pytestmark = pytest.mark.usefixtures("shared_extractor")


def read_done_flags(store_path):
    with FeatureStore(store_path) as store:
        return store.done


def test_prepare_writes_store_that_trains_working_model(command, tmp_path):
    store_path = tmp_path / "store.h5"
    status, _, messages = command("prepare", write_coco(tmp_path), "--images", tmp_path, "--out", store_path)
    assert status == 0
    assert "annotation-only (train 1)" in messages
    with FeatureStore(store_path) as store:
        assert [record.id for record in store.records] == ["3", "4", "2", "1", "5"]  # Images with five captions first.

    config_path = tmp_path / "run.yaml"
    config_path.write_text("learning_rate: 1e-2\ndata: {min_word_count: 1}\nmodel: {hidden: 32}")
    options = ["--out", tmp_path / "run", "--config", config_path, "--max-steps", 80]
    status, _, messages = command("train", store_path, *options)
    assert status == 0
    assert "11 of 11 object words" in messages
    caption = Captioner.load(tmp_path / "run/model.safetensors", device="cpu").caption(EXAMPLES / "coffee.jpg")
    assert (caption.text, caption.template) == ("A cup of coffee.", "A <cup> of <espresso>.")


def test_prepare_reports_unreadable_image_and_adds_it_once_fixed(command, tmp_path):
    annotations_path = write_coco(tmp_path)
    arguments = ["prepare", annotations_path, "--images", tmp_path, "--out", tmp_path / "store.h5"]
    image_path = tmp_path / "val2014/COCO_val2014_000000000001.jpg"
    image_path.write_text("no image")
    status, _, messages = command(*arguments)
    assert status == 1
    assert image_path.name in messages

    shutil.copy(EXAMPLES / "cat.jpg", image_path)
    assert command(*arguments)[0] == 0
    assert read_done_flags(tmp_path / "store.h5").all()

    annotations_path.write_text(annotations_path.read_text().replace("A cat", "One cat"))
    assert "other annotations" in command(*arguments)[2]


def test_prepare_resumes_after_kill(command, captioner, tmp_path, monkeypatch):
    store_path = tmp_path / "store.h5"
    annotations_path = write_coco(tmp_path, copies=27)
    arguments = ["prepare", annotations_path, "--images", tmp_path, "--out", store_path, "--device", "cpu"]
    with subprocess.Popen([sys.executable, "-m", "nbt_apps", *arguments], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (store_path.exists() and read_done_flags(store_path).sum() >= 5):
            time.sleep(0.02)
        process.kill()
    done_count = read_done_flags(store_path).sum()
    assert 5 <= done_count < 30

    extracted_paths = []
    extract_many = captioner.extractor.extract_many

    def record_sources(sources):
        sources = list(sources)
        extracted_paths.extend(sources)
        return extract_many(sources)

    monkeypatch.setattr(captioner.extractor, "extract_many", record_sources)
    assert command(*arguments)[0] == 0
    assert len(extracted_paths) == 30 - done_count
    with FeatureStore(store_path) as store:
        assert store.done.all()
        assert [store.read_detections(row).labels[0] for row in range(30)] == [
            "cat",
            "espresso",
            "espresso",
            *["cat"] * 27,
        ]
        assert all(np.array_equal(store.read_embedding(row).grid, store.read_embedding(3).grid) for row in range(4, 30))
    assert store_path.stat().st_size / 30 < 110_000
