"""Scoring a captioning model on the validation images, and fitting its confidence calibrator to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbt.decoding.confidence import build_calibration_features
from nbt.decoding.generation import CaptionGenerator
from nbt.decoding.request import CaptionRequest
from nbt.metrics.diagnostics import is_caption_correct
from nbt.metrics.grounding import match_caption_boxes
from nbt.metrics.language import compute_cider
from nbt.metrics.objects import compute_chair, find_present_categories
from nbt.models.base import CaptionModel
from nbt.postprocessing.calibration import ConfidenceCalibrator, MahalanobisOodDetector
from nbt.postprocessing.consensus import ConsensusReranker
from nbt.results import Caption
from nbt.text.lexicon import Lexicon
from nbt.text.ngrams import Ngrams
from nbt.text.tokenization import tokenize_caption
from nbt.training.captioning.examples import StoreRow
from nbt.training.config import TrainConfig
from nbt.training.task import ValidationResult

_SAMPLE_OUTPUT_COUNT = 8
_FULL_REFERENCE_COUNT = 5  # Further references do not raise an image's priority for validation.
_MIN_CALIBRATION_IMAGES = 200
_MIN_CALIBRATION_REFERENCES = 3  # Per image.
_MAX_OOD_FIT_IMAGES = 20_000


@dataclass(frozen=True)
class CaptionValidationResult(ValidationResult):
    calibrator: ConfidenceCalibrator | None = None  # None if there are too few images to fit one.


class CaptionValidator:
    """Validates on the `config.max_val_photos` of `validation_rows` that have the most references.

    Args:
        training_rows: The rows to which the out-of-distribution detector is fitted.
        lexicon: Defines the object words for CHAIR, box accuracy and caption correctness.
        ood_detector: An existing detector, to use instead of fitting one.
    """

    def __init__(
        self,
        validation_rows: Sequence[StoreRow],
        training_rows: Sequence[StoreRow],
        config: TrainConfig,
        lexicon: Lexicon,
        ood_detector: MahalanobisOodDetector | None = None,
    ) -> None:
        rows = sorted(validation_rows, key=lambda row: -min(len(row.record.captions), _FULL_REFERENCE_COUNT))
        self._rows = rows[: config.max_val_photos]
        self._references = [list(map(tokenize_caption, row.record.captions)) for row in self._rows]
        self._training_rows = [row for row in training_rows if row.has_image]
        self._true_boxes = config.data.true_boxes
        self._lexicon = lexicon
        self._ood_detector = ood_detector

    def validate_model(self, model: CaptionModel, reranker: ConsensusReranker | None = None) -> CaptionValidationResult:
        """Caption the validation images, and return the scores and a calibrator. `model` is not modified."""
        requests = (CaptionRequest(row.store.read_features(row.row, self._true_boxes)) for row in self._rows)
        captions = list(CaptionGenerator(model, reranker=reranker).stream_captions(requests))
        hypotheses = [tokenize_caption(caption.text) for caption in captions]
        scores = {
            "CIDEr": float(compute_cider(Ngrams(hypotheses, self._references)).mean()),
            "CHAIRi": self._compute_chair(captions),
            "boxes_per_caption": sum(len(caption.mentions) for caption in captions) / len(captions),
            "box_accuracy": self._compute_box_accuracy(captions),
        }
        sample_outputs = [
            f"{row.record.file}: {caption.text} | {caption.template}"
            for row, caption in zip(self._rows[:_SAMPLE_OUTPUT_COUNT], captions, strict=False)
        ]
        return CaptionValidationResult(scores, len(captions), sample_outputs, self._fit_calibrator(captions))

    def _compute_chair(self, captions: Sequence[Caption]) -> float | None:
        find_objects = self._lexicon.find_object_mentions
        texts = []
        present_categories = []
        for row, caption in zip(self._rows, captions, strict=True):
            if row.record.has_exhaustive_boxes:
                texts.append(caption.text)
                present_categories.append(find_present_categories(row.record, find_objects))
        value = compute_chair(texts, present_categories, find_objects)["CHAIRi"].value
        return None if math.isnan(value) else value

    def _compute_box_accuracy(self, captions: Sequence[Caption]) -> float | None:
        matches = []
        for row, caption in zip(self._rows, captions, strict=True):
            if row.record.has_box_annotations:
                matches += match_caption_boxes(caption, row.record.ground_truth, self._lexicon)
        return 100 * sum(matches) / len(matches) if matches else None

    def _fit_calibrator(self, captions: Sequence[Caption]) -> ConfidenceCalibrator | None:
        pairs = [
            (row, caption)
            for row, caption in zip(self._rows, captions, strict=True)
            if len(row.record.captions) >= _MIN_CALIBRATION_REFERENCES
        ]
        if len(pairs) < _MIN_CALIBRATION_IMAGES or not self._training_rows:
            return None
        if self._ood_detector is None:  # It depends only on the training images, so it is fitted once.
            self._ood_detector = self._fit_ood_detector()
        features = []
        labels = []
        for row, caption in pairs:
            features.append(build_calibration_features(caption, row.read_global_embedding(), self._ood_detector))
            labels.append(is_caption_correct(caption.text, row.record, self._lexicon))
        return ConfidenceCalibrator.fit(self._ood_detector, features, labels)

    def _fit_ood_detector(self) -> MahalanobisOodDetector:
        stride = math.ceil(len(self._training_rows) / _MAX_OOD_FIT_IMAGES)
        embeddings = [row.read_global_embedding() for row in self._training_rows[::stride]]
        return MahalanobisOodDetector.fit(np.array(embeddings))
