"""Caption generation for a benchmark, from the features in a store."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from nbt.data.splits import Split
from nbt.data.store import FeatureStore
from nbt.decoding.config import DecodeConfig
from nbt.decoding.generation import CaptionGenerator
from nbt.decoding.request import CaptionRequest, DetectionThreshold, TopDetectionConstraints
from nbt.errors import NbtError
from nbt.evaluation.benchmark import Benchmark, Selection, select_benchmark
from nbt.evaluation.predictions import Predictions, format_id_list
from nbt.models.file import TrainedModel, load_model


def select_store_benchmark(store: FeatureStore, split: Split | None, selection: Selection) -> Benchmark:
    """Select the records of `store` to score. An annotation-only record has no features and is never scored."""
    return select_benchmark(store.records, split, selection, store.image_rows.keys(), store.path, "image")


def caption_benchmark(
    model_path: str | Path,
    store: FeatureStore,
    benchmark: Benchmark,
    config: DecodeConfig,
    device: torch.device,
    constraint_count: int = 0,
    true_boxes: bool = False,
    thresholds: Mapping[str, DetectionThreshold] | None = None,
) -> Predictions:
    """Caption the images of `benchmark`.

    Args:
        model_path: A model file, or "default".
        store: The store that has the images' features.
        benchmark: The images to caption.
        config: The search settings.
        device: The device of the network.
        constraint_count: The number of top-scoring detected categories that each caption must mention.
        true_boxes: Whether to use the ground-truth boxes in place of the detections.
        thresholds: The categories that can become constraints, with their thresholds. The default is the split's
            held-out categories, or all categories if it has none.
    """
    model = load_model(model_path)
    store.check_encoder_compatibility(model.extractor_config, model_path)
    _check_data_leakage(model, model_path, benchmark)
    architecture = model.network.config.arch
    if constraint_count and not model.network.has_pointer:
        raise NbtError(f"{model_path}: a {architecture} model has no pointer to constrain; evaluate it unconstrained")
    if true_boxes and not any(record.has_box_annotations for record in benchmark.records):
        raise NbtError(f"{store.path}: has no ground-truth boxes for these images; evaluate with the detector's boxes")

    name = architecture
    constraints = None
    if constraint_count:
        name += f"+T{constraint_count}"
        thresholds = thresholds or dict.fromkeys(benchmark.split.held_out, DetectionThreshold())
        constraints = TopDetectionConstraints(constraint_count, thresholds)
    if true_boxes:
        name += "+true-boxes"

    requests = (
        CaptionRequest(store.read_features(store.image_rows[record.id], true_boxes), top_detections=constraints)
        for record in benchmark.records
    )
    generator = CaptionGenerator(model.network.prepare_for_inference(device), config, model.reranker, model.calibrator)
    progress = tqdm(generator.stream_captions(requests), total=len(benchmark.records), unit="image", disable=None)
    captions = {}
    for record, caption in zip(benchmark.records, progress, strict=True):
        captions[record.id] = replace(caption, image=record.file or None)
    return Predictions(name, captions)


def _check_data_leakage(model: TrainedModel, model_path: str | Path, benchmark: Benchmark) -> None:
    """Raise NbtError if `model` was trained on an image or a held-out category of `benchmark`."""
    overlap_ids = model.training_set.find_overlap(benchmark.records)
    if overlap_ids:
        raise NbtError(
            f"{model_path}: was trained on ids {format_id_list(overlap_ids)} of the {benchmark.name} split; "
            "evaluate a model that was trained with the same split"
        )
    leaked_categories = set(benchmark.split.held_out) - set(model.history.held_out)
    if leaked_categories:
        raise NbtError(
            f"{model_path}: was not trained with {', '.join(sorted(leaked_categories))} held out; "
            "evaluate a model that was trained with the same split"
        )
