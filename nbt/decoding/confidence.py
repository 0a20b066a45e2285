"""Attaching a calibrated confidence to a caption, and rejecting out-of-distribution images."""

from dataclasses import replace

import numpy as np

from nbt.postprocessing.calibration import CalibrationFeatures, ConfidenceCalibrator, MahalanobisOodDetector
from nbt.results import NO_SCENE_CAPTION, Caption
from nbt.vision.naming.classifier import get_default_classifier

# A correct caption omits minor objects, which also take zero-shot probability, so the coverage understates it.
_COVERAGE_EXPONENT = 0.35
_SUBJECT_EXPONENT = 0.6


def build_calibration_features(
    caption: Caption, global_embedding: np.ndarray, ood_detector: MahalanobisOodDetector
) -> CalibrationFeatures:
    """Return the calibrator's input for `caption`, whose image has `global_embedding` [C]."""
    word_confidences = [word.confidence for word in caption.words]
    detection_scores = [mention.score for mention in caption.mentions]
    return CalibrationFeatures(word_confidences, detection_scores, ood_detector.compute_ood_score(global_embedding))


def attach_confidence(
    caption: Caption, global_embedding: np.ndarray, calibrator: ConfidenceCalibrator, is_constrained: bool
) -> Caption:
    """Return `caption` with its confidence, given the image's `global_embedding` [C].

    A confidence of 0 marks an out-of-distribution image. Its text becomes `NO_SCENE_CAPTION`, unless the request
    `is_constrained`, that is, states what the image contains.
    """
    features = build_calibration_features(caption, global_embedding, calibrator.ood_detector)
    confidence = calibrator.compute_confidence(features)
    if confidence == 0 and not is_constrained:
        caption = replace(
            caption, text=NO_SCENE_CAPTION, template=NO_SCENE_CAPTION, mentions=(), words=(), alternatives=()
        )
    return replace(caption, confidence=round(confidence, 3))


def attach_zero_shot_confidence(
    caption: Caption,
    global_embedding: np.ndarray,
    zero_shot_embedding: np.ndarray,
    calibrator: ConfidenceCalibrator,
    has_subject: bool,
) -> Caption:
    """Return `caption` with its confidence, for an image that also has SigLIP 2's `zero_shot_embedding` [C'].

    That is the calibrator's estimate, capped by the zero-shot probability that the mentions cover the subject.
    An unusual image is not rejected here, so its out-of-distribution score is clipped to the fitted range.
    """
    features = build_calibration_features(caption, global_embedding, calibrator.ood_detector)
    features = features._replace(ood_score=min(features.ood_score, calibrator.ood_threshold))
    labels = (mention.label for mention in caption.mentions)
    coverage = get_default_classifier().compute_coverage(zero_shot_embedding, labels)
    probability = calibrator.predict_probability(features)
    if has_subject:  # The network's word probabilities are low for a noun that it was not trained on, right or wrong.
        probability **= _SUBJECT_EXPONENT
    return replace(caption, confidence=round(min(probability, coverage**_COVERAGE_EXPONENT), 3))
