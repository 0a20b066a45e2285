import errno
import os
from pathlib import Path

import pytest
import torch
from factories import write_store
from training_helpers import (
    BASE_CONFIG,
    CPU,
    make_pet_annotations,
    read_log,
    train_and_load,
    update_config,
    update_model_config,
)

from nbt import NbtError
from nbt.data.store import FeatureStore
from nbt.io.files import lock_output
from nbt.training import run_directory
from nbt.training.run_directory import REPLACEMENT_DIRECTORY, RunDirectory
from nbt.training.trainer import Trainer, train_model

OLD_CONFIG = update_config(BASE_CONFIG, max_steps=2)
NEW_CONFIG = update_config(BASE_CONFIG, max_steps=4, validations=2)
RUN_FILE_NAMES = {"model.safetensors", "config.yaml", "log.jsonl", "tensorboard"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    records = make_pet_annotations("val", 2) + make_pet_annotations("train", 16)
    with FeatureStore(write_store(tmp_path_factory.mktemp("store") / "pets.h5", records)) as opened:
        yield opened


@pytest.fixture
def finished_run(store, tmp_path):
    return train_model([store], tmp_path / "run", OLD_CONFIG, CPU).parent


def read_top_level_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def interrupt_training(store, directory, config, failing_step, **options):
    train_step = Trainer.train_step

    def train_step_or_interrupt(trainer, step, micro_batches):
        if step == failing_step:
            raise KeyboardInterrupt
        return train_step(trainer, step, micro_batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_step", train_step_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_model([store], directory, config, CPU, **options)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_resumed_run_equals_uninterrupted_run(store, tmp_path, monkeypatch, optimizer):
    config = update_config(BASE_CONFIG, max_steps=12, validations=4, optimizer=optimizer)
    config = update_model_config(config, dropout=0.3)
    expected = train_and_load([store], tmp_path / "uninterrupted", config)
    interrupt_training(store, tmp_path / "resumed", config, failing_step=9)
    with pytest.raises(NbtError, match="other data or settings"):
        train_model([store], tmp_path / "resumed", OLD_CONFIG, CPU)
    monkeypatch.setattr(run_directory, "REPLACEMENT_DIRECTORY", None)  # An equal run resumes despite `overwrite`.
    actual = train_and_load([store], tmp_path / "resumed", config, overwrite=True)
    assert read_log(tmp_path / "resumed") == read_log(tmp_path / "uninterrupted")
    assert torch.equal(actual.network.word_vectors, expected.network.word_vectors)


def test_run_reports_damaged_checkpoint(store, tmp_path):
    interrupt_training(store, tmp_path, NEW_CONFIG, failing_step=3)
    (tmp_path / "checkpoint.safetensors").write_bytes(b"damaged")
    with pytest.raises(NbtError, match=r"checkpoint\.safetensors: damaged"):
        train_model([store], tmp_path, NEW_CONFIG, CPU)
    assert train_and_load([store], tmp_path, NEW_CONFIG, overwrite=True).history.step == 4
    assert RunDirectory(tmp_path).is_finished


@pytest.mark.parametrize("name", ["config.yaml", "log.jsonl"])
def test_run_preserves_user_file(store, tmp_path, name):
    (tmp_path / name).write_text("user content")
    with pytest.raises(NbtError, match="would overwrite"):
        train_model([store], tmp_path, OLD_CONFIG, CPU)
    assert (tmp_path / name).read_text() == "user content"


def test_run_preserves_finished_run(store, finished_run):
    with pytest.raises(NbtError, match="already holds a model"):
        train_model([store], finished_run, NEW_CONFIG, CPU)


def test_run_rejects_second_writer(store, tmp_path):
    with lock_output(RunDirectory(tmp_path).model_path), pytest.raises(NbtError, match="another process"):
        train_model([store], tmp_path, OLD_CONFIG, CPU)


def test_run_reports_full_disk_and_leaves_no_temporary_file(store, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def write_until_full(path, content):
        write_bytes(path, content[:2000])
        if len(content) > 2000:
            raise_disk_full()

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    with pytest.raises(NbtError, match=r"cannot write the run \(No space left on device\)"):
        train_model([store], tmp_path, OLD_CONFIG, CPU)
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_overwrite_replaces_only_run_files(store, finished_run):
    (finished_run / "notes.txt").write_text("user content")
    assert train_and_load([store], finished_run, NEW_CONFIG, overwrite=True).history.step == 4
    assert RunDirectory(finished_run).read_config() == NEW_CONFIG
    assert [entry["step"] for entry in read_log(finished_run)[1:]] == [2, 4]
    assert {path.name for path in finished_run.iterdir()} == {*RUN_FILE_NAMES, "notes.txt"}
    assert (finished_run / "notes.txt").read_text() == "user content"


@pytest.mark.parametrize(
    "failing_function",
    [
        "pathlib.Path.write_bytes",
        "nbt.training.monitor.TrainingMonitor.log_step",
        "nbt.training.captioning.base.save_model",
        "shutil.copyfile",
    ],
)
def test_overwrite_keeps_old_run_until_new_one_is_complete(store, finished_run, monkeypatch, failing_function):
    old_files = read_top_level_files(finished_run)
    with monkeypatch.context() as patch:
        patch.setattr(failing_function, raise_disk_full)
        with pytest.raises(NbtError, match="No space left"):
            train_model([store], finished_run, NEW_CONFIG, CPU, overwrite=True)
    assert read_top_level_files(finished_run) == old_files
    assert train_and_load([store], finished_run, NEW_CONFIG, overwrite=True).history.step == 4
    assert {path.name for path in finished_run.iterdir()} == RUN_FILE_NAMES


def test_overwrite_resumes_interrupted_replacement(store, finished_run, monkeypatch):
    interrupt_training(store, finished_run, NEW_CONFIG, failing_step=4, overwrite=True)
    assert RunDirectory(finished_run).read_config() == OLD_CONFIG
    assert RunDirectory(finished_run / REPLACEMENT_DIRECTORY).read_progress().step == 2
    trained_steps = []
    train_step = Trainer.train_step

    def record_step(trainer, step, micro_batches):
        trained_steps.append(step)
        return train_step(trainer, step, micro_batches)

    monkeypatch.setattr(Trainer, "train_step", record_step)
    assert train_and_load([store], finished_run, NEW_CONFIG, overwrite=True).history.step == 4
    assert trained_steps == [3, 4]
