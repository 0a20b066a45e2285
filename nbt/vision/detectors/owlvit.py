"""OWL-ViT, an open-vocabulary detector. Shapes: P image patches, each with one box; Q text queries; D channels."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nbt.io.files import write_atomically
from nbt.io.hub import (
    WEIGHT_FILES,
    compute_weights_digest,
    get_cache_directory,
    load_pretrained,
    resolve_model_directory,
)
from nbt.io.images import LoadedImage
from nbt.runtime.backend import NetworkSpec
from nbt.runtime.factory import create_backend
from nbt.structures import Detections, convert_cxcywh_to_xyxy
from nbt.text.nouns import get_default_taxonomy
from nbt.vision.detectors.base import DetectorSpec, LabelMap, SingleImageDetector
from nbt.vision.scores import convert_to_score

if TYPE_CHECKING:
    from nbt.runtime.network import FrozenNetwork

log = logging.getLogger(__name__)

DEFAULT_NAME = "google/owlvit-base-patch32"
MODEL_FILES = (*WEIGHT_FILES, "tokenizer_config.json", "vocab.json", "merges.txt")
INPUT_SIZE = 576  # The network was trained at 768; its position embeddings are interpolated.

_QUERY_BATCH_SIZE = 128
# Platt scaling from a class logit to the log-odds that the label is present, fitted on COCO validation images.
_LOGIT_SLOPE = 1.45
_LOGIT_INTERCEPT = 3.39


class OwlVitDetector(SingleImageDetector):
    """Detects the labels of `spec.labels` or, by default, every object noun of the taxonomy."""

    def __init__(self, spec: DetectorSpec, input_size: int, device: str) -> None:
        directory = resolve_model_directory(spec.model, MODEL_FILES)
        # The first map normalizes and deduplicates the labels, so that the second has one class per query.
        self.labels = LabelMap(spec.read_labels() or get_default_taxonomy().object_names, spec.model).labels
        self._label_map = LabelMap(self.labels, spec.model)
        self._queries = _load_queries(directory, [f"a photo of a {label}" for label in self.labels])  # [Q, D]
        network_spec = NetworkSpec(
            name=spec.model,
            directory=directory,
            builder="nbt.vision.detectors.owlvit:OwlVitDetector.build_network",
            input_sizes=((INPUT_SIZE, INPUT_SIZE),),
        )
        self._backend = create_backend(network_spec, device)
        self.precision = self._backend.precision
        self.min_image_size = INPUT_SIZE

    @staticmethod
    def build_network(directory: Path) -> "FrozenNetwork":
        from nbt.vision.networks import OwlVitNetwork

        return OwlVitNetwork(load_pretrained("OwlViTForObjectDetection", directory))

    def detect_objects(self, image: LoadedImage) -> Detections:
        xyxy, log_odds = self._score_patches(image, self._queries)
        return self._label_map.build_detections(xyxy, log_odds.argmax(1), convert_to_score(log_odds.max(1)))

    def locate_label(self, image: LoadedImage, label: str) -> Detections:
        """Return the detections of `label`, one of `labels`, alone. No other label competes for a box."""
        index = self.labels.index(label)
        xyxy, log_odds = self._score_patches(image, self._queries[[index]])
        return self._label_map.build_detections(xyxy, np.full(len(xyxy), index), convert_to_score(log_odds[:, 0]))

    def _score_patches(self, image: LoadedImage, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the boxes [P, 4] and their calibrated log-odds [P, Q] for `queries` [Q, D]."""
        pixels = np.stack([image.resize_pixels(INPUT_SIZE, INPUT_SIZE)])
        (class_weights,), (class_biases,), (cxcywh,) = self._backend(pixels)
        logits = class_weights @ queries.T + class_biases
        return convert_cxcywh_to_xyxy(cxcywh), _LOGIT_SLOPE * logits + _LOGIT_INTERCEPT


def _load_queries(directory: Path, prompts: Sequence[str]) -> np.ndarray:
    """Return the unit embeddings [Q, D] of `prompts`. They are cached on disk, in an archive with a checksum."""
    key = hashlib.sha256(repr((compute_weights_digest(directory), prompts)).encode()).hexdigest()[:16]
    cache_path = get_cache_directory() / "queries" / f"{key}.npz"
    with suppress(Exception), np.load(cache_path) as archive:  # zipfile and NumPy each have their own errors.
        return np.asarray(archive["queries"])
    queries = _embed_prompts(directory, prompts)
    with write_atomically(cache_path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, queries=queries)
    return queries


def _embed_prompts(directory: Path, prompts: Sequence[str]) -> np.ndarray:
    import torch
    from transformers import AutoTokenizer

    log.info("Embedding %s labels for OWL-ViT (first run only)", f"{len(prompts):,}")
    model = load_pretrained("OwlViTForObjectDetection", directory).owlvit
    tokenizer = AutoTokenizer.from_pretrained(directory, local_files_only=True, trust_remote_code=False)
    batches = []
    for start in range(0, len(prompts), _QUERY_BATCH_SIZE):
        batch = list(prompts[start : start + _QUERY_BATCH_SIZE])
        inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        batches.append(model.text_projection(model.text_model(**inputs).pooler_output))
    return torch.nn.functional.normalize(torch.cat(batches)).numpy()
