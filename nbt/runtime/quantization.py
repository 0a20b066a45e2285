"""Post-training int8 quantization, from activation ranges that were calibrated offline.

The ranges ship with the package, so a user's machine needs no calibration images. They are keyed by a digest of each
layer's weights: any exact copy of a calibrated model finds them, and no other model does. OpenVINO lowers the
fake-quantize operations that are inserted here to integer kernels. Weights have 7 bits, because without VNNI the sums
of 8-bit products can saturate on x86.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from nbt.runtime.network import FrozenNetwork
from nbt.runtime.openvino_backend import import_openvino

RANGES_PATH = Path(__file__).with_name("int8_ranges.safetensors")

_ACTIVATION_LEVELS = 256
_WEIGHT_LEVELS = 127
_RELU_SAMPLES_PER_BATCH = 40_000


@dataclass
class _QuantizableLayers:
    relu_names: list[str] = field(default_factory=list)
    convolutions: list[nn.Conv2d] = field(default_factory=list)  # without those that read the pixels
    linears: dict[str, nn.Linear] = field(default_factory=dict)


@torch.no_grad()
def quantize_network(network: FrozenNetwork) -> bool:
    """Insert fake quantization in place if the ranges of all layers are known, and return whether they are."""
    ranges = load_file(RANGES_PATH)
    layers = _find_quantizable_layers(network)
    linear_keys = {name: _hash_weights(layer) for name, layer in layers.linears.items()}
    convolution_key = _hash_weights(*layers.convolutions)
    required_keys = set(linear_keys.values())
    if layers.convolutions:
        required_keys.add(convolution_key)
    if not required_keys <= ranges.keys():
        return False

    if layers.relu_names:
        for name, limit in zip(layers.relu_names, ranges[convolution_key].tolist(), strict=True):
            network.set_submodule(name, _build_quantized_relu(limit))
    for layer in layers.convolutions:
        parametrize.register_parametrization(layer, "weight", _build_weight_quantizer(layer.weight))
    for name, key in linear_keys.items():
        network.set_submodule(name, _QuantizedLinear(layers.linears[name], ranges[key], network.smoothing_exponent))
    return True


@torch.no_grad()
def measure_ranges(network: FrozenNetwork, batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """Calibrate `network` on `batches` of uint8 pixels [B, H, W, 3], and return its entries for `RANGES_PATH`.

    A linear layer's entry is the minimum, maximum and mean of its input [3, I]. The convolutions share one entry: the
    clipping limit of each ReLU [R].
    """
    generator = torch.Generator().manual_seed(0)
    layers = _find_quantizable_layers(network)
    relus = [network.get_submodule(name) for name in layers.relu_names]
    observations: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def record_input_range(module: nn.Module, inputs: tuple[Tensor], _: Tensor) -> None:
        rows = inputs[0].flatten(0, -2)
        observations[module].append(torch.stack([rows.amin(0), rows.amax(0), rows.mean(0)]))

    def record_output_sample(module: nn.Module, _: tuple[Tensor], output: Tensor) -> None:
        indices = torch.randint(output.numel(), (_RELU_SAMPLES_PER_BATCH,), generator=generator)
        observations[module].append(output.flatten()[indices])

    hooks = [relu.register_forward_hook(record_output_sample) for relu in relus]
    hooks += [layer.register_forward_hook(record_input_range) for layer in layers.linears.values()]
    for batch in batches:
        network(batch)
    for hook in hooks:
        hook.remove()

    ranges = {}
    if relus:
        limits = [_select_clipping_limit(torch.cat(observations[relu])) for relu in relus]
        ranges[_hash_weights(*layers.convolutions)] = torch.tensor(limits)
    for layer in layers.linears.values():
        minima, maxima, means = torch.stack(observations[layer], 1)
        ranges[_hash_weights(layer)] = torch.stack([minima.amin(0), maxima.amax(0), means.mean(0)]).half()
    return ranges


def create_openvino_extension() -> Any:
    """Return the conversion extension that maps `nbt::fake_quantize` to OpenVINO's FakeQuantize."""
    openvino = import_openvino()

    def convert_node(node: Any) -> Any:
        values, low, high = map(node.get_input, range(3))
        level_count = int(node.get_values_from_const_input(3))
        return openvino.opset13.fake_quantize(values, low, high, low, high, level_count).outputs()

    return openvino.frontend.ConversionExtension("nbt.fake_quantize.default", convert_node)


