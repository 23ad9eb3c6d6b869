"""Metrics of predictions against labels. scikit-learn is slow to import, so each function imports what it uses.

Multi-label `probabilities` and `labels` are [N, K]. A label is 1, 0, or -1 for masked.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from densenet_slim.inference.postprocessing import compute_log_probabilities

CALIBRATION_BINS = 15


class Calibration(NamedTuple):
    """For each nonempty probability bin: the mean probability, the observed frequency, and the count."""

    probability: np.ndarray
    frequency: np.ndarray
    size: np.ndarray

    @property
    def error(self) -> float | None:
        """The expected calibration error: the weighted mean of |probability - frequency|."""
        return float(np.average(abs(self.probability - self.frequency), weights=self.size)) if len(self.size) else None


def compute_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the cross-entropy of each label, in the shape of `labels`, with NaN where a label is masked.

    `logits` is [N, K], and `labels` is class ids [N] or multi-label [N, K]. A data set's loss is `compute_defined_mean`
    of the result. Raises UserError if a logit is not finite.
    """
    if labels.ndim == 1:
        return -compute_log_probabilities(logits, multi_label=False)[np.arange(len(labels)), labels]
    log_likelihoods = compute_log_probabilities(np.where(labels == 1, logits, -logits), multi_label=True)
    return np.where(labels >= 0, -log_likelihoods, np.nan)


def compute_mean_auroc(probabilities: np.ndarray, labels: np.ndarray) -> float | None:
    """Returns the mean AUROC of the classes that have positives and negatives, or None if there are none."""
    from sklearn.metrics import roc_auc_score

    return compute_defined_mean(_score_each_class(roc_auc_score, probabilities, labels))


def compute_ranking_metrics(probabilities: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Returns `auroc` and `average_precision`, each [K], with NaN for a class that lacks positives or negatives."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    functions = {"auroc": roc_auc_score, "average_precision": average_precision_score}
    return {name: _score_each_class(function, probabilities, labels) for name, function in functions.items()}


def compute_roc_curve(true_labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the false and the true positive rates for binary `true_labels` [N] and their `probabilities` [N]."""
    from sklearn.metrics import roc_curve

    return roc_curve(true_labels, probabilities)[:2]


def compute_precision_recall_f1(true_labels: np.ndarray, predicted: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Returns precision, recall and F1, [3, len(classes)], for two vectors of class ids. 0 / 0 gives NaN."""
    correct_counts, predicted_counts, true_counts = (
        np.bincount(ids.astype(np.int64), minlength=classes.max(initial=0) + 1)[classes]
        for ids in (true_labels[true_labels == predicted], predicted, true_labels)
    )
    with np.errstate(invalid="ignore"):
        return correct_counts / np.array([predicted_counts, true_counts, (predicted_counts + true_counts) / 2])


def compute_calibration(probabilities: np.ndarray, outcomes: np.ndarray) -> Calibration:
    """Compares `probabilities` [N] with binary `outcomes` [N], in bins of equal width."""
    _, bins, sizes = np.unique(assign_bins(probabilities), return_inverse=True, return_counts=True)
    return Calibration(np.bincount(bins, probabilities) / sizes, np.bincount(bins, outcomes) / sizes, sizes)


def assign_bins(probabilities: np.ndarray) -> np.ndarray:
    """Returns the index of each probability's calibration bin."""
    return np.minimum((probabilities * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)


def compute_defined_mean(values: np.ndarray) -> float | None:
    """Returns the mean of the `values` that are not NaN, or None if there are none."""
    defined = values[~np.isnan(values)]
    return float(defined.mean(dtype=np.float64)) if defined.size else None


def _score_each_class(
    score: Callable[..., float], probabilities: np.ndarray, labels: np.ndarray, default: float = np.nan
) -> np.ndarray:
    """Applies `score` to each class that has positives, negatives and finite probabilities. Others get `default`."""
    pairs = iterate_unmasked(probabilities, labels)
    return np.array([score(y, p) if y.any() and not y.all() and np.isfinite(p).all() else default for y, p in pairs])


def iterate_unmasked(probabilities: np.ndarray, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each class's unmasked labels and their probabilities."""
    for true_labels, scores in zip(np.asarray(labels).T, np.asarray(probabilities).T, strict=True):
        yield true_labels[true_labels >= 0], scores[true_labels >= 0]
