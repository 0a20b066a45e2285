"""The OpenVINO cache and the quantizer, on a network that compiles in under a second."""

import errno
import os
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from nbt.runtime import openvino_backend, quantization
from nbt.runtime.backend import BackendError, NetworkSpec
from nbt.runtime.network import FrozenNetwork
from nbt.runtime.openvino_backend import OpenVinoBackend
from nbt.runtime.openvino_compile import compile_network

requires_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO")

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 8, 8, 3), np.uint8)


class TinyNetwork(FrozenNetwork):
    def __init__(self, directory=None):
        super().__init__(float_layers=("head",))
        torch.manual_seed(0)
        self.body = nn.Linear(3, 256)
        self.head = nn.Linear(256, 256)

    def forward(self, pixels):
        return (self.head(self.body(pixels.flatten(1, 2).float() / 255).relu()),)


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setenv("NBT_CACHE", str(tmp_path / "cache"))
    for file_name in ("config.json", "model.safetensors"):
        (tmp_path / file_name).touch()
    return NetworkSpec(name="tiny", directory=tmp_path, builder=f"{__name__}:TinyNetwork", input_sizes=((8, 8),))


@pytest.fixture
def compilations(monkeypatch):
    """Compile in this process, and list the cache entries that were compiled."""
    directories = []

    def run_compiler(spec, directory):
        directories.append(directory)
        compile_network(spec, directory)

    monkeypatch.setattr(openvino_backend, "_run_compiler", run_compiler)
    return directories


def clear_middle_bytes(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(1024))


@requires_openvino
@pytest.mark.parametrize(
    ("file_name", "damage"),
    [
        ("8x8.blob", clear_middle_bytes),
        ("8x8.blob", lambda path: os.truncate(path, 0)),
        ("8x8.blob", lambda path: shutil.rmtree(path.parent)),
        ("precision.txt", lambda path: path.write_bytes(bytes(12))),
    ],
    ids=["zeroed", "emptied", "deleted", "marker"],
)
def test_backend_rebuilds_a_damaged_cache(spec, compilations, file_name, damage):
    (expected,) = OpenVinoBackend(spec)(PIXELS)
    OpenVinoBackend(spec)(PIXELS)
    (directory,) = compilations
    damage(directory / file_name)
    (actual,) = OpenVinoBackend(spec)(PIXELS)
    assert np.array_equal(actual, expected)
    assert compilations == [directory, directory]


@requires_openvino
@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_backend_compiles_on_a_file_system_without_flock(spec, compilations, monkeypatch, error_number):
    def raise_flock_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", raise_flock_error)
    (actual,) = OpenVinoBackend(spec)(PIXELS)
    (expected,) = TinyNetwork()(torch.from_numpy(PIXELS))
    assert actual == pytest.approx(expected.detach().numpy(), abs=0.03)


@requires_openvino
def test_backend_reports_an_unusable_cache_directory(spec, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(BackendError, match="set NBT_CACHE to a writable directory"):
        OpenVinoBackend(spec)


@requires_openvino
def test_backend_passes_on_the_error_of_the_compiler_process(spec):
    failing_spec = spec.model_copy(update={"builder": "nbt.io.hub:read_model_config"})
    with pytest.raises(BackendError, match=r"^\S+config\.json: "):
        OpenVinoBackend(failing_spec)


def test_quantize_network_needs_known_ranges_and_keeps_float_layers(tmp_path, monkeypatch):
    network = TinyNetwork()
    pixels = torch.from_numpy(PIXELS)
    (expected,) = network(pixels)
    assert not quantization.quantize_network(network)
    save_file(quantization.measure_ranges(network, [pixels]), tmp_path / "ranges.safetensors")
    monkeypatch.setattr(quantization, "RANGES_PATH", tmp_path / "ranges.safetensors")
    assert quantization.quantize_network(network)
    assert not isinstance(network.body, nn.Linear)
    assert isinstance(network.head, nn.Linear)
    torch.testing.assert_close(network(pixels)[0], expected, atol=0.02, rtol=0)
