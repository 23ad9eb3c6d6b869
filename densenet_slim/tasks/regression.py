"""One or several numbers for each image. Labels are float32 [N, targets], with NaN for masked."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from densenet_slim.tasks import label_parsing
from densenet_slim.tasks.base import Batch, Columns, Mistake, ParsedLabels, Row, Scores, Section, Task, check_finite
from densenet_slim.tasks.label_parsing import LabelCells
from densenet_slim.utils.errors import UserError

if TYPE_CHECKING:
    import tensorflow as tf

    from densenet_slim.tasks.scoring.statistics import Estimate, Metrics, Units

_HUBER_DELTA = 0.5  # in standard deviations: the loss of a larger error grows linearly
_AGREEMENT_TOLERANCE = 0.1  # in standard deviations
_STRATUM_COUNT = 4
_MAX_PLOTTED_TARGETS = 6
_METRICS = {"mean_absolute_error": "MAE", "root_mean_squared_error": "RMSE", "r2": "R²"}


@dataclasses.dataclass(frozen=True)
class RegressionTask(Task):
    """A logit is a standardized target. `target_scales` has each target's mean and standard deviation."""

    target_scales: tuple[tuple[float, float], ...] | None = None

    name, title, activation = "regression", "regression", None
    output_nouns = "target (regression)", "targets (regression)"
    label_key, label_dtype, has_classes = "image/class/values", np.float32, False
    selection_metrics = {"mean_absolute_error": -1, "root_mean_squared_error": -1, "r2": 1}
    prediction_fields = ("class_id", "label", "value")
    summary_tags = {"mean_absolute_error": "eval/MAE", "root_mean_squared_error": "eval/RMSE", "r2": "eval/R2"}
    mistakes_title = "Worst errors"
    stored_keys = {**Task.stored_keys, "target_scales": "target_scales"}

    @classmethod
    def parse_cells(cls, cells: LabelCells) -> ParsedLabels:
        values = label_parsing.parse_numbers(cells)
        is_labeled = ~np.isnan(values).all(1)
        masked_count = int(np.isnan(values[is_labeled]).sum())
        messages = [f"{masked_count:,} blank targets are masked."] if masked_count else []
        return ParsedLabels(cls(tuple(cells.columns)), values, is_labeled, messages)

    def format_cells(self, labels: np.ndarray) -> dict[str, list[str]]:
        return dict(zip(self.class_names, np.where(np.isnan(labels), "", labels.astype(str)).T.tolist(), strict=True))

    def describe_labels(self, labels: np.ndarray) -> list[str]:
        ranges = zip(self.class_names, np.fmin.reduce(labels), np.fmax.reduce(labels), strict=True)
        return [f"{name} ({low:g} to {high:g})" for name, low, high in ranges]

    def list_memberships(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The strata are the quartiles of the first target."""
        rows = np.flatnonzero(~np.isnan(labels[:, 0]))
        return rows, np.searchsorted(np.sort(labels[rows, 0]), labels[rows, 0]) * _STRATUM_COUNT // max(len(rows), 1)

    def map_labels(self, labels: np.ndarray, output_ids: np.ndarray, output_count: int) -> np.ndarray:
        mapped = np.full((len(labels), output_count), np.nan, np.float32)
        mapped[:, output_ids] = labels
        return mapped

    def adapt_to_training(self, labels: np.ndarray, initial: Task | None) -> Self:
        if isinstance(initial, RegressionTask) and initial.class_names == self.class_names:
            return dataclasses.replace(self, target_scales=initial.target_scales)
        scales = []
        for name, column in zip(self.class_names, labels.astype(np.float64).T, strict=True):
            if len(np.unique(known := column[~np.isnan(column)])) < 2:
                raise UserError(f"the target {name!r} needs at least two different values in the training data")
            scales.append((float(known.mean()), float(known.std())))
        return dataclasses.replace(self, target_scales=tuple(scales))

    def can_reuse_head(self, initial: Task) -> bool:
        return isinstance(initial, RegressionTask) and initial.target_scales == self.target_scales

    def compute_known_fraction(self, labels: np.ndarray) -> float:
        return float((~np.isnan(labels)).mean())

    def compute_losses(
        self, logits: tf.Tensor, labels: tf.Tensor, smoothing: float = 0, weights: np.ndarray | None = None
    ) -> tf.Tensor:
        import tensorflow as tf

        (scale, shift), is_known = self.output_affine, tf.math.is_finite(labels)
        errors = tf.abs(logits - tf.where(is_known, (labels - shift) / scale, 0.0))
        clipped = tf.minimum(errors, _HUBER_DELTA)
        return tf.reduce_mean(tf.where(is_known, clipped * (errors - clipped / 2) / _HUBER_DELTA, 0.0), 1)

    def encode_targets(self, labels: np.ndarray) -> np.ndarray:
        return self.invert_outputs(labels)

    @property
    def output_affine(self) -> tuple[np.ndarray, np.ndarray]:
        means, deviations = np.array(self.target_scales or [(0, 1)] * len(self.class_names), np.float32).T.copy()
        return deviations, means

    def compute_outputs(self, logits: np.ndarray) -> np.ndarray:
        scale, shift = self.output_affine
        return check_finite(logits) * scale + shift

    def invert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        scale, shift = self.output_affine
        return (outputs - shift) / scale

    def describe_predictions(self, logits: np.ndarray) -> Row:
        empty = {"labels": [], "class_ids": np.zeros(0, np.int64), "probabilities": logits[:, :0]}
        return empty | {"values": self.compute_outputs(logits)}

    def list_predictions(self, logits: np.ndarray, top_k: int | None, is_text: bool = False) -> list[list[Row]]:
        """Every target is listed."""
        return [
            [{"class_id": index, "label": name, "value": row[index]} for index, name in enumerate(self.class_names)]
            for row in self.compute_outputs(logits).tolist()
        ]

    def format_prediction(self, entry: Row) -> str:
        return f"{entry['value']:10.5g}  {entry['label']}"

    def compare_decisions(self, logits: np.ndarray, other_logits: np.ndarray) -> np.ndarray:
        return np.abs(logits - other_logits) <= _AGREEMENT_TOLERANCE

    def reduce_batch(self, batch: Batch, labels: np.ndarray) -> Columns:
        errors = np.abs(batch.logits - self.invert_outputs(labels))
        clipped = np.minimum(errors, _HUBER_DELTA)
        return {"values": self.compute_outputs(batch.logits), "loss": clipped * (errors - clipped / 2) / _HUBER_DELTA}

    def estimate_metrics(self, labels: np.ndarray, per_image: Columns, units: Units) -> Metrics:
        """A metric of the whole set is the mean of the targets' metrics."""
        from densenet_slim.tasks.scoring import statistics

        is_known, rows = ~np.isnan(labels), []
        pairs = zip(labels.T.astype(np.float64), per_image["values"].T, strict=True)
        estimates = [_estimate_errors(truth, predicted, units) for truth, predicted in pairs]
        for index, (name, each) in enumerate(zip(self.class_names, estimates, strict=True)):
            rows.append(
                {"class_id": index, "label": name, "support": int(is_known[:, index].sum())}
                | statistics.summarize_estimates(each)
            )
        headline = {name: statistics.average_estimates([each[name] for each in estimates]) for name in _METRICS}
        headline["loss"] = statistics.estimate_mean_error(np.nansum(per_image["loss"], 1), is_known.sum(1), units)
        return statistics.Metrics(headline, rows)

    def merge_group_labels(self, labels: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A group has the mean of its images' targets."""
        with np.errstate(invalid="ignore"):
            means = np.add.reduceat(np.nan_to_num(labels), starts) / np.add.reduceat(1.0 * ~np.isnan(labels), starts)
        return means.astype(np.float32), np.ones(len(starts), bool)

    def list_warnings(self, results: Row) -> list[str]:
        rows = [row for row in results["classes"] if row["r2"] is not None]
        names = [row["label"] for row in rows if (row["confidence_intervals"]["r2"] or [row["r2"]])[0] <= 0]
        return [f"For {', '.join(names)}, the model does no better than a constant, whose R² is 0."] if names else []

    def iterate_score_rows(self, scores: Scores, names: Sequence[str]) -> Iterator[list[Any]]:
        yield ["path", *(f"{kind}:{name}" for kind in ("value", "true") for name in self.class_names)]
        for name, values, truth in zip(names, scores.per_image["values"].tolist(), scores.labels.tolist(), strict=True):
            yield [name, *values, *(None if math.isnan(value) else value for value in truth)]

    def find_mistakes(self, scores: Scores, limit: int) -> list[Mistake]:
        losses, values = np.nan_to_num(scores.per_image["loss"], nan=0), scores.per_image["values"]
        targets, worst = losses.argmax(1).tolist(), losses.max(1)
        return [
            Mistake(i, targets[i], f"{values[i, targets[i]]:.4g}", f"Labeled {scores.labels[i, targets[i]]:.4g}")
            for i in np.argsort(-worst, kind="stable")[:limit].tolist()
            if worst[i] > 0
        ]

    def list_headline_metrics(self) -> dict[str, str]:
        return {name: title if len(self.class_names) == 1 else f"Mean {title}" for name, title in _METRICS.items()}

    def choose_selection_metric(self, labels: np.ndarray) -> str:
        """With several targets, the loss is the metric that does not depend on their units."""
        return "mean_absolute_error" if len(self.class_names) == 1 else "loss"

    def create_sections(self, scores: Scores, results: Row) -> list[Section]:
        from densenet_slim.tasks.scoring import charts

        shown = [row["class_id"] for row in results["classes"] if row["support"]][:_MAX_PLOTTED_TARGETS]
        columns = scores.labels[:, shown], scores.per_image["values"][:, shown], [self.class_names[i] for i in shown]
        limits = "The lines are the mean difference, and 1.96 standard deviations on each side of it."
        return [
            Section(
                "Predicted against true", "The dotted line is a perfect prediction.", charts.plot_scatter(*columns)
            ),
            Section("Bland-Altman plot", limits, charts.plot_bland_altman(*columns)),
        ]


def _estimate_errors(truth: np.ndarray, predicted: np.ndarray, units: Units) -> dict[str, Estimate | None]:
    from densenet_slim.tasks.scoring import statistics

    is_known, errors = ~np.isnan(truth), np.nan_to_num(predicted - truth)
    deviations = np.nan_to_num(truth - np.nansum(truth) / max(is_known.sum(), 1))
    root = unexplained = None
    if squared := statistics.estimate_mean_error(errors**2, is_known, units):
        value = math.sqrt(squared.value)
        root = dataclasses.replace(squared, value=value, influence=squared.influence / (2 * value or 1))
    if ratio := statistics.estimate_ratio(errors**2, deviations**2, units):
        unexplained = statistics.Estimate(1 - ratio.value, -ratio.influence, ratio.unit_count, "complement")
    return dict(
        zip(_METRICS, (statistics.estimate_mean_error(np.abs(errors), is_known, units), root, unexplained), strict=True)
    )
