"""`nbt train` in subprocesses: under torchrun, and after a kill."""

import subprocess
import sys
import time

import pytest
import torch
import yaml
from factories import CONFIG, build_torchrun_command, write_store
from safetensors.torch import load_file
from training_helpers import CPU, make_pet_annotations, read_log

from nbt.data.store import FeatureStore
from nbt.training.config import load_config
from nbt.training.trainer import train_model


@pytest.fixture
def directory(tmp_path, mixed_precision):
    """A store, a config with dropout and an odd batch size, and the `expected` run of one uninterrupted process."""
    write_store(tmp_path / "pets.h5", make_pet_annotations("val", 4) + make_pet_annotations("train", 45, start=4))
    settings = {
        "max_steps": 60,
        "batch_size": 7,
        "validations": 2,
        "checkpoint_minutes": 0,
        "mixed_precision": mixed_precision,
        "data": {"min_word_count": 1},
        "model": CONFIG.model_dump() | {"dropout": 0.3},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    with FeatureStore(tmp_path / "pets.h5") as store:
        train_model([store], tmp_path / "expected", load_config(tmp_path / "run.yaml"), CPU)
    return tmp_path


def build_arguments(directory):
    options = ["--config", directory / "run.yaml", "--out", directory / "actual", "--device", "cpu"]
    return ["train", directory / "pets.h5", *options]


def read_weights(run_directory):
    return load_file(run_directory / "model.safetensors")


def read_losses(run_directory):
    return [entry["loss"] for entry in read_log(run_directory)[1:]]


@pytest.mark.parametrize("mixed_precision", [False])  # In bfloat16, the thread count changes the rounding.
def test_train_two_processes_match_one(directory):
    subprocess.run(build_torchrun_command(*build_arguments(directory)), check=True)
    assert read_losses(directory / "actual") == pytest.approx(read_losses(directory / "expected"), abs=1e-4)
    actual = read_weights(directory / "actual")
    expected = read_weights(directory / "expected")
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=2e-3)  # float16 is more precise for small weights.


@pytest.mark.parametrize("mixed_precision", [True])
def test_train_resumes_after_kill_with_equal_weights(directory):
    command = [sys.executable, "-m", "nbt_apps", *build_arguments(directory)]
    log_path = directory / "actual/log.jsonl"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (log_path.exists() and '"step"' in log_path.read_text()):
            time.sleep(0.005)
        time.sleep(0.05)
        process.kill()
    assert (directory / "actual/checkpoint.safetensors").exists()
    resumed = subprocess.run([*command, "--workers", "2"], check=True, capture_output=True, text=True)
    assert "Resuming after step" in resumed.stderr
    assert read_losses(directory / "actual") == read_losses(directory / "expected")
    torch.testing.assert_close(read_weights(directory / "actual"), read_weights(directory / "expected"), atol=0, rtol=0)
    assert not list((directory / "actual").glob(".*"))
