"""The subprocess that fills an entry of the OpenVINO cache.

Usage: python -m nbt.runtime.openvino_compile NETWORK_SPEC_JSON ENTRY_DIRECTORY
"""

import platform
import sys
from pathlib import Path
from typing import Any

import torch

from nbt.errors import NbtError
from nbt.io.files import write_atomically
from nbt.runtime.backend import NetworkSpec
from nbt.runtime.network import FrozenNetwork
from nbt.runtime.openvino_backend import (
    PRECISION_FILE,
    PROGRESS_LINE,
    USER_ERROR_STATUS,
    compute_checksum,
    describe_precision,
    get_blob_path,
    get_core,
    get_float_precision,
    import_openvino,
)
from nbt.runtime.quantization import create_openvino_extension, quantize_network

_INT8_MACHINES = {"x86_64", "amd64"}


def compile_network(spec: NetworkSpec, directory: Path) -> None:
    """Write a blob for each of `spec.input_sizes` into `directory`, and then the file that marks it complete."""
    network = spec.build_network()
    is_quantized = False
    if spec.int8 and platform.machine().lower() in _INT8_MACHINES:
        is_quantized = quantize_network(network)
    print(PROGRESS_LINE, flush=True)

    model = _convert_network(network, spec.input_sizes)
    print(PROGRESS_LINE, flush=True)

    for width, height in spec.input_sizes:
        _write_blob(model, width, height, directory)
        print(PROGRESS_LINE, flush=True)
    with write_atomically(directory / PRECISION_FILE) as temporary_path:
        temporary_path.write_text(describe_precision(is_quantized), encoding="ascii")


def _convert_network(network: FrozenNetwork, input_sizes: tuple[tuple[int, int], ...]) -> Any:
    """Export `network` once, with a dynamic height and width if there are several `input_sizes`."""
    dynamic_axes = {1: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO} if len(input_sizes) > 1 else {}
    width, height = input_sizes[0]
    with torch.no_grad():
        example = torch.zeros(1, height, width, 3, dtype=torch.uint8)
        program = torch.export.export(network, (example,), dynamic_shapes=[dynamic_axes])
    return import_openvino().convert_model(program, extension=create_openvino_extension())


def _write_blob(model: Any, width: int, height: int, directory: Path) -> None:
    """Compile `model` for a static shape, which runs faster than a dynamic one."""
    static_model = model.clone()
    static_model.reshape([1, height, width, 3])
    options = {"INFERENCE_PRECISION_HINT": get_float_precision()}
    content = get_core().compile_model(static_model, "CPU", options).export_model().getbuffer()
    with write_atomically(get_blob_path(directory, width, height)) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        file.write(compute_checksum(content))


def main() -> None:
    try:
        compile_network(NetworkSpec.model_validate_json(sys.argv[1]), Path(sys.argv[2]))
    except NbtError as error:
        print(error, flush=True)
        sys.exit(USER_ERROR_STATUS)


if __name__ == "__main__":
    main()
