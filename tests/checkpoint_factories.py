"""Tiny transformers checkpoints with random weights."""

import math

import torch
from safetensors.torch import load_file, save_file

TINY_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_dinov2(directory, seed=0, dtype=torch.float32, **save_options):
    """Save a DINOv2 whose weights depend on `seed` only, and return `directory`."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(seed)
    model = Dinov2Model(Dinov2Config(**TINY_SIZES, image_size=28, patch_size=14))
    model.to(dtype).save_pretrained(directory, **save_options)
    return directory


def save_yolos(directory, labels=("N/A", "cat"), dtype=torch.float32, **processor_options):
    """Save a detector that always predicts its second class on the right half of its input, and return `directory`."""
    from transformers import YolosConfig, YolosForObjectDetection, YolosImageProcessor

    config = YolosConfig(**TINY_SIZES, intermediate_size=16, num_detection_tokens=2, id2label=dict(enumerate(labels)))
    model = YolosForObjectDetection(config)
    set_constant_output(model.class_labels_classifier.layers[-1], [0, 9, 0])
    set_constant_output(model.bbox_predictor.layers[-1], [math.log(3), 0, 0, 20])  # cxcywh, before the sigmoid
    model.to(dtype).save_pretrained(directory)
    options = {"size": {"shortest_edge": 64, "longest_edge": 128}, **processor_options}
    YolosImageProcessor(**options).save_pretrained(directory)
    return directory


def set_constant_output(layer, values):
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor(values, dtype=torch.float32)


def add_tensor_prefix(directory, prefix="_orig_mod."):
    """Rename the tensors in `directory` as saving a model after `torch.compile` does, and return `directory`."""
    tensors = load_file(directory / "model.safetensors")
    renamed = {prefix + name: tensor.clone() for name, tensor in tensors.items()}
    save_file(renamed, directory / "model.safetensors", metadata={"format": "pt"})
    return directory
