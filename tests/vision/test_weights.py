import json
import os
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from nbt import NbtError
from nbt.vision.detectors.weights import load_state_dict, read_state_dict


class DirectoryCreator:
    """Creates a directory if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def load_linear_layer(path):
    layer = nn.Linear(2, 1)
    load_state_dict(layer, read_state_dict(path), path)
    return layer


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_read_state_dict_reads_pickled_arrays(tmp_path, protocol):
    checkpoint = {"model": {"weight": np.ones((1, 2)), "bias": np.ones(1)}, "__author__": "model zoo"}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps(checkpoint, protocol))
    assert load_linear_layer(tmp_path / "zoo.pkl")(torch.ones(2)).item() == 3


def test_read_state_dict_reads_half_precision_shards(tmp_path):
    save_file({"weight": torch.ones(1, 2, dtype=torch.bfloat16)}, tmp_path / "1.safetensors")
    save_file({"bias": torch.ones(1, dtype=torch.float16)}, tmp_path / "2.safetensors")
    index_path = tmp_path / "model.safetensors.index.json"
    index_path.write_text(json.dumps({"weight_map": {"weight": "1.safetensors", "bias": "2.safetensors"}}))
    assert load_linear_layer(index_path)(torch.ones(2)).item() == 3


def test_read_state_dict_runs_no_code(tmp_path):
    (tmp_path / "code.pkl").write_bytes(pickle.dumps(DirectoryCreator(tmp_path / "created")))
    torch.save(DirectoryCreator(tmp_path / "created"), tmp_path / "code.pth")
    for file_name in ("code.pkl", "code.pth"):
        with pytest.raises(NbtError, match="more than tensors"):
            read_state_dict(tmp_path / file_name)
    assert not (tmp_path / "created").exists()


def test_load_state_dict_names_missing_tensors(tmp_path):
    torch.save({"weight": torch.ones(1, 2), "_orig_mod.bias": torch.ones(1)}, tmp_path / "partial.pth")
    with pytest.raises(NbtError, match=r"lacks 1 of the network's tensors \(bias\)"):
        load_linear_layer(tmp_path / "partial.pth")


def test_load_state_dict_skips_an_unused_head_but_rejects_a_deeper_network(tmp_path):
    def build_network(depth, **heads):
        return nn.ModuleDict({"blocks": nn.Sequential(*(nn.Linear(1, 1) for _ in range(depth))), **heads})

    network = build_network(1)
    state_dict = build_network(1, mask_head=nn.Linear(1, 1)).state_dict()
    load_state_dict(network, state_dict, tmp_path)
    assert network["blocks"][0].weight == state_dict["blocks.0.weight"]
    with pytest.raises(NbtError, match=r"deeper network \(blocks\.1\.bias"):
        load_state_dict(network, build_network(2).state_dict(), tmp_path)
