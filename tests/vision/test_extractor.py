import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from checkpoint_factories import add_tensor_prefix, save_dinov2, save_yolos
from factories import EXAMPLES

from nbt import NbtError
from nbt.io.images import load_image
from nbt.runtime.backend import BackendError
from nbt.structures import ImageFeatures, compute_box_iou
from nbt.vision.detectors.base import DetectorSpec
from nbt.vision.detectors.factory import parse_detector_name
from nbt.vision.encoders.dinov2 import Dinov2Encoder
from nbt.vision.encoders.factory import ENCODERS
from nbt.vision.extractor import FeatureExtractor, FeatureExtractorConfig, create_extractor

IMAGE_PATHS = [EXAMPLES / name for name in ("coffee.jpg", "astronaut.jpg", "cat.jpg")]
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))

AUDITED_CAPTION_PROGRAM = """
import logging, sys
logging.basicConfig()
logging.getLogger("nbt").setLevel(logging.INFO)
events = []
sys.addaudithook(lambda event, _: event in {"socket.connect", "socket.getaddrinfo"} and events.append(event))
from nbt import Captioner
assert Captioner.load(device="cpu", detector="facebook/detr-resnet-50").caption(sys.argv[1]).text
assert not events, events
loaded = [name for name in sys.modules if name.startswith(("openvino_telemetry", "nbt.training", "transformers"))]
assert not loaded, loaded
"""


class MeanPooledEncoder(Dinov2Encoder):
    @staticmethod
    def split_outputs(outputs):
        patch_tokens = outputs[0][:, 1:]
        return patch_tokens, patch_tokens.mean(1)


@pytest.fixture
def tiny_config(tmp_path, monkeypatch):
    """A tiny encoder on torch, and a box file whose box for astronaut.jpg lies outside that image."""
    monkeypatch.setenv("NBT_RUNTIME", "torch")
    monkeypatch.setenv("NBT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("nbt.io.hub.user_data_path", lambda _: tmp_path / "data")
    rows = ["coffee.jpg,cup,10,10,90,90", "astronaut.jpg,person,900,900,990,990", "cat.jpg,cat,10,10,90,90"]
    (tmp_path / "boxes.csv").write_text("\n".join(["image,label,x1,y1,x2,y2", *rows]))
    encoder = save_dinov2(tmp_path / "encoder")
    return FeatureExtractorConfig(detector=str(tmp_path / "boxes.csv"), encoder=str(encoder), encoder_side=28)


def compute_cell_similarity(embedding, other_embedding):
    """Return the cosine similarity of each grid cell [S, S]."""
    return torch.cosine_similarity(torch.tensor(embedding.grid).float(), torch.tensor(other_embedding.grid).float(), -1)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_default_backend_agrees_with_batched_torch(captioner, monkeypatch, device):
    monkeypatch.setenv("NBT_RUNTIME", "torch")
    reference = FeatureExtractor(FeatureExtractorConfig(), device)
    assert reference.detector.precision.startswith("torch")
    images = [load_image(path) for path in IMAGE_PATHS]
    for path, expected, embedding in zip(
        IMAGE_PATHS, reference.detector(images), reference.encoder(images), strict=True
    ):
        features = captioner.extractor.extract(path)
        confident = expected.select_indices(np.flatnonzero(expected.scores > 0.98))
        has_same_label = np.array(confident.labels)[:, None] == np.array(features.detections.labels)
        ious = np.where(has_same_label, compute_box_iou(confident.xyxy, features.detections.xyxy), 0)
        assert ious.max(1).min() > 0.8
        assert compute_cell_similarity(embedding, features.embedding).mean() > 0.97


def test_extract_many_gives_the_same_features_on_many_cores(captioner, monkeypatch):
    monkeypatch.setattr("nbt.vision.extractor.get_cpu_count", lambda: 16)
    expected = captioner.detect(IMAGE_PATHS[0])
    (actual,) = captioner.extractor.extract_many(IMAGE_PATHS[:1])
    assert actual.detections.scores[:3] == pytest.approx(expected.detections.scores[:3], abs=0.01)
    assert actual.embedding.global_embedding == pytest.approx(expected.embedding.global_embedding, abs=0.5)


def test_encoder_grid_covers_the_whole_image_in_row_major_order(captioner):
    blank = np.full((300, 900, 3), 128, np.uint8)
    marked = blank.copy()
    marked[:60, -110:] = load_image(EXAMPLES / "cat.jpg").resize_pixels(110, 60)
    change = 1 - compute_cell_similarity(*(captioner.extractor.extract(pixels).embedding for pixels in (blank, marked)))
    other_corners = [change[-2:, :3], change[:3, :2], change[-3:, -2:]]
    assert change[:3, -2:].mean() > 1.2 * max(corner.mean() for corner in other_corners)


@pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO")
@pytest.mark.usefixtures("captioner")
def test_first_run_survives_a_kill_and_a_concurrent_run_and_opens_no_connection(tmp_path):
    from huggingface_hub.constants import HF_HUB_CACHE

    home = tmp_path / "home"
    home.mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "CI"}  # CI disables the telemetry.
    environment |= {"HOME": str(home), "HF_HUB_CACHE": HF_HUB_CACHE, "NBT_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-c", AUDITED_CAPTION_PROGRAM, IMAGE_PATHS[0]]
    start_process = partial(subprocess.Popen, command, env=environment, text=True, stderr=subprocess.PIPE)
    with start_process(start_new_session=True) as killed_process:
        assert "Preparing" in killed_process.stderr.readline()
        os.killpg(killed_process.pid, signal.SIGKILL)
    (next((tmp_path / "cache").iterdir()) / "512x512.blob").write_text("truncated")
    processes = [start_process() for _ in range(2)]
    assert sum(process.communicate()[1].count("Preparing") for process in processes) == 2
    assert [process.returncode for process in processes] == [0, 0]
    assert len(list((tmp_path / "cache").glob("*/precision.txt"))) == 2
    assert not (home / "intel").exists()


