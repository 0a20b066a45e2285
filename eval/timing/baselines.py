"""Latency of BLIP-base and Florence-2-base.

The models are built from their transformers configs with random weights. The output length is fixed, so the weights
do not affect the time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbt.io.images import load_image
from nbt.runtime.device import select_device
from nbt.vision.networks import IMAGENET_MEAN, IMAGENET_STD, Normalize

from .measure import Measurements, Workload, measure_median_ms

_GENERATION_OPTIONS = {"num_beams": 3, "min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
_MIN_TIMED_IMAGES = 5
_FLORENCE_IMAGE_SIZE = 768
_FLORENCE_IMAGE_TOKENS = 577
_FLORENCE_PROMPT_TOKENS = 8  # The length of "What does the image describe?"


def measure_blip(workload: Workload) -> Measurements:
    """Measure BLIP-base on single images and at its fastest batch size."""
    model = _build_blip()
    batch_sizes = [1, 4, 8] if select_device(workload.device).type == "cpu" else [1, 64, 256]

    def generate_tokens(pixels: torch.Tensor) -> torch.Tensor:
        return model.generate(pixels, **_GENERATION_OPTIONS)

    return _measure_generation(model, generate_tokens, model.config.vision_config.image_size, batch_sizes, workload)


def measure_florence(workload: Workload) -> Measurements:
    """Measure Florence-2-base on the caption only. Grounding the caption would take a second pass."""
    model = _build_florence()
    prompt_ids = [model.config.image_token_id] * _FLORENCE_IMAGE_TOKENS + [100] * _FLORENCE_PROMPT_TOKENS

    def generate_tokens(pixels: torch.Tensor) -> torch.Tensor:
        input_ids = torch.tensor([prompt_ids], device=pixels.device)
        return model.generate(input_ids=input_ids, pixel_values=pixels, **_GENERATION_OPTIONS)

    return _measure_generation(model, generate_tokens, _FLORENCE_IMAGE_SIZE, [1], workload)


def measure_blip_encoder(workload: Workload) -> Measurements:
    """Measure BLIP's image encoder alone on OpenVINO, at OpenVINO's default precision. `workload` is not used."""
    from nbt.runtime.openvino_backend import get_core, import_openvino

    pixels = torch.zeros(1, 3, 384, 384)
    with torch.no_grad():
        graph = import_openvino().convert_model(torch.export.export(_build_blip().vision_model, (pixels,)))
    graph.reshape(list(pixels.shape))
    encoder = get_core().compile_model(graph, "CPU")
    encoder(pixels.numpy())  # warmup
    return {"ms": measure_median_ms(encoder, [pixels.numpy()] * _MIN_TIMED_IMAGES)}


BASELINES = {"blip": measure_blip, "florence": measure_florence, "blip_encoder": measure_blip_encoder}


def _build_blip() -> Any:
    from transformers import BlipConfig, BlipForConditionalGeneration

    return BlipForConditionalGeneration(BlipConfig(text_config={"num_attention_heads": 12})).eval()


def _build_florence() -> Any:
    from transformers import Florence2Config, Florence2ForConditionalGeneration

    text_config = {
        "model_type": "bart",
        "d_model": 768,
        "vocab_size": 51328,
        "encoder_layers": 6,
        "encoder_attention_heads": 12,
        "encoder_ffn_dim": 3072,
        "decoder_layers": 6,
        "decoder_attention_heads": 12,
        "decoder_ffn_dim": 3072,
    }
    config = Florence2Config(text_config=text_config, vision_config={"projection_dim": 768})
    return Florence2ForConditionalGeneration(config).eval()


def _list_dtypes(device: torch.device) -> list[torch.dtype]:
    """List the precisions to try. Emulated bfloat16 is several times slower than float32, so it is skipped."""
    if device.type == "cuda":
        return [torch.float16]
    if torch.cpu._is_avx512_bf16_supported():
        return [torch.float32, torch.bfloat16]
    return [torch.float32]


def _measure_generation(
    model: Any,
    generate_tokens: Callable[[torch.Tensor], torch.Tensor],
    image_size: int,
    batch_sizes: Sequence[int],
    workload: Workload,
) -> Measurements:
    """Measure the time per image from file to tokens, at each batch size's fastest precision.

    Args:
        model: The transformers model that `generate_tokens` runs. It is moved to each precision in turn.
        generate_tokens: Maps pixels `[B, 3, image_size, image_size]` to token ids `[B, T]`.
        image_size: The model's input width and height.
        batch_sizes: The batch sizes to try, including 1.
        workload: The images and the device.
    """
    device = select_device(workload.device)
    normalize = Normalize(IMAGENET_MEAN, IMAGENET_STD)

    @torch.inference_mode()
    def caption_batch(image_paths: list[str]) -> None:
        images = (load_image(path, image_size) for path in image_paths)
        pixels = torch.stack([torch.tensor(image.resize_pixels(image_size, image_size)) for image in images])
        generate_tokens(normalize(pixels).to(device, model.dtype)).tolist()  # tolist waits for a GPU.

    timings: dict[int, list[tuple[float, str]]] = {batch_size: [] for batch_size in batch_sizes}
    for dtype in _list_dtypes(device):
        model.to(device, dtype)
        caption_batch(workload.image_paths[:1])  # warmup
        for batch_size in batch_sizes:
            repeated_paths = workload.image_paths * batch_size
            batch_count = math.ceil(_MIN_TIMED_IMAGES / batch_size)
            batches = [repeated_paths[start : start + batch_size] for start in range(batch_count)]
            ms_per_image = measure_median_ms(caption_batch, batches) / batch_size
            timings[batch_size].append((ms_per_image, str(dtype)))

    single_ms, single_precision = min(timings[1])
    best_batch_size = min(batch_sizes, key=lambda batch_size: min(timings[batch_size]))
    batched_ms, _ = min(timings[best_batch_size])
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return {
        "ms": single_ms,
        "precision": single_precision,
        "batched, ms": batched_ms,
        "batch": best_batch_size,
        "M weights": round(parameter_count / 1e6),
    }
