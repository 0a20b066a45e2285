"""Caption confidence: a logistic regression fitted on validation images, discounted for out-of-distribution images.

C is the width of the image encoder's global embedding.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

_COVARIANCE_RIDGE = 1e-5  # bounds the weight of a direction in which the training embeddings do not vary
_REGRESSION_RIDGE = 0.01
_NEWTON_STEPS = 20
_OOD_QUANTILE = 0.99
_OOD_CUTOFF_RATIO = 1.4  # The confidence is 0 from this multiple of `ood_threshold` on.


class MahalanobisOodDetector(NamedTuple):
    """A Gaussian over the L2-normalized global embeddings of the training images."""

    mean: np.ndarray  # [C]
    whitening: np.ndarray  # [C, C]

    @classmethod
    def fit(cls, embeddings: np.ndarray) -> Self:
        """Fit the Gaussian to `embeddings` [images, C]."""
        directions = _normalize_embeddings(embeddings)
        variances, axes = np.linalg.eigh(np.cov(directions.T, bias=True))
        whitening = axes / np.sqrt(variances.clip(min=0) + _COVARIANCE_RIDGE)
        return cls(directions.mean(0), whitening.astype(np.float32))

    def compute_ood_score(self, embedding: np.ndarray) -> float:
        """Return the out-of-distribution score of `embedding` [C]: its squared Mahalanobis distance."""
        whitened = np.einsum("c,cd->d", _normalize_embeddings(embedding) - self.mean, self.whitening)
        return float(np.square(whitened).sum())


class CalibrationFeatures(NamedTuple):
    """The predictors of a caption's correctness, which need no reference caption."""

    word_probabilities: Sequence[float]
    detection_scores: Sequence[float]  # of the regions that the caption points at
    ood_score: float

    def to_vector(self) -> list[float]:
        """Return the input of the logistic regression. Its order is part of the model file format."""
        word_log_probs = np.log(np.add(self.word_probabilities, 1e-3))
        detection_log_errors = np.log(1.001 - np.array(self.detection_scores))
        return [
            1,  # the intercept
            word_log_probs.mean(),
            word_log_probs.min(),
            detection_log_errors.max() if self.detection_scores else 0,
            0 if self.detection_scores else 1,
            len(self.detection_scores),
            np.log1p(self.ood_score),
        ]


class ConfidenceCalibrator(NamedTuple):
    """Estimates the probability that a caption is correct."""

    ood_detector: MahalanobisOodDetector
    weights: np.ndarray  # of the logistic regression on `CalibrationFeatures.to_vector`
    ood_threshold: float  # the 99th percentile of the validation images' out-of-distribution scores

    @classmethod
    def fit(
        cls, ood_detector: MahalanobisOodDetector, features: Sequence[CalibrationFeatures], is_correct: Sequence[bool]
    ) -> Self:
        """Fit a ridge logistic regression of `is_correct` on the validation captions' `features` by Newton's method."""
        inputs = np.array([caption_features.to_vector() for caption_features in features], float)
        targets = np.array(is_correct)
        weights = np.zeros(inputs.shape[1])
        ridge = _REGRESSION_RIDGE * np.eye(inputs.shape[1])
        for _ in range(_NEWTON_STEPS):
            probabilities = _compute_sigmoid(inputs @ weights)
            hessian = inputs.T * (probabilities * (1 - probabilities)) @ inputs + ridge
            gradient = inputs.T @ (targets - probabilities) - ridge @ weights
            weights += np.linalg.solve(hessian, gradient)
        ood_scores = [caption_features.ood_score for caption_features in features]
        return cls(ood_detector, weights, float(np.quantile(ood_scores, _OOD_QUANTILE)))

    def compute_confidence(self, features: CalibrationFeatures) -> float:
        """Return the estimated probability that the caption with `features` is correct.

        The regression has no data beyond `ood_threshold`, so its estimate is scaled linearly to 0 as `ood_score` rises
        from `ood_threshold` to `_OOD_CUTOFF_RATIO * ood_threshold`.
        """
        ood_ratio = features.ood_score / max(self.ood_threshold, 1e-6)
        discount = np.clip((_OOD_CUTOFF_RATIO - ood_ratio) / (_OOD_CUTOFF_RATIO - 1), 0, 1)
        return self.predict_probability(features) * float(discount)

    def predict_probability(self, features: CalibrationFeatures) -> float:
        """Return the regression's estimate alone, without the out-of-distribution discount."""
        return float(_compute_sigmoid(self.weights @ features.to_vector()))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return float32 arrays by their names in a model file."""
        arrays = {
            "mean": self.ood_detector.mean,
            "whitening": self.ood_detector.whitening,
            "weights": self.weights,
            "usual": np.array([self.ood_threshold]),
        }
        return {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `to_arrays`."""
        ood_detector = MahalanobisOodDetector(arrays["mean"], arrays["whitening"])
        return cls(ood_detector, arrays["weights"], float(arrays["usual"][0]))


def _normalize_embeddings(embeddings: np.ndarray) -> np.ndarray:
    """Scale `embeddings` [..., C] to unit length, in float32."""
    vectors = embeddings.astype(np.float32)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-6))


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the logistic function of `logits`, in a form that cannot overflow."""
    return np.asarray((1 + np.tanh(logits / 2)) / 2)
