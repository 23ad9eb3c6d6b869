"""Any number of labels for each image. Labels are int8 [N, classes] of 1, 0, and -1 for masked."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from densenet_slim.tasks import label_parsing
from densenet_slim.tasks.base import (
    RAW_SUFFIX,
    Batch,
    Columns,
    Mistake,
    OnnxOutputs,
    ParsedLabels,
    Row,
    Scores,
    Section,
    Target,
    Task,
    check_finite,
)
from densenet_slim.tasks.classification import (
    MIN_PROBABILITY,
    RECALL_AT,
    TEXT_TOP_K,
    ClassificationTask,
    is_chance_level,
    list_names,
    rank_classes,
    to_rows,
)
from densenet_slim.tasks.label_parsing import MASKED, LabelCells
from densenet_slim.tasks.scoring import fitting
from densenet_slim.utils.errors import InapplicableSettingError

if TYPE_CHECKING:
    import tensorflow as tf

    from densenet_slim.tasks.scoring.statistics import Metrics, Units

_MAX_CURVES = 10


@dataclasses.dataclass(frozen=True)
class MultiLabelTask(ClassificationTask):
    """With `is_exhaustive`, the data lists each image's labels, so that any label that it never names is negative."""

    is_exhaustive: bool = False

    name, title, activation = "multi", "multi-label", "sigmoid"
    output_nouns = "label (multi-label)", "labels (multi-label)"
    label_key, label_dtype = "image/class/multi_label", np.int8
    selection_metrics = {"auroc": 1, "average_precision": 1}
    prediction_fields = ("class_id", "label", "probability", "present")
    summary_tags = {"accuracy": "eval/Accuracy", "recall_5": "eval/Recall_5"}
    summary_tags = {**summary_tags, "auroc": "eval/AUROC", "average_precision": "eval/AveragePrecision"}
    stored_keys = {**Task.stored_keys, "is_exhaustive": "is_exhaustive"}

    @classmethod
    def parse_cells(cls, cells: LabelCells) -> ParsedLabels:
        if cells.class_names:
            raise InapplicableSettingError(
                "label_mode", f"--label_mode=multi needs a table; {cells.path} has class directories"
            )
        names, values, messages, is_list = label_parsing.parse_label_sets(cells)
        if not is_list:
            label_parsing.check_negatives(cells, values)
        return ParsedLabels(cls(tuple(names), is_exhaustive=is_list), values, np.ones(len(values), bool), messages)

    def format_cells(self, labels: np.ndarray) -> dict[str, list[str]]:
        if self.is_exhaustive and not any("|" in name for name in self.class_names):
            return {"labels": ["|".join(list_names(self.class_names, np.flatnonzero(row))) for row in labels]}
        return dict(zip(self.class_names, np.array(["0", "1", ""])[labels.T].tolist(), strict=True))

    def list_memberships(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, class_ids = np.nonzero(labels == 1)
        return rows, class_ids

    def name_labels(self, labels: np.ndarray) -> list[tuple[str, ...]]:
        return [tuple(list_names(self.class_names, np.flatnonzero(row == 1))) for row in labels]

    def list_choices(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def describe_choice(self, decision: int, option: int) -> tuple[str, str]:
        return "add" if option else "remove", self.class_names[decision]

    def merge_labels(self, first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
        return np.maximum(first, second) if self.is_exhaustive else None

    def has_conflict(self, labels: np.ndarray) -> bool:
        return bool(((labels == 1).any(0) & (labels == 0).any(0)).any())

    def map_labels(self, labels: np.ndarray, output_ids: np.ndarray, output_count: int) -> np.ndarray:
        mapped = np.full((len(labels), output_count), 0 if self.is_exhaustive else MASKED, np.int8)
        mapped[:, output_ids] = labels
        return mapped

    def get_indicators(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def compute_class_weights(self, labels: np.ndarray) -> np.ndarray:
        """Returns [2, classes], for negatives and for positives."""
        counts = np.stack([(labels == 0).sum(0), (labels == 1).sum(0)])
        weights = counts.sum(0) / np.maximum((counts > 0).sum(0) * counts, 1)
        return np.where(counts, weights, 1).astype(np.float32)

    def compute_known_fraction(self, labels: np.ndarray) -> float:
        return float((labels != MASKED).mean())

    def compute_losses(
        self, logits: tf.Tensor, labels: tf.Tensor, smoothing: float = 0, weights: np.ndarray | None = None
    ) -> tf.Tensor:
        import tensorflow as tf

        targets = tf.cast(labels == 1, tf.float32) * (1 - smoothing) + smoothing / 2
        losses = tf.nn.softplus(logits) - targets * logits
        if weights is not None:
            losses *= tf.where(labels == 1, weights[1], weights[0])
        return tf.reduce_mean(tf.where(labels >= 0, losses, 0.0), 1)

    def encode_targets(self, labels: np.ndarray) -> np.ndarray:
        return np.where(labels == MASKED, np.nan, labels)

    def calibrate(self, logits: np.ndarray, labels: np.ndarray, unit_hashes: np.ndarray, target: Target | None) -> Self:
        is_known = labels != MASKED  # A sigmoid is the softmax of [0, logit].
        temperature = fitting.fit_temperature(np.stack([0 * logits, logits], 2)[is_known], labels[is_known])
        task = dataclasses.replace(
            self, temperature=temperature if len(labels) >= fitting.MIN_TEMPERATURE_EXAMPLES else 1.0
        )
        rows = fitting.cross_fit_thresholds(task.compute_outputs(logits), labels, unit_hashes, *target or ())
        return dataclasses.replace(task, thresholds=to_rows(rows)[0], cross_fitted_thresholds=to_rows(rows[1:]))

    def compute_log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return -np.logaddexp(0, -check_finite(logits))

    def invert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        probabilities = np.clip(outputs, MIN_PROBABILITY, 1 - np.finfo(float).eps)
        return np.log(probabilities / (1 - probabilities))

    def _find_present(self, logits: np.ndarray) -> np.ndarray:
        return self.compute_outputs(logits) >= self.get_thresholds()

    def describe_predictions(self, logits: np.ndarray) -> Row:
        present = self._find_present(logits)
        names = [list_names(self.class_names, np.flatnonzero(row)) for row in present]
        return super().describe_predictions(logits) | {"present": present, "present_labels": names}

    def build_onnx_decisions(self, add_op: Callable[..., str], logits: str, predictions: str) -> OnnxOutputs:
        present = add_op("GreaterOrEqual", predictions, self.get_thresholds().astype(np.float32))
        names = add_op("Compress", np.array(self.class_names, object), add_op("Squeeze", present, [0]))
        outputs = super().build_onnx_decisions(add_op, logits, predictions)
        return outputs | {"present": (present, bool, [1, *self.label_shape]), "present_labels": (names, object, [None])}

    def list_predictions(self, logits: np.ndarray, top_k: int | None, is_text: bool = False) -> list[list[Row]]:
        """A class that is present is listed even beyond `top_k`."""
        count = top_k or (TEXT_TOP_K if is_text else len(self.class_names))
        arrays = self.compute_outputs(logits), self._find_present(logits), rank_classes(logits)
        return [
            [
                {"class_id": k, "label": self.class_names[k], "probability": float(row[k]), "present": bool(present[k])}
                for k in ranking[(np.arange(len(ranking)) < count) | present[ranking]].tolist()
            ]
            for row, present, ranking in zip(*arrays, strict=True)
        ]

    def format_prediction(self, entry: Row) -> str:
        return f"{entry['probability']:6.1%}  {'yes' if entry['present'] else 'no ':3}  {entry['label']}"

    def list_explained_classes(self, logits: np.ndarray) -> list[list[int]]:
        predictions = self.list_predictions(logits, top_k=1)
        return [[each["class_id"] for each in top if each["present"]] or [top[0]["class_id"]] for top in predictions]

    def compare_decisions(self, logits: np.ndarray, other_logits: np.ndarray) -> np.ndarray:
        """A decision is a class that either model finds present."""
        present, other_present = self._find_present(logits), self._find_present(other_logits)
        is_decision = present | other_present
        return (present == other_present)[is_decision if is_decision.any() else ...]

    def reduce_batch(self, batch: Batch, labels: np.ndarray) -> Columns:
        top_labels = np.take_along_axis(labels, rank_classes(batch.logits)[:, :RECALL_AT], 1)
        columns = {"top_positives": (top_labels == 1).sum(1)}
        for suffix, each in ((RAW_SUFFIX, batch.raw_logits), ("", batch.logits)):
            logits = each.astype(np.float32)
            losses = -self.compute_log_probabilities(np.where(labels == 1, logits, -logits))
            columns["probabilities" + suffix] = np.exp(self.compute_log_probabilities(logits))
            columns["loss" + suffix] = np.where(labels != MASKED, losses, np.nan)
        columns["loss" + RAW_SUFFIX] = np.nansum(columns["loss" + RAW_SUFFIX], 1)  # only its total is used
        thresholds = self.get_thresholds() if batch.thresholds is None else batch.thresholds
        return columns | {"present": columns["probabilities"] >= thresholds}

    def estimate_metrics(self, labels: np.ndarray, per_image: Columns, units: Units) -> Metrics:
        """Masked labels are excluded from every metric."""
        from densenet_slim.tasks.scoring import class_metrics, statistics

        counts = (labels != MASKED).sum(1)
        headline = {
            "accuracy": statistics.estimate_ratio((per_image["present"] == labels).sum(1), counts, units),
            "recall_5": statistics.estimate_ratio(per_image["top_positives"], (labels == 1).sum(1), units),
        }
        for suffix in ("", RAW_SUFFIX):
            losses = np.nansum(per_image["loss" + suffix].reshape(len(labels), -1), 1)
            probabilities = per_image["probabilities" + suffix]
            headline["loss" + suffix] = statistics.estimate_mean_error(losses, counts, units)
            headline["calibration_error" + suffix] = statistics.estimate_calibration_error(probabilities, labels, units)

        def iterate_classes() -> Iterator[class_metrics.ClassColumns]:
            for class_id, threshold in enumerate(self.get_thresholds().tolist()):
                truth, present, scores = (
                    x[:, class_id].copy() for x in (labels, per_image["present"], per_image["probabilities"])
                )
                row = {"label": self.class_names[class_id], "support": int((truth == 1).sum())}
                row |= {"negatives": int((truth == 0).sum()), "threshold": threshold}
                row["false_positives"] = int((present & (truth == 0)).sum())
                row["false_negatives"] = int((~present & (truth == 1)).sum())
                yield row, truth, present, scores

        return class_metrics.estimate_class_metrics(headline, iterate_classes(), units)

    def merge_group_labels(self, labels: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A group has every label of its images."""
        return np.maximum.reduceat(labels, starts), np.ones(len(starts), bool)

    def list_warnings(self, results: Row) -> list[str]:
        message = "The model does no better than a constant, whose AUROC is 0.5."
        return super().list_warnings(results) + [message] * is_chance_level(results, "auroc", 0.5)

    def iterate_score_rows(self, scores: Scores, names: Sequence[str]) -> Iterator[list[Any]]:
        yield ["path", *(f"{kind}:{name}" for kind in ("probability", "true") for name in self.class_names)]
        for name, probabilities, truth in zip(names, scores.per_image["probabilities"], scores.labels, strict=True):
            yield [name, *probabilities.tolist(), *(None if value == MASKED else value for value in truth.tolist())]

    def find_mistakes(self, scores: Scores, limit: int) -> list[Mistake]:
        labels, per_image = scores.labels, scores.per_image
        losses = np.where((labels != MASKED) & (per_image["present"] != labels), per_image["loss"], -1)
        class_ids, worst = losses.argmax(1).tolist(), losses.max(1)
        kinds = "False positive: labeled absent", "False negative: labeled present"
        return [
            Mistake(
                i, class_ids[i], f"{per_image['probabilities'][i, class_ids[i]]:.1%}", kinds[labels[i, class_ids[i]]]
            )
            for i in np.argsort(-worst, kind="stable")[:limit].tolist()
            if worst[i] >= 0
        ]

    def list_headline_metrics(self) -> dict[str, str]:
        titles = {"accuracy": "Label accuracy", "auroc": "Mean AUROC", "average_precision": "Average precision"}
        return titles | {"macro_f1": "Mean F1", "loss": "Loss", "calibration_error": "Calibration error"}

    def create_sections(self, scores: Scores, results: Row) -> list[Section]:
        from densenet_slim.tasks.scoring import charts

        ranked = sorted((row["auroc"], row["class_id"]) for row in results["classes"] if row["auroc"] is not None)
        shown, probabilities = [class_id for _, class_id in ranked[:_MAX_CURVES]], scores.per_image["probabilities"]
        text, chart = "No class has both positive and negative labels.", None
        if shown:
            text = f"The {len(shown)} weakest of the {len(ranked):,} classes that have positive and negative labels."
            names = list_names(self.class_names, shown)
            chart = charts.plot_ranking_curves(probabilities[:, shown], scores.labels[:, shown], names)
        text += " The thresholds are the model's own." if self.thresholds else " The model has no fitted thresholds."
        is_known = scores.labels != MASKED
        calibration = self._create_calibration_section(probabilities[is_known], scores.labels[is_known], results)
        return [Section("ROC and precision-recall curves", text, chart), calibration]
