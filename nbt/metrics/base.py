"""The representation of a metric, and bootstrap statistics on it.

A metric is a matrix of additive per-image statistics and a formula over their column totals. A subset or a bootstrap
resample of the images is then one matrix product.

Shapes: I images, K statistics per image.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

BOOTSTRAP_SAMPLE_COUNT = 1000

_BOOTSTRAP_BATCH_SIZE = 100
_BOOTSTRAP_SEED = 0


@dataclass(frozen=True)
class Metric:
    stats: np.ndarray  # [I, K]; a row of zeros is an image that does not contribute.
    formula: Callable[[np.ndarray], np.ndarray]  # Totals [..., K] to scores [...]; NaN where undefined.
    image_mask: np.ndarray | None = None  # bool [I]: the images that the metric covers; None for all.
    biased: bool = False  # Whether resampling lowers it, as for a mean over classes when rare classes drop out.

    @property
    def image_count(self) -> int:
        return int(self.get_image_mask().sum())

    @property
    def value(self) -> float:
        return float(self.compute_weighted(np.ones(len(self.stats))))

    def get_image_mask(self) -> np.ndarray:
        """Return bool [I]: the images that the metric covers."""
        return np.ones(len(self.stats), bool) if self.image_mask is None else self.image_mask

    def compute_weighted(self, weights: np.ndarray) -> np.ndarray:
        """Return the scores [...] with each image counted `weights` [..., I] times."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.formula(weights @ self.stats)

    def select_images(self, mask: ArrayLike) -> "Metric":
        """Return the same metric over the images where `mask`, bool [I], is true."""
        image_mask = np.asarray(mask, bool) & self.get_image_mask()
        return replace(self, stats=np.where(image_mask[:, None], self.stats, 0), image_mask=image_mask)


def build_ratio_metric(numerators: ArrayLike, denominators: ArrayLike = 1, scale: float = 1) -> Metric:
    """Return `scale * sum(numerators) / sum(denominators)`, both [I]. By default this is the mean over images."""
    stats = np.column_stack(np.broadcast_arrays(numerators, denominators)).astype(float)
    return Metric(stats, lambda totals: scale * totals[..., 0] / totals[..., 1])


def build_accuracy_metric(hits: Sequence[Sequence[bool]]) -> Metric:
    """Return the percentage of true values in `hits`, which has any number of them for each image."""
    return build_ratio_metric(list(map(sum, hits)), list(map(len, hits)), scale=100)


def average_metrics(metrics: Sequence[Metric]) -> Metric:
    """Return the mean of those `metrics` that are defined. All must have the same K."""

    def compute_mean(totals: np.ndarray) -> np.ndarray:
        totals_by_metric = np.split(totals, len(metrics), axis=-1)
        values = np.array([metric.formula(own) for metric, own in zip(metrics, totals_by_metric, strict=True)])
        return np.nansum(values, 0) / np.isfinite(values).sum(0)

    stats = np.hstack([metric.stats for metric in metrics])
    image_mask = np.any([metric.get_image_mask() for metric in metrics], 0)
    return Metric(stats, compute_mean, image_mask)


def sample_bootstrap(metrics: Sequence[Metric]) -> np.ndarray:
    """Return each metric's value on each resample, [len(metrics), BOOTSTRAP_SAMPLE_COUNT].

    The resamples depend only on I, so the values of two systems on the same images are paired. The values of a biased
    metric are shifted to center on its score.
    """
    batches = []
    for weights in _generate_resample_weights(len(metrics[0].stats)):
        batches.append([metric.compute_weighted(weights) for metric in metrics])
    samples = np.hstack(batches)
    for row, metric in zip(samples, metrics, strict=True):
        if metric.biased and np.isfinite(row).any():
            row += metric.value - np.nanmean(row)
    return samples


def compute_confidence_interval(samples: np.ndarray) -> tuple[float, float]:
    """Return the 95% percentile interval of the finite `samples`."""
    low, high = np.percentile(samples[np.isfinite(samples)], [2.5, 97.5])
    return float(low), float(high)


def compute_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value of a paired bootstrap test, from two systems' resampled `differences`."""
    tail_count = int(min((differences <= 0).sum(), (differences >= 0).sum()))
    sample_count = int(np.isfinite(differences).sum())
    return min(1.0, 2 * (tail_count + 1) / (sample_count + 1))


def _generate_resample_weights(image_count: int) -> Iterator[np.ndarray]:
    """Yield batches [_BOOTSTRAP_BATCH_SIZE, I] of the number of times that each resample draws each image."""
    rng = np.random.default_rng(_BOOTSTRAP_SEED)
    for _ in range(BOOTSTRAP_SAMPLE_COUNT // _BOOTSTRAP_BATCH_SIZE):
        weights = np.empty((_BOOTSTRAP_BATCH_SIZE, image_count))
        for row in weights:
            row[:] = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
        yield weights
