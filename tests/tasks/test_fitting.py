"""The temperature and the thresholds that the trainer fits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from densenet_slim.tasks.base import Target
from tests.tasks.test_metrics import fit_thresholds, make_task


def fit_temperature(logits, labels):
    task = make_task(logits.shape[1], labels.ndim == 2)
    return task.calibrate(logits, labels, np.arange(len(labels), dtype=np.uint64), None).temperature


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("temperature", [0.5, 2.5])
def test_the_true_temperature_is_recovered(multi_label, temperature):
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (4000, 5))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    if multi_label:
        labels = np.where(random.random(logits.shape) < 0.3, -1, logits + random.logistic(size=logits.shape) > 0)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.05)


@pytest.mark.parametrize("count", [20, 50, 1000])
def test_a_set_without_errors_does_not_give_certainty(count):
    labels = np.arange(count) % 2
    temperature = fit_temperature(3 * np.eye(2)[labels], labels)
    assert special.expit(3) <= special.expit(3 / temperature) <= (count + 1) / (count + 2)


def test_tiny_masked_or_constant_sets_keep_the_temperature():
    assert fit_temperature(np.eye(2), np.arange(2)) == 1
    assert fit_temperature(np.ones((30, 2)), np.full((30, 2), -1)) == 1
    assert fit_temperature(np.zeros((30, 2)), np.arange(30) % 2) == pytest.approx(1, abs=1e-3)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 10**6), st.sampled_from([0.5, 0.9, 1.0]), st.sampled_from(["sensitivity", "specificity"]))
def test_a_threshold_meets_its_target_and_no_other_that_does_is_better(seed, minimum, name):
    random = np.random.default_rng(seed)
    labels = np.arange(60) % 2
    values = (random.integers(1, 12, 60) + 4 * labels) / 16
    (threshold,) = fit_thresholds(values[:, None], labels[:, None], **{name: minimum})

    def compute_rates(cutoff):
        rates = np.mean(values[labels == 1] >= cutoff), np.mean(values[labels == 0] < cutoff)
        return rates if name == "sensitivity" else rates[::-1]

    feasible = [rates for rates in map(compute_rates, [*values, 1]) if rates[0] >= minimum]
    assert compute_rates(threshold) == max(feasible, key=lambda rates: rates[::-1])


def test_cross_fitted_thresholds_ignore_their_own_part():
    random = np.random.default_rng(0)
    logits, hashes = random.normal(size=(200, 2)), np.arange(1, 201, dtype=np.uint64)
    labels, groups = (logits + random.gumbel(size=(200, 2))).argmax(1), hashes // np.uint64(4) + np.uint64(1)
    fitted = make_task(2, positive_class=0).calibrate(logits, labels, groups, Target(sensitivity=0.9))
    probabilities = special.softmax(logits / fitted.temperature, 1)[:, :1]
    assert sum(fitted.thresholds) == pytest.approx(1)
    assert 0.9 <= np.mean(probabilities[labels == 0] >= fitted.thresholds[0]) < 0.95
    for part, thresholds in enumerate(fitted.cross_fitted_thresholds):
        rows = groups % 5 != part
        expected = fit_thresholds(probabilities[rows], 1 - labels[rows, None], sensitivity=0.9)
        assert thresholds[0] == pytest.approx(expected[0], abs=1e-6)
