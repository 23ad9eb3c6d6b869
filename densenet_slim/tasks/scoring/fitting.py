"""Fits a temperature and thresholds on validation logits. The trainer calls this module; eval only applies the result.

`logits` is [N, K]. `labels` is class ids [N], or multi-label [N, K] of 1, 0, and -1 for masked.
"""

import dataclasses
import math

import numpy as np

from densenet_slim.inference.postprocessing import DEFAULT_THRESHOLD, compute_probabilities
from densenet_slim.tasks.scoring import metrics

MIN_THRESHOLD_EXAMPLES = 10  # positives, and negatives: a threshold that is fitted on fewer does not generalize
MIN_TEMPERATURE_EXAMPLES = 20
CROSS_FIT_PARTS = 5
_MAX_TEMPERATURE = 20.0
_LOG_TEMPERATURE_PRIOR_STD = 0.5
_CHUNK_SIZE = 1 << 22  # logits per float64 temporary


@dataclasses.dataclass(frozen=True)
class Target:
    """The minimum sensitivity or specificity (at most one, in (0, 1]) that thresholds must reach on validation data.

    `positive_class` is the id of the class that a two-class model detects. A multi-label model ignores it.
    """

    sensitivity: float | None = None
    specificity: float | None = None
    positive_class: int = 1


@dataclasses.dataclass(frozen=True)
class FittedPostprocessing:
    """The values to store in the model card.

    Attributes:
        temperature: The divisor of the logits.
        thresholds: Each class's minimum probability, after the temperature. A two-class model's sum to 1. None for a
            single-label model without a target.
        cross_fitted_thresholds: [CROSS_FIT_PARTS][K], or None with `thresholds`. Row i is fitted without the images of
            part i (`assign_parts`), so that eval can score the validation images without optimism.
        unfitted_classes: The ids of the classes that keep the threshold 0.5 for lack of positives or negatives.
    """

    temperature: float
    thresholds: tuple[float, ...] | None = None
    cross_fitted_thresholds: list[list[float]] | None = None
    unfitted_classes: tuple[int, ...] = ()


def fit_postprocessing(
    logits: np.ndarray, labels: np.ndarray, content_hashes: np.ndarray, group_hashes: np.ndarray, target: Target | None
) -> FittedPostprocessing:
    """Fits the temperature, then the thresholds: for `target`, or else for a multi-label model's highest F1.

    The hashes are those of the N images, as in `Dataset`. `logits` must be finite.

    Raises:
        ValueError: If `target` is given for a single-label model that does not have two classes.
    """
    temperature, is_multi_label = fit_temperature(logits, labels), labels.ndim == 2
    if not is_multi_label and target is None:
        return FittedPostprocessing(temperature)
    probabilities = compute_probabilities(logits / np.float32(temperature), is_multi_label)
    if not is_multi_label and target:
        if logits.shape[1] != 2:
            raise ValueError(f"a target needs a two-class or multi-label model, not {logits.shape[1]} classes")
        probabilities = probabilities[:, [target.positive_class]]
        labels = (labels[:, None] == target.positive_class).astype(np.int8)
    is_fitted = _has_examples(labels, MIN_THRESHOLD_EXAMPLES)
    parts = assign_parts(content_hashes, group_hashes)
    subsets = [parts >= 0, *(parts != part for part in range(CROSS_FIT_PARTS))]
    rows = np.array([fit_thresholds(probabilities[subset], labels[subset], target, 1) for subset in subsets])
    rows = np.where(is_fitted, rows, DEFAULT_THRESHOLD)
    if not is_multi_label and target:
        rows, is_fitted = np.where(np.arange(2) == target.positive_class, rows, 1 - rows), is_fitted.repeat(2)
    unfitted_classes = tuple(np.flatnonzero(~is_fitted).tolist())
    return FittedPostprocessing(temperature, tuple(rows[0].tolist()), rows[1:].tolist(), unfitted_classes)


def assign_parts(content_hashes: np.ndarray, group_hashes: np.ndarray) -> np.ndarray:
    """Returns each image's cross-fitting part, [N]. The images of a group share one."""
    return (np.where(group_hashes != 0, group_hashes, content_hashes) % np.uint64(CROSS_FIT_PARTS)).astype(int)


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the divisor of `logits` with the lowest cross-entropy, or 1 with fewer than MIN_TEMPERATURE_EXAMPLES.

    On a set without errors the plain optimum is 0. As in Platt scaling, each of n labels is therefore taken to be wrong
    with probability 1 / (n + 2). A log-normal prior keeps the result near 1 on small sets. Both vanish as n grows.
    """
    from scipy import optimize, special

    if len(labels) < MIN_TEMPERATURE_EXAMPLES or not (labels >= 0).any():
        return 1.0
    if labels.ndim == 2:  # A sigmoid is the softmax of [0, logit].
        logits, labels = np.stack([np.zeros_like(logits), logits], 2)[labels >= 0], labels[labels >= 0]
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


def fit_thresholds(
    probabilities: np.ndarray, labels: np.ndarray, target: Target | None = None, minimum: int = MIN_THRESHOLD_EXAMPLES
) -> tuple[float, ...]:
    """Returns a threshold for each column of multi-label `labels`: the best that meets `target`, or the best for F1.

    A class with fewer than `minimum` positives or negatives gets 0.5. A class is present where its probability is at
    least the threshold. A threshold is the midpoint of two observed probabilities, so that rounding in another runtime
    does not change these images' predictions.
    """
    pairs = zip(metrics.iterate_unmasked(probabilities, labels), _has_examples(labels, minimum), strict=True)
    return tuple(_fit_threshold(*pair, target) if is_fitted else DEFAULT_THRESHOLD for pair, is_fitted in pairs)


def _has_examples(labels: np.ndarray, minimum: int) -> np.ndarray:
    return np.minimum((labels == 1).sum(0), (labels == 0).sum(0)) >= minimum


def _fit_threshold(true_labels: np.ndarray, scores: np.ndarray, target: Target | None) -> float:
    from sklearn.metrics import roc_curve

    false_rates, true_rates, cutoffs = roc_curve(true_labels, scores, drop_intermediate=False)
    if target and target.sensitivity is not None:
        lowest_false_rate = false_rates[true_rates >= target.sensitivity - 1e-9].min()
        index = np.flatnonzero(false_rates == lowest_false_rate)[-1]
    elif target and target.specificity is not None:
        index = true_rates[1 - false_rates >= target.specificity - 1e-9].argmax()
    else:
        negatives_per_positive = (true_labels == 0).sum() / true_labels.sum()
        index = (true_rates / (1 + true_rates + false_rates * negatives_per_positive)).argmax()  # F1 / 2
    bounds = [1.0, *cutoffs[1:].tolist(), 0.0]  # descending; roc_curve's first cutoff is infinite
    return (bounds[index] + bounds[index + 1]) / 2
