"""Selection of the inference backend for a device."""

import os
from importlib.util import find_spec

from nbt.runtime.backend import InferenceBackend, NetworkSpec
from nbt.runtime.openvino_backend import OpenVinoBackend


def create_backend(spec: NetworkSpec, device: str) -> InferenceBackend:
    """Return OpenVINO on a CPU, unless it is not installed or NBT_RUNTIME is "torch". Otherwise return torch."""
    if device == "cpu" and find_spec("openvino") and os.environ.get("NBT_RUNTIME") != "torch":
        return OpenVinoBackend(spec)

    from nbt.runtime.torch_backend import TorchBackend

    return TorchBackend(spec, device)
