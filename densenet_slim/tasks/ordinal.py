"""Ordered grades, such as retinopathy's 0 to 4. They are classes whose names start with their grade."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from densenet_slim.tasks.base import Columns
from densenet_slim.tasks.single_label import SingleLabelTask
from densenet_slim.utils.errors import UserError

if TYPE_CHECKING:
    from densenet_slim.tasks.scoring.statistics import Metrics, Units


@dataclasses.dataclass(frozen=True)
class OrdinalTask(SingleLabelTask):
    """It trains and predicts as a single-label task, and its metrics weigh a mistake by the grades' distance."""

    name, title, output_nouns = "ordinal", "ordinal", ("grade", "grades")
    selection_metrics = {"quadratic_kappa": 1, "mean_absolute_error": -1, **SingleLabelTask.selection_metrics}
    summary_tags = {**SingleLabelTask.summary_tags, "quadratic_kappa": "eval/QuadraticKappa"}

    @classmethod
    def from_class_names(cls, class_names: Sequence[str]) -> Self:
        return super().from_class_names(sorted(class_names, key=_parse_grade))

    def choose_selection_metric(self, labels: np.ndarray) -> str:
        return "quadratic_kappa"

    def estimate_metrics(self, labels: np.ndarray, per_image: Columns, units: Units) -> Metrics:
        from densenet_slim.tasks.scoring import statistics

        grades, metrics = (
            np.array(list(map(_parse_grade, self.class_names))),
            super().estimate_metrics(labels, per_image, units),
        )
        truth, predicted, kappa = grades[labels], grades[per_image["predicted"]], None
        # Kappa is 1 - observed / expected squared distance. The expected one is the mean of these terms.
        offset = truth.mean() - predicted.mean()
        spreads = (truth - truth.mean()) ** 2 + (predicted - predicted.mean()) ** 2
        if ratio := statistics.estimate_ratio(
            (truth - predicted) ** 2, spreads + offset * (2 * (truth - predicted) - offset), units
        ):
            kappa = statistics.Estimate(1 - ratio.value, -ratio.influence, units.count, "complement")
        error = statistics.estimate_mean_error(np.abs(truth - predicted), np.ones(len(labels)), units)
        metrics.headline.update(quadratic_kappa=kappa, mean_absolute_error=error)
        return metrics

    def list_headline_metrics(self) -> dict[str, str]:
        titles = {"quadratic_kappa": "Quadratic kappa", "mean_absolute_error": "MAE, in grades"}
        return titles | {name: title for name, title in super().list_headline_metrics().items() if name != "recall_5"}


def _parse_grade(name: str) -> float:
    if not (match := re.fullmatch(r"(?:[^\W\d]+[\W_]?)??(-?\d+(?:\.\d+)?)(?:\D.*)?", name)):
        raise UserError(
            f"--label_mode=ordinal needs each class's grade in its name, as in 2 or 2_moderate, not {name!r}"
        )
    return float(match[1])
