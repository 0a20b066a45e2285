import numpy as np
import pytest

from nbt.metrics.base import (
    Metric,
    average_metrics,
    build_ratio_metric,
    compute_confidence_interval,
    compute_p_value,
    sample_bootstrap,
)


def sample_means(values):
    return sample_bootstrap([build_ratio_metric(values)])[0]


def test_confidence_interval_of_mean_spans_two_standard_errors():
    values = np.random.default_rng(1).normal(size=400)
    standard_error = values.std() / 20
    expected = (values.mean() - 1.96 * standard_error, values.mean() + 1.96 * standard_error)
    assert compute_confidence_interval(sample_means(values)) == pytest.approx(expected, abs=0.25 * standard_error)


def test_p_value_detects_only_consistent_differences():
    values = np.random.default_rng(1).normal(size=100)
    baseline = sample_means(values)
    assert compute_p_value(sample_means(values + 0.01) - baseline) == pytest.approx(2 / 1001)
    assert compute_p_value(sample_means(values[::-1]) - baseline) > 0.8
    assert compute_p_value(baseline - baseline) == 1


def test_average_metrics_skips_empty_subset():
    metric = build_ratio_metric([10, 20, 60, 1000])
    average = average_metrics([metric.select_images(mask) for mask in ([1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0])])
    assert average.value == (15 + 40) / 2
    assert average.image_count == 3


def test_sample_bootstrap_centers_biased_metric():
    class_coverage = Metric(np.eye(50), lambda totals: (totals > 0).mean(-1), biased=True)
    low, high = compute_confidence_interval(sample_bootstrap([class_coverage])[0])
    assert low < class_coverage.value == 1 < high
