import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch
from checkpoint_factories import add_tensor_prefix, save_dinov2
from safetensors.torch import load_file, save_file

from nbt import NbtError
from nbt.io import hub

DINOV2 = "facebook/dinov2-small"
MOCK_COMMIT = "a" * 40
SHARD_INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}).encode()


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` for every repository, on a new connection per request."""

    def send_file(self):
        self.server.requested_paths.append(self.path)
        *_, revision, file_name = self.path.split("/")
        content = self.server.files.get(file_name, b"")
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", MOCK_COMMIT if revision == "main" else revision)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD = send_file

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("NBT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "user_data_path", lambda _: tmp_path / "data")


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.files = {"config.json": b"{}", "model.safetensors": b"weights"}
    server.requested_paths = []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module", autouse=True)
def hub_constants():
    """Import the client before any test changes the environment that it reads on import."""
    hub.limit_hub_timeouts()
    from huggingface_hub import constants

    return constants


@pytest.mark.parametrize(("timeout", "prelude"), [("1500000000", "import huggingface_hub.constants"), ("", "pass")])
def test_resolve_model_directory_downloads_with_unusable_timeouts(mock_hub, timeout, prelude):
    program = f"{prelude}; from nbt.io import hub; hub.resolve_model_directory('{DINOV2}')"
    environment = {**os.environ, "HF_HUB_ETAG_TIMEOUT": timeout, "HF_HUB_DOWNLOAD_TIMEOUT": timeout}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert (hub.resolve_model_directory(DINOV2) / "model.safetensors").read_bytes() == b"weights"


@pytest.mark.parametrize(
    ("value", "expected"), [("1500000000", 3600), ("300", 300), ("0", 10), ("-5", 10), ("", 10), ("1.5e9", 10)]
)
def test_limit_hub_timeouts_keeps_only_usable_values(monkeypatch, value, expected):
    constants = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "huggingface_hub.constants", constants)
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", value)
    hub.limit_hub_timeouts()
    assert (os.environ["HF_HUB_ETAG_TIMEOUT"], constants.HF_HUB_ETAG_TIMEOUT) == (str(expected), expected)


def test_resolve_model_directory_pins_the_revision_and_reuses_the_cache(mock_hub):
    directory = hub.resolve_model_directory(DINOV2)
    revision = hub.PINNED_MODELS[DINOV2].revision
    assert {path.split("/")[-2] for path in mock_hub.requested_paths if "/resolve/" in path} == {revision}
    mock_hub.requested_paths.clear()
    assert hub.resolve_model_directory(DINOV2) == directory
    assert not mock_hub.requested_paths


def test_resolve_model_directory_downloads_shards(mock_hub):
    mock_hub.files = {
        "config.json": b"{}",
        "model.safetensors.index.json": SHARD_INDEX,
        "model-1.safetensors": b"1",
        "model-2.safetensors": b"2",
    }
    directory = hub.resolve_model_directory("some/model")
    assert {path.name for path in directory.iterdir()} == mock_hub.files.keys()
    mock_hub.requested_paths.clear()
    assert hub.resolve_model_directory("some/model") == directory
    assert not mock_hub.requested_paths


def test_resolve_model_directory_reports_a_repository_without_safetensors(mock_hub):
    del mock_hub.files["model.safetensors"]
    with pytest.raises(NbtError, match="the repository has no safetensors weights"):
        hub.resolve_model_directory("some/model")


def test_resolve_model_directory_reports_the_root_cause(monkeypatch):
    def raise_download_error(*_, **__):
        raise RuntimeError("generic advice") from ConnectionError("connection refused")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_download_error)
    with pytest.raises(NbtError, match=r"some/model: cannot fetch.*ConnectionError: connection refused.*NBT_MODELS"):
        hub.resolve_model_directory("some/model")


def test_resolve_model_directory_rejects_incomplete_directories(tmp_path):
    with pytest.raises(NbtError, match=r"lacks config\.json"):
        hub.resolve_model_directory(str(tmp_path))
    with pytest.raises(NbtError, match="no such directory"):
        hub.resolve_model_directory(str(tmp_path / "absent"))
    (tmp_path / "model.safetensors.index.json").write_bytes(SHARD_INDEX)
    with pytest.raises(NbtError, match=r"model-2\.safetensors"):
        hub.resolve_model_directory(str(tmp_path))


def test_resolve_model_directory_prefers_a_local_copy_of_the_text_encoder(mock_hub, tmp_path, monkeypatch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    files = (*hub.WEIGHT_FILES, "tokenizer.json")
    directory = tmp_path / "models" / name
    directory.mkdir(parents=True)
    for file_name in files:
        (directory / file_name).touch()
    monkeypatch.setenv("NBT_MODELS", str(tmp_path / "models"))
    assert hub.resolve_model_directory(name, files) == directory
    assert not mock_hub.requested_paths


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"max_shard_size": "20KB"}])
def test_load_pretrained_reads_half_precision_and_shards_as_the_same_weights(tmp_path, options):
    directories = [save_dinov2(tmp_path / "original"), save_dinov2(tmp_path / "copy", **options)]
    original, copy = (hub.load_pretrained("AutoModel", hub.resolve_model_directory(str(path))) for path in directories)
    torch.testing.assert_close(copy.state_dict(), original.state_dict(), atol=1e-3, rtol=1e-2)
    assert hub.is_same_weights(*map(hub.compute_weights_digest, directories))


def test_load_pretrained_names_missing_tensors(tmp_path):
    directory = add_tensor_prefix(save_dinov2(tmp_path / "compiled"))
    with pytest.raises(NbtError, match=r"lacks \d+ of the network's tensors \(embeddings\.cls_token"):
        hub.load_pretrained("AutoModel", directory)


@pytest.mark.parametrize(("change", "cause"), [({"hidden_size": 32}, "shape"), ({"num_hidden_layers": 1}, "deeper")])
def test_load_pretrained_rejects_the_config_of_another_size(tmp_path, change, cause):
    config_path = save_dinov2(tmp_path / "model") / "config.json"
    config = {**json.loads(config_path.read_text()), **change, "out_features": None, "out_indices": None}
    config_path.write_text(json.dumps(config))
    with pytest.raises(NbtError, match=f"does not fit.*{cause}"):
        hub.load_pretrained("AutoModel", config_path.parent)


def test_load_pretrained_reports_a_truncated_file(tmp_path):
    directory = save_dinov2(tmp_path / "model")
    os.truncate(directory / "model.safetensors", 9000)
    with pytest.raises(NbtError, match="check that its files are complete"):
        hub.load_pretrained("AutoModel", directory)
    with pytest.raises(NbtError, match="cannot read the weights"):
        hub.compute_weights_digest(directory)


def test_weights_digest_is_cached_until_the_weights_change(tmp_path, monkeypatch):
    directory = save_dinov2(tmp_path / "model")
    digest = hub.compute_weights_digest(directory)
    with monkeypatch.context() as patch:
        patch.delattr(hub, "_hash_tensors")
        assert hub.compute_weights_digest(directory) == digest
    tensors = load_file(directory / "model.safetensors")
    save_file({**tensors, "layernorm.bias": tensors["layernorm.bias"] + 0.01}, directory / "model.safetensors")
    assert not hub.is_same_weights(hub.compute_weights_digest(directory), digest)


def test_weights_digest_of_the_pinned_encoder_needs_no_hashing_and_matches_a_copy(tmp_path, monkeypatch):
    snapshot = hub.resolve_model_directory(DINOV2)
    copy_digest = hub.compute_weights_digest(shutil.copytree(snapshot, tmp_path / "copy"))
    monkeypatch.delattr(hub, "_hash_tensors")
    assert hub.compute_weights_digest(snapshot) == hub.find_weights_digest(DINOV2) == copy_digest


def test_shareable_name_hides_a_path_and_resolves_for_its_owner_only(tmp_path, monkeypatch):
    directory = save_dinov2(tmp_path / "secret")
    monkeypatch.chdir(tmp_path)
    name = hub.make_shareable_name("secret")
    assert "secret" not in name
    assert hub.make_shareable_name(str(directory)) == hub.make_shareable_name(name) == name
    assert hub.make_shareable_name(DINOV2) == DINOV2
    assert hub.resolve_model_directory(name) == directory
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(NbtError, match="on the machine that trained the model"):
        hub.resolve_model_directory(name)
    assert hub.make_shareable_name("secret") != name


def test_shareable_name_of_a_pinned_copy_falls_back_to_the_hub(tmp_path, monkeypatch):
    directory = save_dinov2(tmp_path / "copy")
    pinned = hub.PinnedModel(MOCK_COMMIT, hub.compute_weights_digest(directory))
    monkeypatch.setitem(hub.PINNED_MODELS, "some/model", pinned)
    name = hub.make_shareable_name(str(directory))
    assert hub.resolve_opaque_name(name) == str(directory)
    shutil.rmtree(directory)
    assert hub.resolve_opaque_name(name) == "some/model"
