"""Converting ranked hypotheses to a `Caption`: text, spans, boxes, word confidences and alternatives."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbt.decoding.constraints import RegionConstraint, SearchSpace
from nbt.decoding.detokenization import decode_words
from nbt.decoding.hypotheses import DecodedStep, Hypothesis
from nbt.decoding.step import NO_REGION
from nbt.results import Alternative, Box, Caption, Mention, Region, Span, Word
from nbt.structures import ImageFeatures
from nbt.text.tokenization import detokenize_words
from nbt.text.vocabulary import Vocabulary

_MIN_EXTRA_BOX_SCORE = 0.9  # The pointer did not select a plural's other boxes, so they need a high detector score.
_MIN_RUNNER_UP_PROB = 0.005


def build_caption(
    hypotheses: Sequence[Hypothesis], features: ImageFeatures, space: SearchSpace, vocabulary: Vocabulary
) -> Caption:
    """Return the caption of the first of `hypotheses`. If there are several, all of them become its alternatives.

    Args:
        hypotheses: At least one hypothesis, by descending score.
        features: The image, for its name, size and detections.
        space: The search space to which the hypotheses' region indices refer.
        vocabulary: The vocabulary that defines the hypotheses' tokens.
    """
    builder = _CaptionBuilder(features, space, vocabulary)
    captions = [builder.convert_hypothesis(hypothesis) for hypothesis in hypotheses]
    alternatives = _build_alternatives(captions, hypotheses) if len(hypotheses) > 1 else ()
    return replace(captions[0], alternatives=alternatives, regions=_build_regions(features))


class _CaptionBuilder:
    """Converts the hypotheses of one request."""

    def __init__(self, features: ImageFeatures, space: SearchSpace, vocabulary: Vocabulary) -> None:
        self._features = features
        self._regions = space.regions
        self._vocabulary = vocabulary
        self._constraints_by_region: dict[int, RegionConstraint] = {}
        for constraint in space.constraints:
            if constraint.count is not None:
                self._constraints_by_region |= dict.fromkeys(constraint.region_indices, constraint)

    def convert_hypothesis(self, hypothesis: Hypothesis) -> Caption:
        """Return the caption of `hypothesis`, without alternatives, regions and confidence."""
        token_texts = decode_words(self._vocabulary, hypothesis.tokens, self._get_object_counts(hypothesis))
        text, spans = detokenize_words(token_texts)
        used_regions = {step.region for step in hypothesis.steps}

        words = []
        mentions = []
        template_texts = []
        for step, token_text, span in zip(hypothesis.steps, token_texts, spans, strict=True):
            word = self._build_word(step, text, span)
            words.append(word)
            if step.region == NO_REGION:
                template_texts.append(token_text)
            else:
                mentions.append(self._build_mention(step, word, used_regions))
                template_texts.append(f"<{mentions[-1].label}>")
        template, _ = detokenize_words(template_texts)

        features = self._features
        return Caption(features.name, features.width, features.height, text, template, tuple(mentions), tuple(words))

    def _get_object_counts(self, hypothesis: Hypothesis) -> dict[int, int]:
        """Return the object count for each position whose slot has a constraint with a count."""
        counts = {}
        for position, step in enumerate(hypothesis.steps):
            constraint = self._constraints_by_region.get(step.region)
            if constraint is not None and constraint.count is not None:
                counts[position] = constraint.count
        return counts

    def _build_word(self, step: DecodedStep, text: str, span: Span) -> Word:
        return Word(
            text=text[slice(*span)],
            span=span,
            confidence=round(step.confidence, 3),
            pointer=round(1 - step.sentinel_prob, 3),
            runners_up=() if step.region == NO_REGION else self._build_runners_up(step),
        )

    def _build_runners_up(self, step: DecodedStep) -> tuple[tuple[str, float], ...]:
        """Return a slot's other probable names, each with the confidence that the slot would have with it."""
        is_plural = self._vocabulary.get_token(step.token).plural
        names = self._vocabulary.plurals if is_plural else self._vocabulary.names
        selected_prob = step.name_probs[0]
        scale = step.confidence / selected_prob if selected_prob else 0
        return tuple(
            (names[name_id], round(name_prob * scale, 3))
            for name_id, name_prob in zip(step.name_ids[1:], step.name_probs[1:], strict=True)
            if name_prob >= _MIN_RUNNER_UP_PROB
        )

    def _build_mention(self, step: DecodedStep, word: Word, used_regions: set[int]) -> Mention:
        is_plural = self._vocabulary.get_token(step.token).plural
        extra_regions = self._find_extra_regions(step.region, used_regions) if is_plural else []
        boxes = self._regions.xyxy[[step.region, *extra_regions]]
        return Mention(
            text=word.text,
            span=word.span,
            label=self._vocabulary.get_category(self._regions.labels[step.region]),
            plural=is_plural,
            score=round(float(self._regions.scores[step.region]), 3),
            boxes=tuple(_convert_to_pixels(box, self._features) for box in boxes),
        )

    def _find_extra_regions(self, region: int, used_regions: set[int]) -> list[int]:
        """Return the other regions of a plural slot: those of its constraint, or confident unused ones of its label."""
        if region in self._constraints_by_region:
            return [index for index in self._constraints_by_region[region].region_indices if index != region]
        labels = self._regions.labels
        confident_indices = np.flatnonzero(self._regions.scores >= _MIN_EXTRA_BOX_SCORE).tolist()
        return [index for index in confident_indices if labels[index] == labels[region] and index not in used_regions]


def _build_alternatives(captions: Sequence[Caption], hypotheses: Sequence[Hypothesis]) -> tuple[Alternative, ...]:
    """Return `captions` as alternatives, whose probabilities are the softmax of the scores of `hypotheses`."""
    weights = [math.exp(hypothesis.score - hypotheses[0].score) for hypothesis in hypotheses]
    total_weight = sum(weights)
    return tuple(
        Alternative(caption.text, caption.template, caption.mentions, round(weight / total_weight, 4))
        for caption, weight in zip(captions, weights, strict=True)
    )


def _build_regions(features: ImageFeatures) -> tuple[Region, ...]:
    detections = features.detections
    rows = zip(detections.labels, detections.scores.tolist(), detections.xyxy, strict=True)
    return tuple(
        Region(number, label, round(score, 3), _convert_to_pixels(box, features))
        for number, (label, score, box) in enumerate(rows, start=1)
    )


def _convert_to_pixels(box: np.ndarray, features: ImageFeatures) -> Box:
    """Convert `box` [4] from fractions of the image's size to pixels, rounded to one decimal."""
    x1, y1, x2, y2 = box.tolist()
    width, height = features.width, features.height
    return round(x1 * width, 1), round(y1 * height, 1), round(x2 * width, 1), round(y2 * height, 1)
