"""Fits a temperature and thresholds on validation data."""

import math

import numpy as np

DEFAULT_THRESHOLD = 0.5
MIN_THRESHOLD_EXAMPLES = 10  # positives, and negatives: a threshold that is fitted on fewer does not generalize
MIN_TEMPERATURE_EXAMPLES = 20
CROSS_FIT_PARTS = 5
_MAX_TEMPERATURE = 20.0
_LOG_TEMPERATURE_PRIOR_STD = 0.5
_CHUNK_SIZE = 1 << 22  # logits per float64 temporary


def get_unit_hashes(content_hashes: np.ndarray, group_hashes: np.ndarray) -> np.ndarray:
    """Returns the hash of each image's group, or else of its pixels."""
    return np.where(group_hashes != 0, group_hashes, content_hashes)


def assign_parts(unit_hashes: np.ndarray) -> np.ndarray:
    """Returns each image's cross-fitting part, [N]."""
    return (unit_hashes % np.uint64(CROSS_FIT_PARTS)).astype(int)


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the divisor of `logits` with the lowest cross-entropy, or 1 with fewer than MIN_TEMPERATURE_EXAMPLES.

    On a set without errors the plain optimum is 0. As in Platt scaling, each of n labels is therefore taken to be wrong
    with probability 1 / (n + 2). A log-normal prior keeps the result near 1 on small sets. Both vanish as n grows.
    """
    from scipy import optimize, special

    if len(labels) < MIN_TEMPERATURE_EXAMPLES:
        return 1.0
    true_logits = logits[np.arange(len(labels)), labels].astype(np.float64)
    other_logits = (logits.sum(1, dtype=np.float64) - true_logits) / max(logits.shape[1] - 1, 1)
    target_sum = true_logits.sum() + (other_logits - true_logits).sum() / (len(labels) + 2)
    chunks = np.array_split(logits, -(-logits.size // _CHUNK_SIZE))

    def compute_objective(log_temperature: float) -> float:
        scale = np.float64(math.exp(-log_temperature))
        loss = sum(special.logsumexp(chunk * scale, axis=1).sum() for chunk in chunks) - target_sum * scale
        return float(loss) + (log_temperature / _LOG_TEMPERATURE_PRIOR_STD) ** 2 / 2

    limit = math.log(_MAX_TEMPERATURE)
    return math.exp(optimize.minimize_scalar(compute_objective, bounds=(-limit, limit), options={"xatol": 1e-4}).x)


def cross_fit_thresholds(
    probabilities: np.ndarray,
    labels: np.ndarray,
    unit_hashes: np.ndarray,
    sensitivity: float | None = None,
    specificity: float | None = None,
) -> np.ndarray:
    """Returns thresholds [1 + CROSS_FIT_PARTS, classes]: fitted on all images, and then without each part.

    A threshold is the best that reaches `sensitivity` or `specificity`, or else the best for F1. It is the midpoint of
    two observed probabilities, so that another runtime's rounding does not change these images' predictions. A class
    that lacks `has_examples` gets DEFAULT_THRESHOLD. `labels` is [N, classes] of 1, 0, and -1 for masked.
    """
    parts, rows = assign_parts(unit_hashes), np.full((1 + CROSS_FIT_PARTS, labels.shape[1]), DEFAULT_THRESHOLD)
    for class_id in np.flatnonzero(has_examples(labels)):
        for row, omitted_part in enumerate(range(-1, CROSS_FIT_PARTS)):
            is_used = (parts != omitted_part) & (labels[:, class_id] >= 0)
            if len(np.unique(truth := labels[is_used, class_id])) == 2:
                rows[row, class_id] = fit_threshold(truth, probabilities[is_used, class_id], sensitivity, specificity)
    return rows


def has_examples(labels: np.ndarray) -> np.ndarray:
    """Returns whether each column of `labels` has MIN_THRESHOLD_EXAMPLES positives, and as many negatives."""
    return np.minimum((labels == 1).sum(0), (labels == 0).sum(0)) >= MIN_THRESHOLD_EXAMPLES


def fit_threshold(
    true_labels: np.ndarray, scores: np.ndarray, sensitivity: float | None = None, specificity: float | None = None
) -> float:
    """Returns one threshold of `cross_fit_thresholds`, for binary `true_labels` [N] and their `scores`."""
    from sklearn.metrics import roc_curve

    false_rates, true_rates, cutoffs = roc_curve(true_labels, scores, drop_intermediate=False)
    if sensitivity is not None:
        lowest_false_rate = false_rates[true_rates >= sensitivity - 1e-9].min()
        index = np.flatnonzero(false_rates == lowest_false_rate)[-1]
    elif specificity is not None:
        index = true_rates[1 - false_rates >= specificity - 1e-9].argmax()
    else:
        negatives_per_positive = (true_labels == 0).sum() / true_labels.sum()
        index = (true_rates / (1 + true_rates + false_rates * negatives_per_positive)).argmax()  # F1 / 2
    bounds = [1.0, *cutoffs[1:].tolist(), 0.0]  # descending; roc_curve's first cutoff is infinite
    return (bounds[index] + bounds[index + 1]) / 2