@torch.library.custom_op("nbt::fake_quantize", mutates_args=())
def _apply_fake_quantization(values: Tensor, low: Tensor, high: Tensor, level_count: int) -> Tensor:
    """Round to the nearest of `level_count` levels from `low` to `high`. torch's own operators cannot be exported."""
    step = (high - low) / (level_count - 1)
    return low + step * ((values - low) / step).round().clamp(0, level_count - 1)


_apply_fake_quantization.register_fake(lambda values, *_: torch.empty_like(values))


class _FakeQuantizer(nn.Module):
    def __init__(self, low: Tensor | float, high: Tensor | float, level_count: int = _ACTIVATION_LEVELS) -> None:
        super().__init__()
        self.low = nn.Buffer(torch.as_tensor(low))
        self.high = nn.Buffer(torch.as_tensor(high))
        self.level_count = level_count

    def forward(self, values: Tensor) -> Tensor:
        return _apply_fake_quantization(values, self.low, self.high, self.level_count)


class _QuantizedLinear(nn.Module):
    """A linear layer, [B, T, I] to [B, T, O], as a 1 x 1 convolution, for which OpenVINO has the faster int8 kernel.

    Each input channel is shifted and scaled into 0 to 255, and the weights undo that. The bias is corrected so that
    the mean input gives exactly the output of the float layer.

    Args:
        layer: the float layer.
        input_range: the minimum, maximum and mean of its input [3, I].
        smoothing_exponent: see `FrozenNetwork`.
    """

    def __init__(self, layer: nn.Linear, input_range: Tensor, smoothing_exponent: float) -> None:
        super().__init__()
        low, high, mean = input_range.float()
        spread = (high - low).clamp_min(1e-3)
        step = spread**smoothing_exponent * spread.max() ** (1 - smoothing_exponent) / 255
        origin = (low + high) / 2 - 127.5 * step
        self.scale = nn.Buffer(1 / step)
        self.shift = nn.Buffer(-origin / step)
        self.weight = nn.Buffer((layer.weight * step)[:, :, None, None])
        self.input_quantizer = _FakeQuantizer(0.0, 255.0)
        self.weight_quantizer = _build_weight_quantizer(self.weight)
        quantized_mean_output = self.weight_quantizer(self.weight).flatten(1) @ ((mean - origin) / step)
        self.bias = nn.Buffer(layer(mean) - quantized_mean_output)

    def forward(self, inputs: Tensor) -> Tensor:
        quantized = self.input_quantizer(inputs * self.scale + self.shift)
        feature_map = quantized[:, None].permute(0, 3, 1, 2)  # [B, I, 1, T]
        outputs = F.conv2d(feature_map, self.weight_quantizer(self.weight), self.bias)
        return outputs.permute(0, 2, 3, 1)[:, 0]


def _build_quantized_relu(limit: float) -> nn.Module:
    return nn.Sequential(nn.ReLU(), _FakeQuantizer(0.0, limit))


def _build_weight_quantizer(weight: Tensor) -> nn.Module:
    """Return a symmetric quantizer for a convolution's `weight` [O, I, H, W], with one range per output channel."""
    peak = weight.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12)
    return _FakeQuantizer(-peak, peak, _WEIGHT_LEVELS)


def _hash_weights(*layers: nn.Linear | nn.Conv2d) -> str:
    digest = hashlib.sha256()
    for layer in layers:
        digest.update(layer.weight.detach().numpy().tobytes())
    return digest.hexdigest()[:16]


def _find_quantizable_layers(network: FrozenNetwork) -> _QuantizableLayers:
    layers = _QuantizableLayers()
    for name, module in network.named_modules():
        if isinstance(module, nn.ReLU) and any(part in name for part in network.convolutional_layers):
            layers.relu_names.append(name)
        elif isinstance(module, nn.Conv2d) and module.in_channels > 3:
            layers.convolutions.append(module)
        elif isinstance(module, nn.Linear) and not any(part in name for part in network.float_layers):
            layers.linears[name] = module
    return layers


def _select_clipping_limit(activations: Tensor) -> float:
    """Return the upper limit with the least squared quantization error on a sample of a ReLU's `activations`."""
    positive = activations[activations > 0]

    def compute_error(limit: float) -> float:
        return (_build_quantized_relu(limit)(positive) - positive).square().mean().item()

    candidates = positive.max() * torch.linspace(0.25, 1.25, 21)
    return min(candidates.tolist(), key=compute_error)
