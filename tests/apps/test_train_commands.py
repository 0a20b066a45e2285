"""The guards of `nbt train` and `nbt consensus`."""

import resource
import subprocess
import sys

import pytest
import yaml
from factories import CONFIG, write_store
from training_helpers import make_pet_annotations

from nbt.io.files import lock_output


@pytest.fixture
def train_arguments(tmp_path):
    store_path = write_store(tmp_path / "pets.h5", make_pet_annotations("val", 2) + make_pet_annotations("train", 8))
    settings = {"max_steps": 2, "validations": 1, "data": {"min_word_count": 1}, "model": CONFIG.model_dump()}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    return ["train", store_path, "--config", tmp_path / "run.yaml", "--out", tmp_path / "run", "--device", "cpu"]


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK is '2', expected an integer from 0 to 1"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "MASTER_PORT is not set"),
        ({"WORLD_SIZE": "2", "RANK": "0", "MASTER_PORT": "0"}, "MASTER_ADDR is not set"),
    ],
)
def test_train_explains_incomplete_launcher_variables(
    command, train_arguments, tmp_path, monkeypatch, variables, expected_message
):
    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    status, _, message = command(*train_arguments)
    assert status == 1
    assert expected_message in message
    assert len(message.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_train_names_flags_in_refusals(command, train_arguments, tmp_path):
    assert "--from" in command(*train_arguments, "--self-critical")[2]
    assert command(*train_arguments)[0] == 0
    assert "--overwrite" in command(*train_arguments)[2]
    assert "would delete" in command(*train_arguments, "--overwrite", "--from", tmp_path / "run/model.safetensors")[2]


def test_train_overwrite_keeps_model_when_disk_is_full(command, train_arguments, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert command(*train_arguments)[0] == 0
    old_model = (tmp_path / "run/model.safetensors").read_bytes()
    arguments = [sys.executable, "-B", "-m", "nbt_apps", *train_arguments, "--overwrite"]
    result = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=limit_file_size, check=False)
    assert result.returncode == 1
    assert "cannot write the run (File too large)" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert (tmp_path / "run/model.safetensors").read_bytes() == old_model
    assert not list((tmp_path / "run").rglob(".*"))


def test_consensus_requires_flag_before_any_work(command, tmp_path):
    status, _, message = command("consensus", tmp_path / "absent.h5", "--out", tmp_path / "new.safetensors")
    assert status == 1
    assert "--include-per-image-data" in message
    assert not list(tmp_path.iterdir())


def test_consensus_rejects_second_writer(command, train_arguments, tmp_path):
    output_path = tmp_path / "new.safetensors"
    with lock_output(output_path):
        _, _, message = command("consensus", train_arguments[1], "--out", output_path, "--include-per-image-data")
    assert "another process is writing" in message
