"""One class for each image. Labels are class ids, int64 [N]."""

from __future__ import annotations

import collections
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
from densenet_slim.tasks.label_parsing import LabelCells
from densenet_slim.tasks.scoring import fitting
from densenet_slim.utils.errors import UserError

if TYPE_CHECKING:
    import tensorflow as tf

    from densenet_slim.tasks.scoring.statistics import Metrics, Units

MAX_STORED_CLASSES = 100  # above this, `probabilities` in the scores has no columns
MAX_MATRIX_CLASSES = 20
_MAX_CONFUSIONS = 6
_MAX_BALANCED_RATIO = 1.5  # of the largest class to the smallest, up to which plain accuracy selects checkpoints


@dataclasses.dataclass(frozen=True)
class SingleLabelTask(ClassificationTask):
    """`positive_class` is the id of the class that a two-class model detects."""

    positive_class: int = 1

    name, title, activation = "single", "single-label", "softmax"
    label_key, label_dtype, uses_label_smoothing = "image/class/label", np.int64, True
    selection_metrics = {"accuracy": 1, "balanced_accuracy": 1, "macro_f1": 1, "auroc": 1, "average_precision": 1}
    prediction_fields = ("class_id", "label", "probability", "rank")
    summary_tags = {"accuracy": "eval/Accuracy", "recall_5": "eval/Recall_5"}  # slim's
    stored_keys = {**Task.stored_keys, "positive_class": "positive_class"}

    @property
    def label_shape(self) -> tuple[int, ...]:
        return ()

    @classmethod
    def parse_cells(cls, cells: LabelCells) -> ParsedLabels:
        names, class_ids, messages = label_parsing.parse_classes(cells)
        task = cls.from_class_names(names)
        output_ids = np.array(list(map({name: i for i, name in enumerate(task.class_names)}.get, names)), np.int64)
        return ParsedLabels(task, output_ids[class_ids], class_ids >= 0, messages)

    def format_cells(self, labels: np.ndarray) -> dict[str, list[str]]:
        return {"label": list_names(self.class_names, labels)}

    def list_memberships(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(labels)), labels

    def list_choices(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, None]

    def list_used_classes(self, labels: np.ndarray) -> np.ndarray:
        return np.unique(labels)

    def map_labels(self, labels: np.ndarray, output_ids: np.ndarray, output_count: int) -> np.ndarray:
        return output_ids[labels]

    def get_indicators(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == self.positive_class).astype(np.int8)

    @classmethod
    def from_class_names(cls, class_names: Sequence[str]) -> Self:
        if len(class_names) < 2:
            raise UserError(f"the data has one class, {class_names[0]!r}; a classifier needs at least two")
        return cls(tuple(class_names))

    def select_positive_class(self, name: str | None) -> Self:
        if name is None or len(self.class_names) != 2:
            return super().select_positive_class(name)
        if name not in self.class_names:
            raise UserError(f"--positive_class={name} is not a class; choose {self._format_choices()}")
        return dataclasses.replace(self, positive_class=self.class_names.index(name))

    def _format_choices(self) -> str:
        return " or ".join(map(repr, self.class_names))

    @property
    def positive_class_name(self) -> str | None:
        return self.class_names[self.positive_class] if len(self.class_names) == 2 else None

    def check_target(self, flag: str, has_positive_class: bool, labels: np.ndarray | None) -> list[str]:
        if len(self.class_names) != 2:
            return Task.check_target(self, flag, has_positive_class, labels)
        if not has_positive_class:
            raise UserError(f"{flag} needs --positive_class, the class to detect: {self._format_choices()}")
        return super().check_target(flag, has_positive_class, labels)

    def compute_class_weights(self, labels: np.ndarray) -> np.ndarray:
        counts = np.bincount(labels, minlength=len(self.class_names))
        weights = len(labels) / np.maximum((counts > 0).sum() * counts, 1)
        return np.where(counts, weights, 1).astype(np.float32)

    def compute_losses(
        self, logits: tf.Tensor, labels: tf.Tensor, smoothing: float = 0, weights: np.ndarray | None = None
    ) -> tf.Tensor:
        import tensorflow as tf

        targets = tf.one_hot(labels, logits.shape[1]) * (1 - smoothing) + smoothing / logits.shape[1]
        losses = -tf.reduce_sum(targets * tf.nn.log_softmax(logits), 1)
        return losses if weights is None else losses * tf.gather(weights, labels)

    def encode_targets(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(len(self.class_names))).astype(np.float32)

    def choose_selection_metric(self, labels: np.ndarray) -> str:
        counts = np.unique(labels, return_counts=True)[1]
        return "accuracy" if counts.max() <= _MAX_BALANCED_RATIO * counts.min() else "balanced_accuracy"

    def calibrate(self, logits: np.ndarray, labels: np.ndarray, unit_hashes: np.ndarray, target: Target | None) -> Self:
        task = dataclasses.replace(self.remove_calibration(), temperature=fitting.fit_temperature(logits, labels))
        if target is None:
            return task
        probabilities = task.compute_outputs(logits)[:, [self.positive_class]]
        rows = fitting.cross_fit_thresholds(probabilities, self.get_indicators(labels), unit_hashes, *target)
        thresholds, *others = to_rows(np.where(np.arange(2) == self.positive_class, rows, 1 - rows))
        return dataclasses.replace(task, thresholds=thresholds, cross_fitted_thresholds=tuple(others))

    def compute_log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        shifted = check_finite(logits) - logits.max(1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))

    def invert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(outputs, MIN_PROBABILITY))

    def decide_classes(self, logits: np.ndarray) -> np.ndarray:
        if not self.thresholds:
            return logits.argmax(1)
        return (logits[:, 1] - logits[:, 0] >= self.temperature * _compute_margin(self.thresholds)).astype(np.int64)

    def _build_class_ids(self, logits: tf.Tensor) -> tf.Tensor:
        import tensorflow as tf

        if not self.thresholds:
            return tf.argmax(logits, 1)
        margin = float(self.temperature * _compute_margin(self.thresholds))
        return tf.cast(logits[:, 1] - logits[:, 0] >= margin, tf.int64)

    def _build_onnx_class_id(self, add_op: Callable[..., str], logits: str) -> str:
        if not self.thresholds:
            return super()._build_onnx_class_id(add_op, logits)
        difference = add_op("Sub", add_op("Gather", logits, 1, axis=1), add_op("Gather", logits, 0, axis=1))
        margin = float(self.temperature * _compute_margin(self.thresholds))
        return add_op("Where", add_op("Less", difference, margin), 0, 1)

    def describe_decision(self) -> str | None:
        return self.thresholds and f"class 1 where predictions[:, 1] >= {self.thresholds[1]:.6g}, else class 0" or None

    def list_predictions(self, logits: np.ndarray, top_k: int | None, is_text: bool = False) -> list[list[Row]]:
        probabilities, first = self.compute_outputs(logits), self.decide_classes(logits)
        rankings = np.stack([first, 1 - first], 1) if self.thresholds else rank_classes(logits)
        return [
            [
                {"class_id": k, "label": self.class_names[k], "probability": float(row[k]), "rank": rank}
                for rank, k in enumerate(ranking[: top_k or (TEXT_TOP_K if is_text else 1)].tolist(), 1)
            ]
            for row, ranking in zip(probabilities, rankings, strict=True)
        ]

    def format_prediction(self, entry: Row) -> str:
        return f"{entry['probability']:6.1%}  {entry['label']}"

    def compare_decisions(self, logits: np.ndarray, other_logits: np.ndarray) -> np.ndarray:
        return self.decide_classes(logits) == self.decide_classes(other_logits)

    def reduce_batch(self, batch: Batch, labels: np.ndarray) -> Columns:
        ranking, rows = rank_classes(batch.logits), np.arange(len(labels))
        if self.thresholds:
            margins = _compute_margin(self.thresholds if batch.thresholds is None else batch.thresholds)
            first = (batch.logits[:, 1] - batch.logits[:, 0] >= margins).astype(np.int64)
            ranking = np.stack([first, 1 - first], 1)
        columns = {"predicted": ranking[:, 0].copy(), "rank": (ranking == labels[:, None]).argmax(1) + 1}
        for suffix, logits in ((RAW_SUFFIX, batch.raw_logits), ("", batch.logits)):
            log_probabilities = self.compute_log_probabilities(logits.astype(np.float32))
            columns["confidence" + suffix] = np.exp(log_probabilities[rows, ranking[:, 0]])
            columns["loss" + suffix] = -log_probabilities[rows, labels]
        stored_count = 0 if len(self.class_names) > MAX_STORED_CLASSES else None
        return columns | {"probabilities": np.exp(log_probabilities[:, :stored_count])}

    def estimate_metrics(self, labels: np.ndarray, per_image: Columns, units: Units) -> Metrics:
        from densenet_slim.tasks.scoring import class_metrics, statistics

        ones, is_correct, probabilities = np.ones(len(labels)), per_image["rank"] == 1, per_image["probabilities"]
        headline = {
            "accuracy": statistics.estimate_ratio(is_correct, ones, units),
            "recall_5": statistics.estimate_ratio(per_image["rank"] <= RECALL_AT, ones, units),
        }
        for suffix in ("", RAW_SUFFIX):
            confidences, outcomes = per_image["confidence" + suffix][:, None], is_correct[:, None].astype(np.int8)
            headline["loss" + suffix] = statistics.estimate_mean_error(per_image["loss" + suffix], ones, units)
            headline["calibration_error" + suffix] = statistics.estimate_calibration_error(confidences, outcomes, units)

        def iterate_classes() -> Iterator[class_metrics.ClassColumns]:
            for class_id, name in enumerate(self.class_names):
                is_member, is_predicted = labels == class_id, per_image["predicted"] == class_id
                row = {"label": name, "support": int(is_member.sum()), "predicted": int(is_predicted.sum())}
                scores = probabilities[:, class_id].copy() if probabilities.size else None
                yield row, is_member.astype(np.int8), is_predicted, scores

        positive_class = self.positive_class if self.positive_class_name is not None else None
        metrics = class_metrics.estimate_class_metrics(headline, iterate_classes(), units, positive_class)
        metrics.headline["balanced_accuracy"] = metrics.headline["macro_recall"]
        return metrics

    def merge_group_labels(self, labels: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        highest = np.maximum.reduceat(labels, starts)
        return highest, highest == np.minimum.reduceat(labels, starts)

    def list_warnings(self, results: Row) -> list[str]:
        class_count = sum(bool(row["support"]) for row in results["classes"])
        message = f"The model does no better than a constant, whose balanced accuracy is {1 / class_count:.1%}."
        is_constant = class_count > 1 and is_chance_level(results, "balanced_accuracy", 1 / class_count)
        return super().list_warnings(results) + [message] * is_constant

    def iterate_score_rows(self, scores: Scores, names: Sequence[str]) -> Iterator[list[Any]]:
        per_image, classes, probabilities = scores.per_image, self.class_names, scores.per_image["probabilities"]
        header = ["path", "class_id", "label", "probability", "true_id", "true_label", "true_probability", "true_rank"]
        yield header + [f"probability:{name}" for name in classes[: probabilities.shape[1]]]
        for i, (name, class_id, true_id) in enumerate(zip(names, per_image["predicted"], scores.labels, strict=True)):
            predicted_cells = class_id, classes[class_id], float(per_image["confidence"][i])
            true_cells = true_id, classes[true_id], float(np.exp(-per_image["loss"][i])), per_image["rank"][i]
            yield [name, *predicted_cells, *true_cells, *probabilities[i].tolist()]

    def find_mistakes(self, scores: Scores, limit: int) -> list[Mistake]:
        predicted, confidence = scores.per_image["predicted"], scores.per_image["confidence"]
        order = np.lexsort((-scores.per_image["loss"], -confidence))  # the loss separates confidences that round to 1
        return [
            Mistake(i, int(predicted[i]), f"{confidence[i]:.1%}", f"Labeled {self.class_names[scores.labels[i]]}")
            for i in order[(predicted != scores.labels)[order]][:limit].tolist()
        ]

    def list_headline_metrics(self) -> dict[str, str]:
        titles = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}
        if (name := self.positive_class_name) is not None:
            binary = {"average_precision": "Average precision", "sensitivity": "Sensitivity"}
            binary |= {"specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
            return titles | {"auroc": "AUROC"} | {key: f"{title} for {name}" for key, title in binary.items()}
        titles |= {"recall_5": "Top 5"} if len(self.class_names) > RECALL_AT else {}
        titles |= {"auroc": "Mean AUROC"} if len(self.class_names) <= MAX_STORED_CLASSES else {}
        return titles | {"macro_f1": "Mean F1", "loss": "Loss", "calibration_error": "Calibration error"}

    def create_sections(self, scores: Scores, results: Row) -> list[Section]:
        from densenet_slim.tasks.scoring import charts

        per_image, names = scores.per_image, self.class_names
        pair_counts = collections.Counter(zip(scores.labels.tolist(), per_image["predicted"].tolist(), strict=True))
        confusions = [(pair, count) for pair, count in pair_counts.most_common() if pair[0] != pair[1]]
        occurring = np.unique(list(pair_counts)).tolist()
        confused = [class_id for pair, _ in confusions for class_id in pair]
        shown = sorted(list(dict.fromkeys(confused + occurring))[:MAX_MATRIX_CLASSES])
        counts = np.array([[pair_counts[true_id, predicted_id] for predicted_id in shown] for true_id in shown])
        totals = np.bincount(scores.labels, minlength=len(names))[shown]
        text = f"The {len(shown)} most confused of {len(occurring):,} classes. " * (len(shown) < len(occurring))
        text += "Numbers of images, shaded by their fraction of the true class."
        sections = [
            Section("Confusion matrix", text, charts.plot_confusion_matrix(counts, totals, list_names(names, shown)))
        ]
        if self.positive_class_name is not None and results["auroc"] is not None:
            sections.append(self._create_binary_section(scores, results))
        sections.append(self._create_calibration_section(per_image["confidence"], per_image["rank"] == 1, results))
        if confusions and len(names) > 2:
            rows = [(*list_names(names, pair), count) for pair, count in confusions[:_MAX_CONFUSIONS]]
            sections.append(Section("Most frequent confusions", table=[("True", "Predicted", "Images"), *rows]))
        return sections

    def _create_binary_section(self, scores: Scores, results: Row) -> Section:
        from densenet_slim.tasks.scoring import charts

        threshold = f"{self.get_thresholds()[self.positive_class]:.6g} or more"
        if results["thresholds_per_image"]:
            threshold = f"a threshold that is fitted without the image; new images get {threshold}"
        text = f"The positive class is {self.positive_class_name}. The dot is the operating point: {threshold}."
        columns = scores.per_image["probabilities"][:, [self.positive_class]], self.get_indicators(scores.labels)
        point = 1 - results["specificity"], results["sensitivity"], results["ppv"]
        return Section("ROC and precision-recall curves", text, charts.plot_ranking_curves(*columns, point=point))


def _compute_margin(thresholds: Sequence[float] | np.ndarray) -> np.ndarray:
    """Returns the lowest logit 1 less logit 0 that selects class 1. Probabilities would saturate in float32."""
    with np.errstate(divide="ignore"):
        return np.diff(np.log(thresholds))[..., 0]
