"""Estimates with 95% confidence intervals, by the infinitesimal jackknife over independent units.

A unit is a group of images, or an image without a group. A figure's influence is its derivative with respect to the
weight of each unit. The sum of the squared influences estimates the variance that resampling the units would give,
in one pass and without random numbers. docs/statistics.md describes the method.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import special

CALIBRATION_BINS = 15
INTERVALS = "confidence_intervals"
_CHUNK_ROWS = 1024
_MIN_DEGREES_OF_FREEDOM = 10  # or one mistake in a large set would give the t quantile of a single observation
_QUANTILE = 0.975
_NORMAL_QUANTILE = float(special.ndtri(_QUANTILE))
Interval = list[float]  # [low, high]


class Units:
    """Assigns N images to units. Images with the same nonzero value in `group_ids` [N] share a unit."""

    def __init__(self, group_ids: np.ndarray) -> None:
        has_group = group_ids != 0
        groups, group_indices = np.unique(group_ids[has_group], return_inverse=True)
        self.count = len(groups) + int((~has_group).sum())
        self.is_grouped = self.count < len(group_ids)
        self.indices = np.arange(len(group_ids))
        if self.is_grouped:
            self.indices[has_group], self.indices[~has_group] = group_indices, np.arange(len(groups), self.count)

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum of `values` [N] over each unit, float64 [count]."""
        return np.bincount(self.indices, values, self.count) if self.is_grouped else np.asarray(values, np.float64)

    def count_units(self, mask: np.ndarray) -> int:
        """Returns the number of units that have an image in `mask`, bool [N]."""
        return int(np.count_nonzero(np.bincount(self.indices[mask]) if self.is_grouped else mask))


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A figure and its sampling error.

    Attributes:
        value: The figure.
        influence: [units], with the small-sample factor included.
        unit_count: The number of units that determine the figure's precision.
        kind: 'binomial' for a fraction of independent images, 'fraction' for another figure in [0, 1], 'loss' for a
            positive mean, 'complement' for 1 less a positive ratio, and 'error' for the calibration error.
        max_size: A ratio's denominator, which bounds its effective sample size.
        extra_variance: Variance that `influence` cannot show, from classes whose figure is exactly 0 or 1.
        max_bias: The most by which noise raises the expected `value`.
    """

    value: float
    influence: np.ndarray
    unit_count: int
    kind: Literal["binomial", "fraction", "loss", "complement", "error"] = "fraction"
    max_size: float = math.inf
    extra_variance: float = 0.0
    max_bias: float = 0.0

    @property
    def variance(self) -> float:
        return _sum_squares(self.influence) + self.extra_variance

    def compute_interval(self) -> Interval | None:
        """Returns the 95% interval, or None if one unit determines the figure."""
        if self.kind == "binomial":
            return _compute_wilson_interval(self.value, self.unit_count, _NORMAL_QUANTILE)
        if self.unit_count < 2:
            return None
        variance, quantile = self.variance, _compute_t_quantile(self.influence, self.unit_count)
        margin = quantile * math.sqrt(variance)
        if self.kind == "error":
            return [max(self.value - self.max_bias - margin, 0.0), min(self.value + margin, 1.0)]
        if self.kind == "loss":  # symmetric on the log scale, since losses are skewed
            factor = math.exp(margin / self.value) if self.value else 1.0
            return [self.value / factor, self.value * factor]
        if self.kind == "complement":
            factor = math.exp(min(margin / (1 - self.value), 50)) if self.value < 1 else 1.0
            return [1 - (1 - self.value) * factor, 1 - (1 - self.value) / factor]
        if variance < 1e-24 or not 0 < self.value < 1:  # The units agree, so each counts as one observation.
            return _compute_wilson_interval(self.value, self.unit_count, _NORMAL_QUANTILE)
        size = min(self.value * (1 - self.value) / variance, self.max_size)
        return _compute_wilson_interval(self.value, size, quantile)


class Metrics(NamedTuple):
    """The metrics of a whole set by their names in metrics.json, with None for undefined, and a row for each output."""

    headline: dict[str, Estimate | None]
    class_rows: list[dict[str, Any]]


def summarize_estimates(estimates: Mapping[str, Estimate | None]) -> dict[str, Any]:
    """Returns each estimate's value by name, and under INTERVALS each one's interval."""
    intervals = {name: each and each.compute_interval() for name, each in estimates.items()}
    return {name: each and each.value for name, each in estimates.items()} | {INTERVALS: intervals}


def average_estimates(estimates: Sequence[Estimate | None]) -> Estimate | None:
    """Returns the mean of those `estimates` that are defined, which are of one unbounded kind."""
    if not (defined := [each for each in estimates if each]):
        return None
    value, influence = np.mean([each.value for each in defined]), np.mean([each.influence for each in defined], 0)
    return Estimate(float(value), influence, max(each.unit_count for each in defined), defined[0].kind)


class MeanAccumulator:
    """Averages the estimates of several classes, and keeps one influence vector for all of them."""

    def __init__(self, units: Units) -> None:
        self._influence, self._extra_variance = np.zeros(units.count), 0.0
        self._values: list[float] = []
        self._unit_count = 0

    def add_estimate(self, estimate: Estimate | None) -> None:
        if estimate is None:
            return
        self._values.append(estimate.value)
        self._influence += estimate.influence
        self._unit_count += estimate.unit_count
        if estimate.value in (0, 1) or estimate.unit_count < 2:  # the variance of Jeffreys's posterior
            mean = (estimate.value * estimate.unit_count + 0.5) / (estimate.unit_count + 1)
            self._extra_variance += mean * (1 - mean) / (estimate.unit_count + 2)

    def compute_mean(self) -> Estimate | None:
        """Returns the estimate of the mean, or None if nothing was added."""
        if not (count := len(self._values)):
            return None
        unit_count, extra_variance = min(self._unit_count, len(self._influence)), self._extra_variance / count**2
        return Estimate(sum(self._values) / count, self._influence / count, unit_count, extra_variance=extra_variance)


def estimate_ratio(numerators: np.ndarray, denominators: np.ndarray, units: Units) -> Estimate | None:
    """Estimates sum(`numerators`) / sum(`denominators`), both [N]. Returns None if the denominators sum to 0."""
    unit_numerators, unit_denominators = units.sum_values(numerators), units.sum_values(denominators)
    if not (total := float(unit_denominators.sum())):
        return None
    value, unit_count = float(unit_numerators.sum()) / total, int(np.count_nonzero(unit_denominators > 0))
    influence = (unit_numerators - value * unit_denominators) * (_compute_small_sample_factor(unit_count) / total)
    return Estimate(value, influence, unit_count, "binomial" if unit_count == total else "fraction", total)


def estimate_mean_error(errors: np.ndarray, counts: np.ndarray, units: Units) -> Estimate | None:
    """`estimate_ratio` for non-negative `errors`, which have no upper bound."""
    estimate = estimate_ratio(errors, counts, units)
    return estimate and dataclasses.replace(estimate, kind="loss")


def estimate_ranking(scores: np.ndarray, labels: np.ndarray, units: Units) -> dict[str, Estimate]:
    """Estimates `auroc` and `average_precision` from `scores` [N] and `labels` [N] of 1, 0, and -1 for masked.

    The result is empty without both positives and negatives. The AUROC's influence is DeLong's.
    """
    is_positive, is_negative = labels == 1, labels == 0
    positives, negative_count = np.sort(scores[is_positive]), int(is_negative.sum())
    if not (positive_count := len(positives)) or not negative_count:
        return {}
    # The number of positives whose score is at most each image's, and below it.
    at_most = np.searchsorted(positives, scores, "right")
    tie_starts = np.concatenate([[0], np.searchsorted(positives, positives, "left")])
    below = np.where(positives[at_most - 1] == scores, tie_starts[at_most], at_most)
    # The number of negatives whose score is below each positive's, and at most it.
    lower, lower_or_tied = (
        np.bincount(ranks[is_negative], minlength=positive_count + 1).cumsum()[:-1] for ranks in (at_most, below)
    )
    positive_ranks = at_most[is_positive] - 1

    placements = (lower + lower_or_tied) / (2 * negative_count)
    auroc = float(placements.mean())
    auroc_influence = (1 - auroc - (at_most + below) / (2 * positive_count)) * is_negative / negative_count
    auroc_influence[is_positive] = (placements[positive_ranks] - auroc) / positive_count

    true_counts = positive_count - tie_starts[1:]
    predicted_counts = true_counts + negative_count - lower
    precisions = true_counts / predicted_counts
    losses = np.concatenate([[0], (precisions / predicted_counts).cumsum()])
    gains = ((1 - precisions) / predicted_counts).cumsum() + precisions - precisions.mean()
    precision_influence = -losses[at_most] * is_negative
    precision_influence[is_positive] = gains[positive_ranks]

    unit_count = min(units.count_units(is_positive), units.count_units(is_negative))
    factor = _compute_small_sample_factor(unit_count)
    return {
        "auroc": Estimate(auroc, units.sum_values(auroc_influence) * factor, unit_count),
        "average_precision": Estimate(
            float(precisions.mean()), units.sum_values(precision_influence) * (factor / positive_count), unit_count
        ),
    }


def estimate_calibration_error(probabilities: np.ndarray, outcomes: np.ndarray, units: Units) -> Estimate | None:
    """Estimates the expected calibration error. Both arrays are [N, M], and an outcome is 1, 0, or -1 for masked."""
    residuals, counts = np.zeros((len(outcomes), CALIBRATION_BINS)), (outcomes >= 0).sum(1)
    for start in range(0, len(outcomes), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        chunk, known = residuals[rows], outcomes[rows] >= 0
        cells = assign_bins(probabilities[rows]) + np.arange(len(chunk))[:, None] * CALIBRATION_BINS
        weights = (probabilities[rows] - outcomes[rows]) * known
        chunk[:] = np.bincount(cells.ravel(), weights.ravel(), chunk.size).reshape(chunk.shape)
    if not (estimate := estimate_ratio(residuals @ np.sign(residuals.sum(0)), counts, units)):
        return None
    gaps = (estimate_ratio(column, counts, units) for column in residuals.T)
    # The absolute value of a bin's gap exceeds the true one most if that is 0: by the mean of a half-normal.
    max_bias = math.sqrt(2 / math.pi) * sum(math.sqrt(_sum_squares(gap.influence)) for gap in gaps if gap)
    return dataclasses.replace(estimate, kind="error", max_bias=max_bias)


def assign_bins(probabilities: np.ndarray) -> np.ndarray:
    """Returns the index of each probability's calibration bin."""
    return np.minimum((probabilities * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)


def compute_difference_interval(baseline: Estimate, other: Estimate) -> Interval | None:
    """Returns the 95% interval of `other` minus `baseline`, which share their units, or None for a single unit."""
    if (unit_count := min(baseline.unit_count, other.unit_count)) < 2:
        return None
    difference, influence = other.value - baseline.value, other.influence - baseline.influence
    # Like Agresti and Min, adds half a disagreement each way, so that two models that agree still get an interval.
    size = baseline.max_size if math.isfinite(baseline.max_size) else unit_count
    variance = _sum_squares(influence) + (0 if baseline.kind == "loss" else 1 / (size + 2) ** 2)
    margin = _compute_t_quantile(influence, unit_count) * math.sqrt(variance)
    limit = math.inf if baseline.kind in ("loss", "complement") else 1.0
    return [max(difference - margin - other.max_bias, -limit), min(difference + margin + baseline.max_bias, limit)]


def _compute_wilson_interval(value: float, size: float, quantile: float) -> Interval:
    weight = quantile**2 / size
    center, margin = value + weight / 2, math.sqrt(max(weight * value * (1 - value), 0) + weight**2 / 4)
    low, high = (center - margin) / (1 + weight), (center + margin) / (1 + weight)
    return [max(min(low, value), 0.0), min(max(high, value), 1.0)]


def _compute_t_quantile(influence: np.ndarray, unit_count: int) -> float:
    """The degrees of freedom are Satterthwaite's, which are few if a few units make up most of the variance."""
    squares = np.square(influence)
    degrees = max(float(squares.sum()) ** 2 / (_sum_squares(squares) or 1), _MIN_DEGREES_OF_FREEDOM)
    return float(special.stdtrit(min(degrees, unit_count - 1), _QUANTILE))


def _compute_small_sample_factor(unit_count: int) -> float:
    return math.sqrt(unit_count / max(unit_count - 1, 1))


def _sum_squares(values: np.ndarray) -> float:
    return float(np.einsum("i,i", values, values))  # np.dot would wake BLAS's threads for each class
