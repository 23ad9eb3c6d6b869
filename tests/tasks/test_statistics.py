"""The intervals, against SciPy, scikit-learn, numerical derivatives and simulated truth."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as reference

from benchmarks import statistics_coverage as simulation
from densenet_slim.evaluation import summaries
from densenet_slim.tasks.scoring import statistics
from densenet_slim.tasks.scoring.statistics import Units
from tests.tasks.test_metrics import make_task

seeded = settings(max_examples=12, deadline=None, derandomize=True, database=None)


def summarize(labels, logits, groups=None, **fields):
    scores = make_task(logits.shape[1], labels.ndim == 2, **fields).collect_scores(labels, [logits])
    return summaries.summarize_scores(scores, Units(np.zeros(len(labels)) if groups is None else groups))


@pytest.mark.parametrize("is_grouped", [False, True])
def test_accuracy_and_auroc_intervals_cover_the_truth(is_grouped):
    """2,000 simulations, since the coverage of 500 has a standard error of 1 point."""
    expected, hits = simulation.compute_true_values(), []
    for seed in range(2000):
        random = np.random.default_rng(seed)
        sizes = random.integers(1, 10, 100) if is_grouped else np.ones(400, int)
        labels, groups, margins = simulation.simulate_margins(random, sizes)
        units = Units(groups)
        estimates = statistics.estimate_ranking(margins, labels, units)
        estimates["accuracy"] = statistics.estimate_ratio((margins > 0) == labels, np.ones(len(labels)), units)
        intervals = {name: estimates[name].compute_interval() for name in ("accuracy", "auroc")}
        hits.append([low <= expected[name] <= high for name, (low, high) in intervals.items()])
    assert np.mean(hits, 0) == pytest.approx([0.95, 0.95], abs=0.02)


@pytest.mark.parametrize(("correct", "count"), [(0, 1), (0, 7), (3, 7), (7, 7), (950, 1000)])
def test_a_fraction_of_independent_images_gets_wilsons_interval(correct, count):
    estimate = statistics.estimate_ratio(np.arange(count) < correct, np.ones(count), Units(np.zeros(count)))
    assert estimate.compute_interval() == pytest.approx(stats.binomtest(correct, count).proportion_ci(method="wilson"))


def test_copies_within_a_group_do_not_narrow_an_interval():
    random = np.random.default_rng(0)
    labels, logits = random.integers(0, 3, 300), random.normal(size=(300, 3))
    once, _ = summarize(labels, logits)
    copied, _ = summarize(labels.repeat(9), logits.repeat(9, 0), np.arange(300).repeat(9) + 1)
    for name, interval in once["confidence_intervals"].items():
        assert copied["confidence_intervals"][name] == pytest.approx(interval, abs=2e-3), name


def test_one_group_has_no_interval():
    summary, _ = summarize(np.array([0, 1, 1]), np.eye(2)[[0, 1, 0]], np.ones(3))
    assert not any(summary["confidence_intervals"][name] for name in ("accuracy", "loss", "auroc", "macro_f1"))


@seeded
@given(st.integers(0, 10**6))
def test_ranking_influences_are_the_derivatives_of_scikit_learns_figures(seed):
    random = np.random.default_rng(seed)
    values, labels = random.integers(0, 6, 14) / 5, np.r_[0, 0, 1, 1, random.integers(-1, 2, 10)]
    known, direction = labels >= 0, random.normal(size=14)
    functions = {"auroc": reference.roc_auc_score, "average_precision": reference.average_precision_score}
    for name, estimate in statistics.estimate_ranking(values, labels, Units(np.zeros(14))).items():
        before, after = (
            functions[name](labels[known], values[known], sample_weight=1 + step * direction[known])
            for step in (0, 1e-6)
        )
        factor = (estimate.unit_count / (estimate.unit_count - 1)) ** 0.5
        assert estimate.value == pytest.approx(before)
        assert estimate.influence @ direction / factor == pytest.approx((after - before) / 1e-6, abs=1e-4)


@seeded
@given(st.integers(0, 10**6), st.integers(1, 40), st.booleans())
def test_every_estimate_lies_in_its_interval(seed, count, multi_label):
    random = np.random.default_rng(seed)
    labels = random.integers(-1, 2, (count, 3)) if multi_label else random.integers(0, 3, count)
    logits, groups = random.normal(0, 3, (count, 3)), random.integers(0, 12, count)
    summary, rows = summarize(labels, logits, groups, temperature=1.7)
    for row in [summary, *rows]:
        for name, interval in row["confidence_intervals"].items():
            assert interval is None or interval[0] - 1e-5 <= row[name] <= interval[1] + 1e-5, name


def test_the_interval_of_mean_f1_matches_a_bootstrap():
    random = np.random.default_rng(0)
    labels = random.integers(0, 4, 1500)
    logits = random.normal(size=(1500, 4)) + 1.5 * np.eye(4)[labels]

    def compute_mean_f1(cells):
        matrix = np.bincount(cells, minlength=16).reshape(4, 4)
        return np.mean(2 * matrix.diagonal() / (matrix.sum(0) + matrix.sum(1)))

    samples = random.choice(4 * labels + logits.argmax(1), (2000, 1500))
    expected = np.quantile(list(map(compute_mean_f1, samples)), [0.025, 0.975])
    assert summarize(labels, logits)[0]["confidence_intervals"]["macro_f1"] == pytest.approx(expected, abs=3e-3)


def test_operating_figures_by_hand_at_a_threshold_after_the_temperature():
    probabilities, labels = np.array([0.9, 0.35, 0.25, 0.4, 0.32, 0.1, 0.2]), np.array([0, 0, 0, 1, 1, 1, 1])
    logits = 2 * np.log(np.stack([probabilities, 1 - probabilities], 1))
    summary, _ = summarize(labels, logits, positive_class=0, temperature=2.0, thresholds=(0.3, 0.7))
    assert [summary[name] for name in ("sensitivity", "specificity", "ppv", "npv")] == pytest.approx(
        [2 / 3, 2 / 4, 2 / 4, 2 / 3]
    )
    assert summary["accuracy"] == pytest.approx(4 / 7)
    assert summary["loss"] == pytest.approx(reference.log_loss(labels, 1 - probabilities))
    raw, _ = summarize(labels, logits, positive_class=0, thresholds=(0.09 / 0.58, 0.49 / 0.58))
    for name in ("loss", "calibration_error"):
        assert summary[f"{name}_without_temperature"] == pytest.approx(raw[name]) != summary[name]
