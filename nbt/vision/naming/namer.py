"""`RegionNamer`: turns closed-set detections into open-vocabulary ones. Shapes: N detections, K nouns."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nbt.io.images import LoadedImage
from nbt.structures import MIN_IOU, Detections, ImageEmbedding, compute_box_iou
from nbt.text.nouns import OBJECT_ROOT
from nbt.vision.detectors.base import sort_detections
from nbt.vision.detectors.owlvit import OwlVitDetector
from nbt.vision.naming.classifier import Subject, ZeroShotClassifier, compute_softmax
from nbt.vision.naming.pooling import MaskedAttentionPooling
from nbt.vision.scores import compute_log_odds, convert_to_score

_PERSON = "person"
_ANIMAL = "animal"

_MIN_VERIFIED_SCORE = 0.3  # Weaker detections keep their scores.
_MAX_VERIFIED_COUNT = 24
# The logistic regression of a label's presence on COCO validation images: the intercept, and the coefficients of the
# detection's logit and of the label's log-probability for the region and for the image.
_VERIFICATION_WEIGHTS = np.array([0.76, 0.61, 0.17, 0.09])
_MIN_PROBABILITY = 1e-5

_CONFIDENT_SCORE = 0.8
_MIN_SALIENCE = 0.25
# A subject that people outweigh, such as a musician's cello, needs this probability and logit instead.
_MIN_SECONDARY_PROBABILITY = 0.5
_MIN_SECONDARY_LOGIT = -4.0
_MIN_COMPETING_SALIENCE = 0.7  # beside an object whose label has this probability for its region:
_MIN_CONFIRMING_PROBABILITY = 0.05
_MIN_FINE_GRAINED_FRACTION = 0.9  # of its category's probability for a region, for a hyponym to replace the category
_MAX_CONTRADICTED_RATIO = 0.05  # of a region's probabilities for its label and for the subject
_CONTRADICTED_SCORE = 0.1  # under any model's threshold, but still available to steering

_MAX_SUBJECT_BOXES = 5
_MAX_BOX_LOGIT_GAP = 0.9  # between the score of the subject's best box and that of a further one
_MAX_SUBJECT_BOX_IOU = 0.15


class _VerifiedDetections(NamedTuple):
    detections: Detections
    noun_probabilities: np.ndarray  # [N, K], for each region
    label_probabilities: np.ndarray  # [N], of each region's label and its hyponyms


class RegionNamer:
    """Rescores detections by their zero-shot probabilities, and adds the image's subject if they lack it.

    Args:
        categories: The labels of the closed-set detector.
        noun_detector: Locates a subject. It runs only for an image whose subject has no detection.
    """

    def __init__(
        self,
        categories: Collection[str],
        classifier: ZeroShotClassifier,
        pooling: MaskedAttentionPooling,
        noun_detector: OwlVitDetector,
    ) -> None:
        self._taxonomy = classifier.taxonomy
        self._category_masks = {category: self._taxonomy.get_subtree_mask(category) for category in categories}
        self._classifier = classifier
        self._pooling = pooling
        self._noun_detector = noun_detector

    def name_regions(self, image: LoadedImage, embedding: ImageEmbedding, detections: Detections) -> Detections:
        """Return the open-vocabulary detections, by descending score.

        Args:
            embedding: SigLIP 2's embedding of `image`.
            detections: The closed-set detections, by descending score.
        """
        image_logits = self._classifier.compute_logits(embedding.global_embedding)
        verified_count = min(int((detections.scores >= _MIN_VERIFIED_SCORE).sum()), _MAX_VERIFIED_COUNT)
        verified_indices, weak_indices = np.split(np.arange(len(detections)), [verified_count])
        verified = self._verify_detections(detections.select_indices(verified_indices), embedding, image_logits)

        named = verified.detections
        subject = self._classifier.find_subject(image_logits)
        if subject is not None and _is_prominent(subject):
            named = self._add_subject(subject, verified, image)
        return sort_detections(Detections.concatenate([named, detections.select_indices(weak_indices)]))

    def _verify_detections(
        self, detections: Detections, embedding: ImageEmbedding, image_logits: np.ndarray
    ) -> _VerifiedDetections:
        label_masks = np.array([self._category_masks[label] for label in detections.labels], bool)
        label_masks = label_masks.reshape(len(detections), len(image_logits))
        region_embeddings = self._pooling.pool_regions(embedding, detections.xyxy)
        noun_probabilities = compute_softmax(self._classifier.compute_logits(region_embeddings))
        label_probabilities = (noun_probabilities * label_masks).sum(1)
        features = [
            np.ones(len(detections)),
            compute_log_odds(detections.scores),
            np.log(label_probabilities + _MIN_PROBABILITY),
            np.log(label_masks @ compute_softmax(image_logits) + _MIN_PROBABILITY),
        ]
        scores = convert_to_score(_VERIFICATION_WEIGHTS @ np.array(features))
        # The evidence is for a label's presence, so it must not promote a duplicate or a partial box of that label.
        is_best = np.array([detections.labels.index(label) == i for i, label in enumerate(detections.labels)], bool)
        scores = np.where(is_best, scores, np.minimum(scores, detections.scores))
        return _VerifiedDetections(replace(detections, scores=scores), noun_probabilities, label_probabilities)

    def _add_subject(self, subject: Subject, verified: _VerifiedDetections, image: LoadedImage) -> Detections:
        detections = verified.detections
        confident_labels = set(detections.select_indices(np.flatnonzero(detections.scores >= _CONFIDENT_SCORE)).labels)
        subject_probabilities = verified.noun_probabilities @ self._taxonomy.get_subtree_mask(subject.noun)  # [N]

        category = self._taxonomy.find_category(subject.noun, self._category_masks)
        if category in confident_labels:
            is_subject = subject_probabilities >= _MIN_FINE_GRAINED_FRACTION * verified.label_probabilities
            labels = tuple(
                subject.noun if label == category and is_match else label
                for label, is_match in zip(detections.labels, is_subject, strict=True)
            )
            return replace(detections, labels=labels)
        if self._is_redundant(subject.noun, confident_labels) or _is_incidental(subject, verified):
            return detections

        subject_boxes = self._locate_subject(subject, image)
        if not len(subject_boxes):
            return detections
        max_ratios = self._compute_contradiction_ratios(detections, subject.noun, subject_boxes)
        is_contradicted = verified.label_probabilities < max_ratios * subject_probabilities
        scores = np.where(is_contradicted, np.minimum(detections.scores, _CONTRADICTED_SCORE), detections.scores)
        return Detections.concatenate([subject_boxes, replace(detections, scores=scores)])

    def _is_redundant(self, noun: str, confident_labels: set[str]) -> bool:
        """Return whether `noun` is a hypernym of a confident label, or a top-level noun beside a confident object."""
        if self._taxonomy.nouns[noun].hypernym == OBJECT_ROOT:
            return bool(confident_labels - {_PERSON})
        return any(noun in self._taxonomy.list_ancestors(label) for label in confident_labels)

    def _locate_subject(self, subject: Subject, image: LoadedImage) -> Detections:
        """Return the distinct best boxes of `subject`. The classifier scores the first, and the rest score lower."""
        candidates = self._noun_detector.locate_label(image, subject.noun)
        logits = compute_log_odds(candidates.scores)
        logit_gaps = logits[:1] - logits
        overlaps = compute_box_iou(candidates.xyxy, candidates.xyxy)
        kept: list[int] = []
        for index in np.flatnonzero(logit_gaps <= _MAX_BOX_LOGIT_GAP).tolist():
            if len(kept) < _MAX_SUBJECT_BOXES and not (overlaps[index, kept] > _MAX_SUBJECT_BOX_IOU).any():
                kept.append(index)
        scores = convert_to_score(compute_log_odds(subject.probability) - logit_gaps[kept])
        return replace(candidates.select_indices(kept), scores=scores)

    def _compute_contradiction_ratios(self, detections: Detections, noun: str, subject_boxes: Detections) -> np.ndarray:
        """Return, for each detection, the ratio [N] of label to subject probability below which its label is wrong.

        A detection can be the subject if it overlaps one of `subject_boxes` or shares the top-level group of `noun`,
        and most likely is if both hold. A person can only be an animal.
        """
        group = self._taxonomy.list_ancestors(noun)[-1]
        is_overlapping = (compute_box_iou(detections.xyxy, subject_boxes.xyxy) > MIN_IOU).any(1)
        is_same_group = np.array([group in self._taxonomy.list_ancestors(label) for label in detections.labels], bool)
        is_exempt = np.array([label == _PERSON and group != _ANIMAL for label in detections.labels], bool)
        conditions = [is_exempt, is_overlapping & is_same_group, is_overlapping | is_same_group]
        return np.select(conditions, [0, 1, _MAX_CONTRADICTED_RATIO], 0)


def _is_incidental(subject: Subject, verified: _VerifiedDetections) -> bool:
    """Return whether `subject` is too weak to take precedence over a confirmed object other than a person."""
    detections = verified.detections
    is_confirmed = (detections.scores >= _CONFIDENT_SCORE) & (
        verified.label_probabilities >= _MIN_CONFIRMING_PROBABILITY
    )
    confirmed_labels = set(detections.select_indices(np.flatnonzero(is_confirmed)).labels)
    return subject.salience < _MIN_COMPETING_SALIENCE and bool(confirmed_labels - {_PERSON})


def _is_prominent(subject: Subject) -> bool:
    if subject.salience >= _MIN_SALIENCE:
        return True
    return subject.probability >= _MIN_SECONDARY_PROBABILITY and subject.logit >= _MIN_SECONDARY_LOGIT
