"""Detection thresholds for the held-out objects of the novel-object benchmark, and its rule-based baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from nbt.data.store import FeatureStore
from nbt.decoding.request import DetectionThreshold
from nbt.evaluation.benchmark import Benchmark
from nbt.evaluation.predictions import Predictions
from nbt.metrics.generalization import compute_object_f1, find_positive_images
from nbt.structures import Detections
from nbt.text.lexicon import get_default_lexicon

_SCORE_THRESHOLDS = (0.8, 0.9, 0.95, 0.98)
_AREA_THRESHOLDS = (0, 0.01, 0.03, 0.1)  # fractions of the image
_CANDIDATES = [DetectionThreshold(score, area) for score, area in product(_SCORE_THRESHOLDS, _AREA_THRESHOLDS)]


def select_thresholds(store: FeatureStore, val: Benchmark) -> dict[str, DetectionThreshold]:
    """For each held-out label, select the threshold that best predicts, by F1 on `val`, that a reference names it."""
    detections = [store.read_detections(store.image_rows[annotation.id]) for annotation in val.records]
    return {label: _select_threshold(label, detections, val) for label in val.split.held_out}


def append_detected_labels(
    predictions: Predictions, store: FeatureStore, thresholds: Mapping[str, DetectionThreshold]
) -> Predictions:
    """Build the "+detected" baseline: append to each caption the held-out labels that pass their `thresholds`."""
    captions = {}
    for image_id, caption in predictions.captions.items():
        detections = store.read_detections(store.image_rows[image_id])
        labels = [label for label, threshold in thresholds.items() if _is_detected(label, threshold, detections)]
        captions[image_id] = replace(caption, text=" ".join([caption.text.rstrip("."), *labels]))
    return Predictions(f"{predictions.name}+detected", captions)


def describe_thresholds(thresholds: Mapping[str, DetectionThreshold]) -> str:
    """Format `thresholds` as a note for the report."""
    entries = [f"{label} {threshold.score} and {threshold.area:.0%}" for label, threshold in thresholds.items()]
    return f"Thresholds selected on val, for the detection score and the box area: {', '.join(entries)}."


def _select_threshold(label: str, detections_per_image: Sequence[Detections], val: Benchmark) -> DetectionThreshold:
    is_positive = find_positive_images(val.records, label, get_default_lexicon())
    f1_scores = []
    for threshold in _CANDIDATES:
        is_predicted = [_is_detected(label, threshold, detections) for detections in detections_per_image]
        f1_scores.append(compute_object_f1(is_predicted, is_positive).value)
    return _CANDIDATES[np.nan_to_num(f1_scores).argmax()]


def _is_detected(label: str, threshold: DetectionThreshold, detections: Detections) -> bool:
    if label not in detections.labels:
        return False
    return any(detections.labels[index] == label for index in np.flatnonzero(threshold.compute_mask(detections)))
