"""Inference with torch: float16 autocast on a CUDA GPU, and float32 elsewhere."""

import numpy as np
import torch

from nbt.runtime.backend import NetworkSpec


class TorchBackend:
    """An `InferenceBackend` for any device that torch supports."""

    def __init__(self, spec: NetworkSpec, device: str) -> None:
        self._device = torch.device(device)
        self._network = spec.build_network().to(self._device)
        self._use_float16 = self._device.type == "cuda"
        self.precision = "torch f16" if self._use_float16 else "torch f32"

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        with torch.inference_mode(), torch.autocast(self._device.type, torch.float16, enabled=self._use_float16):
            outputs = self._network(torch.from_numpy(pixels).to(self._device))
        return [output.float().cpu().numpy() for output in outputs]