def test_extractor_fetches_the_encoder_before_it_compiles_the_detector(tmp_path, monkeypatch):
    monkeypatch.setattr("nbt.vision.extractor.load_detector", lambda *_: pytest.fail("the detector came first"))
    with pytest.raises(NbtError, match="no such directory"):
        FeatureExtractor(FeatureExtractorConfig(encoder=str(tmp_path / "absent")), "cpu")


@pytest.mark.parametrize(("device", "cpu_count"), [("cpu", 2), ("cpu", 16), ("cpu:0", 2)], ids=str)
def test_extract_many_reports_a_failed_image_and_continues(tiny_config, monkeypatch, device, cpu_count):
    """The device "cpu:0" takes the batched path of a GPU."""
    monkeypatch.setattr("nbt.vision.extractor.get_cpu_count", lambda: cpu_count)
    results = list(FeatureExtractor(tiny_config, device).extract_many(["absent.jpg", *IMAGE_PATHS]))
    assert [type(result) for result in results] == [NbtError, ImageFeatures, NbtError, ImageFeatures]
    assert "astronaut.jpg" in str(results[2])
    assert results[3].detections.labels == ("cat",)


def test_extract_many_raises_a_backend_failure(tiny_config, monkeypatch):
    def raise_backend_error(*_):
        raise BackendError("the disk is full")

    extractor = FeatureExtractor(tiny_config, "cpu")
    monkeypatch.setattr(type(extractor.encoder), "__call__", raise_backend_error)
    with pytest.raises(BackendError):
        next(extractor.extract_many(IMAGE_PATHS))


def test_has_same_encoder_compares_weights_and_not_names(tiny_config, tmp_path):
    stored = FeatureExtractor(tiny_config, "cpu").config
    copy = stored.apply_overrides("another/detector", str(shutil.copytree(stored.encoder, tmp_path / "copy")))
    assert stored.has_same_encoder(copy)
    assert not stored.has_same_encoder(copy.model_copy(update={"encoder_side": 56}))
    save_dinov2(tmp_path / "encoder", seed=1)
    assert not stored.has_same_encoder(tiny_config)


def test_has_same_encoder_accepts_configs_of_earlier_releases(captioner):
    earlier = FeatureExtractorConfig.model_validate({"encoder": "facebook/dinov2-small", "encoder_side": 224})
    assert earlier.has_same_encoder(captioner.extractor.config.model_copy(update={"encoder": "/moved/copy"}))
    unknown = FeatureExtractorConfig(encoder="/deleted/encoder")
    assert unknown.has_same_encoder(unknown)
    assert not unknown.has_same_encoder(earlier)


def test_create_extractor_accepts_only_a_copy_of_the_encoder(tiny_config, tmp_path):
    copy = str(save_dinov2(tmp_path / "copy", dtype=torch.bfloat16))
    assert create_extractor(tiny_config, "cpu", encoder=copy).extract(IMAGE_PATHS[0]).embedding.grid.shape == (2, 2, 16)
    with pytest.raises(NbtError, match="but the model was trained on weights"):
        create_extractor(tiny_config, "cpu", encoder=str(save_dinov2(tmp_path / "other", seed=1)))
    with pytest.raises(NbtError, match=r"lacks \d+ of the network's tensors \(embeddings\.cls_token"):
        create_extractor(tiny_config, "cpu", encoder=str(add_tensor_prefix(save_dinov2(tmp_path / "compiled"))))


def test_encoder_registry_selects_by_model_type(tiny_config, tmp_path, monkeypatch):
    monkeypatch.setitem(ENCODERS, "dinov2", f"{__name__}:MeanPooledEncoder")
    embedding = FeatureExtractor(tiny_config, "cpu").extract(IMAGE_PATHS[0]).embedding
    mean_cell = (embedding.grid * embedding.scale[..., None]).mean((0, 1))
    assert embedding.global_embedding == pytest.approx(mean_cell, abs=0.02)
    (tmp_path / "encoder" / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(NbtError, match=r"its model type is bert; .*dinov2"):
        FeatureExtractor(tiny_config, "cpu")


def test_config_stores_absolute_paths_and_replaces_a_box_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w.pth").touch()
    default = FeatureExtractorConfig()
    config = default.apply_overrides("torchvision:ssd300_vgg16, weights=w.pth", None).replace_file_detector()
    assert parse_detector_name(config.detector) == DetectorSpec("ssd300_vgg16", "torchvision", str(tmp_path / "w.pth"))
    assert default.apply_overrides("boxes.csv", None).replace_file_detector() == default


def test_remove_local_paths_hides_paths_but_still_loads_for_the_owner(tiny_config, tmp_path):
    assert tiny_config.remove_local_paths().detector == FeatureExtractorConfig().detector
    (tmp_path / "labels.txt").write_text("lynx")
    detector = f"{save_yolos(tmp_path / 'yolos')},labels={tmp_path / 'labels.txt'}"
    shared = tiny_config.apply_overrides(detector, None).remove_local_paths()
    assert "/" not in shared.model_dump_json()
    assert shared.remove_local_paths() == shared
    assert create_extractor(shared, "cpu").detector.labels == ["lynx"]

    shutil.rmtree(tmp_path / "data")
    with pytest.raises(NbtError, match="on the machine that trained the model"):
        create_extractor(shared, "cpu")
    assert create_extractor(shared, "cpu", detector, tiny_config.encoder).config.has_same_encoder(shared)
