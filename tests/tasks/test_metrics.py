"""The metrics, against values worked out by hand and against plain definitions."""

import tracemalloc
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

from densenet_slim import tasks
from densenet_slim.evaluation import summaries
from densenet_slim.tasks.scoring import fitting
from densenet_slim.tasks.scoring.statistics import Units
from densenet_slim.utils.errors import UserError

seeded = settings(max_examples=20, deadline=None, derandomize=True, database=None)


def make_task(count, multi_label=False, **fields):
    return tasks.create_task([f"c{k}" for k in range(count)], "multi" if multi_label else None, **fields)


def score(task, labels, batches):
    """Returns the metrics of the whole set, each class's row, and the mistakes."""
    scores = task.collect_scores(labels, batches)
    summary, rows = summaries.summarize_scores(scores, Units(np.zeros(len(labels))))
    return types.SimpleNamespace(summary=summary, rows=rows, mistakes=task.find_mistakes(scores, 5))


def fit_thresholds(probabilities, labels, **target):
    return fitting.cross_fit_thresholds(probabilities, labels, np.zeros(len(labels), np.uint64), **target)[0]


def to_logits(probabilities):
    return np.log(np.array(probabilities) / (1 - np.array(probabilities)))


def test_single_label_metrics_by_hand():
    probabilities = [[0.7, 0.2, 0.1], [0.1, 0.85, 0.05], [0.05, 0.85, 0.1], [0.3, 0.45, 0.25]]
    actual = score(make_task(3), np.array([0, 0, 1, 1]), [np.log(probabilities)])
    expected = {
        "accuracy": 0.75,
        "recall_5": 1,
        "loss": -np.log([0.7, 0.1, 0.85, 0.45]).mean(),
        "calibration_error": (0.3 + 2 * 0.35 + 0.55) / 4,
        "macro_f1": (2 / 3 + 0.8) / 2,
        "macro_recall": 0.75,
    }
    assert {name: actual.summary[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    first, _, unseen = actual.rows
    assert (first["support"], first["precision"], first["recall"], first["auroc"]) == (2, 1, 0.5, 0.75)
    assert (unseen["support"], unseen["precision"], unseen["recall"], unseen["auroc"]) == (0, None, None, None)
    assert actual.mistakes == [(1, 1, "85.0%", "Labeled c0")]


def test_multi_label_metrics_by_hand():
    probabilities = [[0.9, 0.6, 0.5], [0.4, 0.7, 0.5], [0.35, 0.99, 0.5], [0.1, 0.2, 0.5]]
    labels = np.array([[1, 1, -1], [0, 1, -1], [1, -1, -1], [0, 1, -1]], np.int8)
    actual = score(make_task(3, multi_label=True, thresholds=(0.3, 0.5, 0.5)), labels, [to_logits(probabilities)])
    first, one_valued, masked = actual.rows
    assert [first[name] for name in ("auroc", "average_precision", "precision", "recall")] == pytest.approx(
        [0.75, 5 / 6, 2 / 3, 1]
    )
    assert (one_valued["auroc"], one_valued["false_negatives"], masked["f1"]) == (None, 1, None)
    assert (actual.summary["accuracy"], actual.summary["auroc"]) == (5 / 7, 0.75)
    assert [mistake[:2] for mistake in actual.mistakes] == [(3, 1), (1, 0)]


def test_labels_that_are_all_masked_give_no_metrics():
    actual = score(make_task(2, multi_label=True), np.full((3, 2), -1, np.int8), [np.ones((3, 2))])
    assert {actual.summary[name] for name in actual.summary["confidence_intervals"]} == {None}


def test_ties_go_to_the_lower_class_and_cannot_inflate_recall():
    actual = score(make_task(8), np.arange(8), [np.zeros((8, 8))])
    assert (actual.summary["accuracy"], actual.summary["recall_5"]) == (1 / 8, 5 / 8)


def test_logits_that_are_not_finite_are_refused():
    with pytest.raises(UserError, match="NaN or infinity"):
        score(make_task(2), np.array([0]), [np.array([[np.nan, 0]])])


@seeded
@given(st.integers(0, 10**6), st.integers(20, 90))
def test_thresholds_give_the_best_f1(seed, count):
    random = np.random.default_rng(seed)
    probabilities, labels = random.integers(0, 9, (count, 3)) / 8, random.integers(-1, 2, (count, 3))
    for threshold, column, true_labels in zip(
        fit_thresholds(probabilities, labels), probabilities.T, labels.T, strict=True
    ):
        column, true_labels = column[true_labels >= 0], true_labels[true_labels >= 0]
        if np.bincount(true_labels, minlength=2).min() < 10:
            assert threshold == 0.5
            continue
        f1 = [
            2 * true_labels[column >= cutoff].sum() / (true_labels.sum() + (column >= cutoff).sum())
            for cutoff in (threshold, *column)
        ]
        assert f1[0] == pytest.approx(max(f1))


@seeded
@given(st.integers(0, 10**6), st.integers(1, 30))
def test_auroc_is_the_fraction_of_pairs_in_order(seed, count):
    random = np.random.default_rng(seed)
    probabilities, labels = random.integers(0, 9, count) / 8, random.integers(-1, 2, count)
    gaps = probabilities[labels == 1, None] - probabilities[labels == 0]
    expected = pytest.approx((np.sign(gaps).mean() + 1) / 2) if gaps.size else None
    assert score(make_task(1, True), labels[:, None], [probabilities[:, None]]).summary["auroc"] == expected


@seeded
@given(st.integers(0, 10**6))
def test_predictions_for_masked_labels_change_no_metric(seed):
    random = np.random.default_rng(seed)
    logits, labels = random.normal(size=(12, 3)), random.integers(-1, 2, (12, 3))
    one, other = (
        score(make_task(3, multi_label=True), labels, [values]) for values in (logits, np.where(labels < 0, 9, logits))
    )
    assert (one.summary, one.rows, one.mistakes) == (
        other.summary,
        other.rows,
        other.mistakes,
    )


def test_many_classes_are_scored_without_keeping_the_logits():
    logits = np.random.default_rng(0).standard_normal((100, 1000), np.float32)
    tracemalloc.start()
    actual = make_task(1000).collect_scores(np.tile(logits.argmax(1), 100), (logits for _ in range(100)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (actual.per_image["rank"] == 1).all()
    assert peak < 100 * logits.nbytes / 5


def test_too_few_positives_keep_the_default_threshold():
    labels = (np.arange(100)[:, None] < [2, 9, 10]).astype(np.int8)
    assert fit_thresholds(np.where(labels, 0.02, 0.01), labels) == pytest.approx((0.5, 0.5, 0.015))


def test_the_multi_label_loss_is_the_mean_over_unmasked_labels():
    logits, labels = to_logits([[0.9, 0.6], [0.4, 0.7]]), np.array([[1, -1], [0, 1]], np.int8)
    expected = pytest.approx(-np.log([0.9, 0.6, 0.7]).mean())
    assert score(make_task(2, multi_label=True), labels, [logits]).summary["loss"] == expected


@pytest.mark.parametrize("image_count", [1, 6, 200])
def test_precision_recall_and_f1_equal_those_of_scikit_learn(image_count):
    true_labels, predicted = np.random.default_rng(image_count).integers(0, 6, (2, image_count))
    classes = np.array([0, 2, 3, 7])
    expected = precision_recall_fscore_support(true_labels, predicted, labels=classes, zero_division=np.nan)[:3]
    rows = score(make_task(8), true_labels, [np.eye(8)[predicted]]).rows
    np.testing.assert_allclose(
        np.array([[rows[k][key] for k in classes] for key in ("precision", "recall", "f1")], float), expected
    )
