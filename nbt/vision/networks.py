"""torch modules that adapt a transformers model to the inference backends.

Import this module inside a network builder only: a CPU that has its networks compiled never loads torch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nbt.runtime.network import FrozenNetwork

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class Normalize(nn.Module):
    """Maps uint8 pixels [B, H, W, 3] to float32 [B, 3, H, W]. `mean` and `std` are per channel, on a scale of 1."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.mean = nn.Buffer(255 * torch.tensor(mean).view(3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(std).view(3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std


class TransformersNetwork(FrozenNetwork):
    """Normalizes uint8 pixels [B, H, W, 3], passes them to a model as `pixel_values`, and returns chosen outputs.

    Args:
        model: a transformers model.
        normalize: the preprocessing that it was trained with.
        output_names: the attributes of its output to return, in order.
        quantization_options: see `FrozenNetwork`.
    """

    def __init__(
        self,
        model: nn.Module,
        normalize: Normalize,
        output_names: Sequence[str],
        **quantization_options: Any,
    ) -> None:
        super().__init__(**quantization_options)
        self.normalize = normalize
        self.model = model
        self.output_names = output_names

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        output = self.model(pixel_values=self.normalize(pixels))
        return tuple(getattr(output, name) for name in self.output_names)


class OwlVitNetwork(FrozenNetwork):
    """The image tower of OWL-ViT, which does not depend on the text queries.

    For each of P patches it returns a linear classifier over D-channel unit query embeddings, as weights [B, P, D] and
    biases [B, P, 1], and a cxcywh box [B, P, 4].
    """

    def __init__(self, model: Any) -> None:
        super().__init__(float_layers=("text_", "_projection", "_head"), smoothing_exponent=0.5)
        self.normalize = Normalize(CLIP_MEAN, CLIP_STD)
        self.model = model

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        feature_map, _ = self.model.image_embedder(self.normalize(pixels), interpolate_pos_encoding=True)
        features = feature_map.flatten(1, 2)  # [B, P, C]
        head = self.model.class_head
        logit_scale = head.elu(head.logit_scale(features)) + 1
        weights = nn.functional.normalize(head.dense0(features), dim=-1) * logit_scale
        biases = head.logit_shift(features) * logit_scale
        return weights, biases, self.model.box_predictor(features, feature_map, interpolate_pos_encoding=True)
