"""The metrics of each class against the rest, and their means over the classes."""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np

from densenet_slim.tasks.scoring import statistics
from densenet_slim.tasks.scoring.statistics import INTERVALS, Estimate, Metrics, Units

_MEANS = {"macro_f1": "f1", "macro_recall": "recall", "auroc": "auroc", "average_precision": "average_precision"}
_POSITIVE_CLASS_METRICS = ("auroc", "average_precision", "sensitivity", "specificity", "ppv", "npv")

# The first entries of a class's row; [N] of 1, 0, and -1 for masked; whether it is predicted; its probabilities.
ClassColumns = tuple[dict[str, Any], np.ndarray, np.ndarray, np.ndarray | None]


def estimate_class_metrics(
    headline: dict[str, Estimate | None],
    classes: Iterable[ClassColumns],
    units: Units,
    positive_class: int | None = None,
) -> Metrics:
    """Returns `headline` with the means over the classes that have positives, and a row for each class.

    The binary metrics of `positive_class` are headline metrics too, in place of any mean of the same name.
    """
    means: dict[str, statistics.MeanAccumulator] = collections.defaultdict(lambda: statistics.MeanAccumulator(units))
    rows, binary = [], {}
    for class_id, (row, labels, is_predicted, scores) in enumerate(classes):
        estimates, summary = _estimate_class(labels, is_predicted, scores, units)
        rows.append({"class_id": class_id, **row, **summary})
        for name, key in (item for item in _MEANS.items() if item[1] in estimates):
            means[name].add_estimate(estimates[key] if estimates["recall"] else None)
        if class_id == positive_class:
            binary = {name: estimates[name] for name in _POSITIVE_CLASS_METRICS}
    return Metrics(headline | {name: each.compute_mean() for name, each in means.items()} | binary, rows)


def _estimate_class(
    labels: np.ndarray, is_predicted: np.ndarray, scores: np.ndarray | None, units: Units
) -> tuple[dict[str, Estimate | None], dict[str, Any]]:
    is_positive, is_negative = labels == 1, labels == 0
    true_positives, false_positives = is_positive & is_predicted, is_negative & is_predicted
    true_negatives, false_negatives = is_negative & ~is_predicted, is_positive & ~is_predicted
    estimates = {
        "precision": statistics.estimate_ratio(true_positives, true_positives | false_positives, units),
        "recall": statistics.estimate_ratio(true_positives, is_positive, units),
        "f1": statistics.estimate_ratio(true_positives, is_positive | false_positives, units),  # as the Jaccard index
    }
    if scores is not None:
        estimates |= {"auroc": None, "average_precision": None} | statistics.estimate_ranking(scores, labels, units)
    estimates["sensitivity"] = estimates["recall"]
    estimates["specificity"] = statistics.estimate_ratio(true_negatives, is_negative, units)
    estimates["ppv"] = estimates["precision"]
    estimates["npv"] = statistics.estimate_ratio(true_negatives, true_negatives | false_negatives, units)
    summary = statistics.summarize_estimates(estimates)
    if jaccard := estimates["f1"]:  # F1 = 2 J / (1 + J), and J is a fraction of images.
        summary["f1"] = 2 * jaccard.value / (1 + jaccard.value)
        summary[INTERVALS]["f1"] = [2 * bound / (1 + bound) for bound in summary[INTERVALS]["f1"] or ()] or None
        estimates["f1"] = Estimate(
            summary["f1"], jaccard.influence * (2 / (1 + jaccard.value) ** 2), jaccard.unit_count
        )
    return estimates, summary
