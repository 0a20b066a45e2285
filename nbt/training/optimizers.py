"""The optimizers, their parameter groups, and the learning-rate schedule."""

from collections.abc import Container, Iterable

import torch
from torch import Tensor, nn

from nbt.training.config import TrainConfig

_ADAMW_BETAS = (0.9, 0.98)
_ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to this (Liu et al. 2025), so one learning rate serves both.
_MOMENTUM = 0.95
_BLOCK_ROWS = 128
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Of the terms of degree 1, 3 and 5.
_NEWTON_SCHULZ_STEPS = 4


class BlockwiseMuon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024): Nesterov momentum, with each update approximately orthogonalized.

    `torch.optim.Muon` orthogonalizes whole matrices, always in bfloat16. On a CPU that costs as much as the rest of
    the step, so this version orthogonalizes blocks of rows, in the data type `precision`.
    """

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float, precision: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self._precision = precision

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            update = weight.grad.lerp(state["momentum"], _MOMENTUM)
            block_rows = _BLOCK_ROWS if len(weight) % _BLOCK_ROWS == 0 else len(weight)
            blocks = update.to(self._precision).unflatten(0, (-1, block_rows))
            scale = _ADAMW_UPDATE_RMS * max(blocks.shape[1:]) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(orthogonalize_blocks(blocks).flatten(0, 1), alpha=-group["lr"] * scale)


def orthogonalize_blocks(blocks: Tensor) -> Tensor:
    """Move all but the smallest singular values of `blocks` [blocks, rows, columns] near 1, by Newton-Schulz."""
    if blocks.shape[1] > blocks.shape[2]:
        return orthogonalize_blocks(blocks.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    result = blocks / blocks.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = result @ result.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        result = torch.baddbmm(result, polynomial, result, beta=linear)
    return result


def build_optimizers(
    model: nn.Module, config: TrainConfig, precision: torch.dtype, adamw_layers: Container[str]
) -> list[torch.optim.Optimizer]:
    """Return AdamW and, if `config` selects it, Muon for the weights of the linear layers not in `adamw_layers`."""
    muon_weights = []
    if config.optimizer == "muon":
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and name not in adamw_layers:
                muon_weights.append(layer.weight)
    muon_ids = {id(weight) for weight in muon_weights}
    adamw_weights = [weight for weight in model.parameters() if id(weight) not in muon_ids]
    groups = [
        {"params": [weight for weight in adamw_weights if weight.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [weight for weight in adamw_weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, betas=_ADAMW_BETAS, fused=True)]
    if muon_weights:
        optimizers.append(BlockwiseMuon(muon_weights, config.weight_decay, precision))
    return optimizers


def compute_learning_rate(step: int, total_steps: int, config: TrainConfig) -> float:
    """Return the learning rate of `step`, which counts from 1: a linear warmup, then a linear decay toward zero."""
    warmup_steps = max(1.0, config.warmup * total_steps)
    warmup_factor = step / warmup_steps
    decay_factor = (total_steps - step + 1) / (total_steps - warmup_steps + 1)
    return config.learning_rate * min(warmup_factor, decay_factor)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
