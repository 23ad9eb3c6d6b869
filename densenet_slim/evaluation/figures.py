"""Estimates every figure of an evaluation, with its interval, from the per-image columns of `Scores`."""

import collections
import dataclasses
from collections.abc import Iterator

import numpy as np

from densenet_slim.tasks.scoring import statistics
from densenet_slim.tasks.scoring.statistics import Estimate, Interval, Units

RECALL_AT = 5
OPERATING_FIGURES = ("sensitivity", "specificity", "ppv", "npv")
CLASS_MEANS = {"macro_f1": "f1", "macro_recall": "recall", "auroc": "auroc", "average_precision": "average_precision"}
RAW_SUFFIX = "_without_temperature"
Columns = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Figures:
    """The figures of one set of predictions. A figure that is undefined is absent.

    Attributes:
        headline: The estimates for the whole set, by their names in metrics.json.
        class_values: Each class's figures.
        class_intervals: Their intervals.
    """

    headline: dict[str, Estimate]
    class_values: list[dict[str, float]]
    class_intervals: list[dict[str, Interval | None]]

    def compute_intervals(self) -> dict[str, Interval | None]:
        """Returns the interval of each headline figure."""
        return {name: estimate.compute_interval() for name, estimate in self.headline.items()}


def estimate_figures(
    labels: np.ndarray, per_image: Columns, units: Units, class_count: int, positive_class: int | None
) -> Figures:
    """Returns the figures for `labels`, class ids [N] or multi-label [N, K], and the columns `per_image`.

    The OPERATING_FIGURES of `positive_class`, if it is given, are also headline figures.
    """
    headline = _estimate_overall(labels, per_image, units)
    means: dict[str, statistics.MeanAccumulator] = collections.defaultdict(lambda: statistics.MeanAccumulator(units))
    class_values, class_intervals = [], []
    for class_id, (true_labels, is_predicted, scores) in enumerate(_iterate_classes(labels, per_image, class_count)):
        estimates, intervals = _estimate_class(true_labels, is_predicted, scores, units)
        class_values.append({name: estimate.value for name, estimate in estimates.items()})
        class_intervals.append(intervals)
        for name, key in CLASS_MEANS.items():
            if key in estimates and "recall" in estimates:  # The means are over the classes that have positives.
                means[name].add_estimate(estimates[key])
        if class_id == positive_class:
            headline |= {name: estimates.get(name) for name in OPERATING_FIGURES}
    headline |= {name: accumulator.compute_mean() for name, accumulator in means.items()}
    return Figures({name: each for name, each in headline.items() if each}, class_values, class_intervals)


def _estimate_overall(labels: np.ndarray, per_image: Columns, units: Units) -> dict[str, Estimate | None]:
    if labels.ndim == 1:
        counts, outcomes = np.ones(len(labels)), (per_image["rank"] == 1).astype(np.int8)[:, None]
        accuracy, recall, key = (outcomes[:, 0], counts), (per_image["rank"] <= RECALL_AT, counts), "confidence"
    else:
        counts, outcomes, key = (labels >= 0).sum(1), labels, "probabilities"
        accuracy = (per_image["present"] == labels).sum(1), counts
        recall = per_image["top_positives"], (labels == 1).sum(1)
    estimates = {
        "accuracy": statistics.estimate_ratio(*accuracy, units),
        "recall_5": statistics.estimate_ratio(*recall, units),
    }
    for suffix in ("", RAW_SUFFIX):
        losses = np.nansum(per_image["loss" + suffix].reshape(len(labels), -1), 1)
        loss = statistics.estimate_ratio(losses, counts, units)
        estimates["loss" + suffix] = loss and dataclasses.replace(loss, kind="loss")
        probabilities = per_image[key + suffix].reshape(outcomes.shape)
        estimates["calibration_error" + suffix] = statistics.estimate_calibration_error(probabilities, outcomes, units)
    return estimates


def _iterate_classes(
    labels: np.ndarray, per_image: Columns, class_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
    """Yields each class's labels against the rest, whether it is predicted, and its probabilities if they are kept."""
    probabilities = per_image["probabilities"]
    for class_id in range(class_count):
        scores = probabilities[:, class_id].copy() if probabilities.size else None
        if labels.ndim == 1:
            yield (labels == class_id).astype(np.int8), per_image["predicted"] == class_id, scores
        else:
            yield labels[:, class_id].copy(), per_image["present"][:, class_id].copy(), scores


def _estimate_class(
    labels: np.ndarray, is_predicted: np.ndarray, scores: np.ndarray | None, units: Units
) -> tuple[dict[str, Estimate], dict[str, Interval | None]]:
    is_positive, is_negative = labels == 1, labels == 0
    true_positives, false_positives = is_positive & is_predicted, is_negative & is_predicted
    true_negatives, false_negatives = is_negative & ~is_predicted, is_positive & ~is_predicted
    ratios = {
        "precision": (true_positives, true_positives | false_positives),
        "recall": (true_positives, is_positive),
        "f1": (true_positives, is_positive | false_positives),  # the Jaccard index J, until it is converted below
        "specificity": (true_negatives, is_negative),
        "npv": (true_negatives, true_negatives | false_negatives),
    }
    estimates = {name: each for name, pair in ratios.items() if (each := statistics.estimate_ratio(*pair, units))}
    if scores is not None:
        estimates |= statistics.estimate_ranking(scores, labels, units)
    intervals = {name: estimate.compute_interval() for name, estimate in estimates.items()}
    if jaccard := estimates.get("f1"):  # F1 = 2 J / (1 + J), and J is a fraction of images.
        intervals["f1"] = [2 * bound / (1 + bound) for bound in intervals["f1"] or ()] or None
        influence = jaccard.influence * (2 / (1 + jaccard.value) ** 2)
        estimates["f1"] = Estimate(2 * jaccard.value / (1 + jaccard.value), influence, jaccard.unit_count)
    for name, key in (("sensitivity", "recall"), ("ppv", "precision")):
        if key in estimates:
            estimates[name], intervals[name] = estimates[key], intervals[key]
    return estimates, intervals
