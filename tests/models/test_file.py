import json
import subprocess
import sys
import zlib
from dataclasses import replace

import pytest
import torch
from factories import ROOT, make_annotation, make_model, make_pet_annotation
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from nbt import NbtError
from nbt.models.file import TrainedModel, load_model, save_model
from nbt.models.header import DEFAULT_MODEL_PATH, FORMAT_VERSION, read_extractor_config
from nbt.models.provenance import TrainingHistory, TrainingSet
from nbt.vision.extractor import FeatureExtractorConfig

TRAINING_IMAGES = [make_annotation("7", "A dog."), make_annotation("é", "A cat.")]


def get_fixture_path(version):
    return ROOT / f"tests/fixtures/model_v{version}.safetensors"


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def read_searchable_bytes(path):
    """Return the bytes of the model file at `path`, followed by its decompressed id list."""
    return path.read_bytes() + zlib.decompress(load_file(path)["training_set.coco_ids"].numpy().tobytes())


@pytest.fixture
def model():
    network = make_model()
    network.config = network.config.model_copy(update={"max_words": 45})
    training_set = TrainingSet().add_images(TRAINING_IMAGES)
    return TrainedModel(network, FeatureExtractorConfig(detector_side=320), TrainingHistory(step=3), training_set)


@pytest.fixture
def model_path(model, tmp_path):
    save_model(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_model_file_round_trips(model, model_path):
    loaded = load_model(model_path)
    assert loaded.network.config == model.network.config
    assert loaded.network.config.max_words == 45
    assert loaded.network.vocabulary.model_dump() == model.network.vocabulary.model_dump()
    assert loaded.extractor_config.detector_side == 320
    assert loaded.history == TrainingHistory(step=3)
    assert loaded.training_set.find_overlap([*TRAINING_IMAGES, make_annotation("8", "A dog.")]) == ["7", "é"]
    assert loaded.trained_ids() == set()
    torch.testing.assert_close(loaded.network.state_dict(), model.network.state_dict(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_load_model_opens_every_format(version):
    path = get_fixture_path(version)
    assert read_metadata(path)["format_version"] == str(version)
    model = load_model(path)
    assert read_extractor_config(path) == model.extractor_config
    assert model.network.config.max_words == 20
    assert model.history.step == 200
    assert model.history.dataset_statistics["photos"]["records"] == 64
    assert (model.calibrator is not None) == (version >= 2)
    assert (model.reranker is not None) == (version >= 3)
    assert model.trained_ids() == ({f"train{index}" for index in range(64)} if version < 4 else set())
    annotations = [make_pet_annotation(0, "train"), make_pet_annotation(0, "test")]
    assert model.training_set.find_overlap(annotations) == ["train0"]
    stored_weights = load_file(path)
    for name, weight in model.network.state_dict().items():
        assert torch.equal(weight, stored_weights[name].float())


def test_save_model_keeps_the_stored_names_of_format_4(tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(load_model(get_fixture_path(3)), path)
    assert json.loads(read_metadata(path)["header"]) == json.loads(read_metadata(get_fixture_path(4))["header"])
    actual = load_file(path)
    expected = load_file(get_fixture_path(4))
    del actual["consensus"], expected["consensus"]  # The compressed bytes depend on the zlib build.
    del actual["training_set.coco_ids"], expected["training_set.coco_ids"]
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert load_model(path).reranker.to_bytes() == load_model(get_fixture_path(4)).reranker.to_bytes()


def test_load_model_takes_max_words_of_earlier_formats_from_the_history(tmp_path):
    metadata = read_metadata(get_fixture_path(1))
    header = json.loads(metadata["header"])
    header["training"]["config"]["data"]["max_words"] = 40
    path = tmp_path / "model.safetensors"
    save_file(load_file(get_fixture_path(1)), path, metadata | {"header": json.dumps(header)})
    assert load_model(path).network.config.max_words == 40


def test_save_model_writes_no_file_name_or_local_path(model, tmp_path, monkeypatch):
    monkeypatch.setattr("nbt.io.hub.user_data_path", lambda _: tmp_path / "data")
    private_directory = tmp_path / "confidential"
    private_directory.mkdir()
    model.network.config = model.network.config.model_copy(update={"text_encoder": str(private_directory / "text")})
    settings = {
        "seed": 3,
        "optimizer": "adamw",
        "data": {"category_names": "confidential_names.txt", "true_boxes": True},
        "model": {"text_encoder": str(private_directory)},
    }
    private_model = replace(
        model,
        extractor_config=FeatureExtractorConfig(
            detector=f"torchvision:fcos_resnet50_fpn,weights={private_directory}/weights.pt",
            encoder=str(private_directory / "encoder"),
        ),
        history=TrainingHistory(config=settings, base=TrainingHistory(config=settings)),
        training_set=TrainingSet().add_images([make_annotation("patients/confidential", "A dog.")]),
    )
    path = tmp_path / "model.safetensors"
    save_model(private_model, path)

    content = read_searchable_bytes(path)
    for private_text in ("confidential", "patients", str(tmp_path)):
        assert private_text.encode() not in content
    expected_settings = {"seed": 3, "optimizer": "adamw", "data": {"true_boxes": True}, "model": {}}
    assert load_model(path).history.base.config == expected_settings


def test_save_model_removes_the_names_inherited_from_an_earlier_format(tmp_path):
    base = load_model(get_fixture_path(3))
    path = tmp_path / "model.safetensors"
    save_model(replace(base, history=TrainingHistory(base=base.history)), path)

    content = read_searchable_bytes(path)
    for private_text in (b"pets.h5", b"seen2.h5", b"train63"):
        assert private_text not in content
    loaded = load_model(path)
    assert loaded.history.base == base.history
    assert loaded.training_set.find_overlap([make_pet_annotation(63, "train")]) == ["train63"]


@pytest.mark.parametrize(
    ("corrupt_file", "cause"),
    [
        (lambda path: path.unlink(), "no such model file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: torch.save({"a": 1}, path), "not a model file"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "not an nbt model"),
        (lambda path: save_file({"a": torch.ones(1)}, path, {"format": "nbt-model", "format_version": "9"}), "upgrade"),
    ],
)
def test_load_model_names_the_cause_of_an_invalid_file(model_path, corrupt_file, cause):
    corrupt_file(model_path)
    with pytest.raises(NbtError, match=f"model.safetensors.*{cause}"):
        load_model(model_path)


@pytest.mark.parametrize("name", ["word_bias", "training_set.coco_ids", "calibration.mean"])
def test_load_model_rejects_a_missing_tensor(tmp_path, name):
    tensors = load_file(get_fixture_path(4))
    del tensors[name]
    save_file(tensors, tmp_path / "model.safetensors", read_metadata(get_fixture_path(4)))
    with pytest.raises(NbtError, match="damaged"):
        load_model(tmp_path / "model.safetensors")


def test_read_extractor_config_does_not_import_torch():
    script = (
        "import sys; from nbt.models.header import read_extractor_config; "
        "print(read_extractor_config('default').encoder, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["facebook/dinov2-small", "False"]


def test_shipped_model_is_under_45_megabytes():
    assert DEFAULT_MODEL_PATH.stat().st_size <= 45e6
