"""Per-image statistics of predictions, and the metrics derived from them, for single- and multi-label models."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.evaluation.figures import CLASS_MEANS, RAW_SUFFIX, RECALL_AT, Columns
from densenet_slim.inference.postprocessing import compute_probabilities, get_thresholds, rank_classes
from densenet_slim.tasks.scoring import metrics
from densenet_slim.tasks.scoring.metrics import compute_defined_mean

MAX_STORED_CLASSES = 100  # above this, a single-label model's `probabilities` have no columns
_F1_COLUMNS = ("precision", "recall", "f1")


class Batch(NamedTuple):
    """A model's output for N images."""

    logits: np.ndarray  # [N, K], after the temperature
    raw_logits: np.ndarray  # before it
    thresholds: np.ndarray | None = None  # [N, K], in place of the card's


class Misclassification(NamedTuple):
    """One incorrect prediction."""

    image_index: int
    class_id: int  # the incorrectly predicted class
    probability: float
    true_class: int | None  # None for a multi-label model


@dataclasses.dataclass(frozen=True)
class Scores(abc.ABC):
    """The statistics of one model's predictions for `labels`."""

    card: ModelCard
    labels: np.ndarray
    per_image: Columns  # each with a row for each image

    @staticmethod
    @abc.abstractmethod
    def reduce_batch(card: ModelCard, batch: Batch, labels: np.ndarray) -> Columns:
        """Returns the `per_image` rows for `batch`."""

    @property
    @abc.abstractmethod
    def summary(self) -> dict[str, float | None]:
        """The metrics of the whole set. None is undefined."""

    @property
    @abc.abstractmethod
    def per_class(self) -> Columns:
        """A row for each of the model's classes. NaN is undefined."""

    @property
    @abc.abstractmethod
    def calibration(self) -> metrics.Calibration: ...

    @abc.abstractmethod
    def iterate_image_rows(self, names: Sequence[str]) -> Iterator[list[Any]]:
        """Yields the header of scores.csv, then a row for each of the images `names`."""

    @abc.abstractmethod
    def find_mistakes(self, limit: int) -> list[Misclassification]:
        """Returns the `limit` most confident misclassifications, at most one per image."""

    def list_class_rows(self) -> list[dict[str, Any]]:
        """Returns `per_class` as one dictionary per class, with None for undefined."""
        columns = {name: np.where(np.isnan(column), None, column).tolist() for name, column in self.per_class.items()}  # type: ignore[call-overload]
        return [
            {"class_id": class_id, "label": label} | {name: column[class_id] for name, column in columns.items()}
            for class_id, label in enumerate(self.card.class_names)
        ]

    def _compute_summary(self, accuracy: float | None, recall: float | None) -> dict[str, float | None]:
        summary = {"accuracy": accuracy, "recall_5": recall, "loss": compute_defined_mean(self.per_image["loss"])}
        has_support = self.per_class["support"] > 0
        columns = {name: self.per_class[key] for name, key in CLASS_MEANS.items() if key in self.per_class}
        means = {name: compute_defined_mean(column[has_support]) for name, column in columns.items()}
        return summary | {"calibration_error": self.calibration.error} | means


class SingleLabelScores(Scores):
    @staticmethod
    def reduce_batch(card: ModelCard, batch: Batch, labels: np.ndarray) -> Columns:
        ranking, rows = rank_classes(batch.logits), np.arange(len(labels))
        if card.thresholds:
            thresholds = np.broadcast_to(
                card.thresholds if batch.thresholds is None else batch.thresholds, ranking.shape
            )
            for pair in np.unique(thresholds, axis=0):
                mask = (thresholds == pair).all(1)
                rule = dataclasses.replace(card, temperature=1.0, thresholds=tuple(pair))
                ranking[mask] = rank_classes(batch.logits[mask], rule)
        columns = {"predicted": ranking[:, 0].copy(), "rank": (ranking == labels[:, None]).argmax(1) + 1}
        for suffix, logits in ((RAW_SUFFIX, batch.raw_logits), ("", batch.logits)):
            probabilities = compute_probabilities(logits, multi_label=False)
            columns["confidence" + suffix] = probabilities[rows, ranking[:, 0]]
            columns["loss" + suffix] = metrics.compute_losses(logits, labels)
        return columns | {
            "probabilities": probabilities[:, : 0 if card.num_classes > MAX_STORED_CLASSES else None].copy()
        }

    @functools.cached_property
    def summary(self) -> dict[str, float | None]:
        ranks = self.per_image["rank"]
        return self._compute_summary(compute_defined_mean(ranks == 1), compute_defined_mean(ranks <= RECALL_AT))

    @functools.cached_property
    def per_class(self) -> Columns:
        classes, predicted = np.arange(self.card.num_classes), self.per_image["predicted"]
        columns = {
            "support": np.bincount(self.labels, minlength=len(classes)),
            "predicted": np.bincount(predicted, minlength=len(classes)),
            **dict(zip(_F1_COLUMNS, metrics.compute_precision_recall_f1(self.labels, predicted, classes), strict=True)),
        }
        if (probabilities := self.per_image["probabilities"]).size:
            columns |= metrics.compute_ranking_metrics(probabilities, self.labels[:, None] == classes)
        return columns

    @functools.cached_property
    def calibration(self) -> metrics.Calibration:
        return metrics.compute_calibration(self.per_image["confidence"], self.per_image["rank"] == 1)

    def iterate_image_rows(self, names: Sequence[str]) -> Iterator[list[Any]]:
        per_image, classes, probabilities = self.per_image, self.card.class_names, self.per_image["probabilities"]
        header = ["path", "class_id", "label", "probability", "true_id", "true_label", "true_probability", "true_rank"]
        yield header + [f"probability:{name}" for name in classes[: probabilities.shape[1]]]
        for i, (name, class_id, true_id) in enumerate(zip(names, per_image["predicted"], self.labels, strict=True)):
            predicted_cells = class_id, classes[class_id], float(per_image["confidence"][i])
            true_cells = true_id, classes[true_id], float(np.exp(-per_image["loss"][i])), per_image["rank"][i]
            yield [name, *predicted_cells, *true_cells, *probabilities[i].tolist()]

    def find_mistakes(self, limit: int) -> list[Misclassification]:
        predicted, confidence = self.per_image["predicted"], self.per_image["confidence"]
        order = np.lexsort((-self.per_image["loss"], -confidence))  # the loss separates confidences that round to 1
        worst = order[(predicted != self.labels)[order]][:limit].tolist()
        return [Misclassification(i, int(predicted[i]), float(confidence[i]), int(self.labels[i])) for i in worst]


class MultiLabelScores(Scores):
    """Masked labels are excluded from every metric."""

    @staticmethod
    def reduce_batch(card: ModelCard, batch: Batch, labels: np.ndarray) -> Columns:
        top_labels = np.take_along_axis(labels, rank_classes(batch.logits)[:, :RECALL_AT], 1)
        columns = {"top_positives": (top_labels == 1).sum(1)}
        for suffix, logits in ((RAW_SUFFIX, batch.raw_logits), ("", batch.logits)):
            columns["probabilities" + suffix] = compute_probabilities(logits, multi_label=True)
            columns["loss" + suffix] = metrics.compute_losses(logits, labels)
        columns["loss" + RAW_SUFFIX] = np.nansum(columns["loss" + RAW_SUFFIX], 1)  # only its total is used
        thresholds = get_thresholds(card) if batch.thresholds is None else batch.thresholds
        return columns | {"present": columns["probabilities"] >= thresholds}

    @property
    def present(self) -> np.ndarray:
        return self.per_image["present"]

    @functools.cached_property
    def summary(self) -> dict[str, float | None]:
        positive_count = int((self.labels == 1).sum())
        recall = int(self.per_image["top_positives"].sum()) / positive_count if positive_count else None
        return self._compute_summary(compute_defined_mean((self.present == self.labels)[self.labels >= 0]), recall)

    @functools.cached_property
    def per_class(self) -> Columns:
        labels, present = self.labels, self.present
        pairs = metrics.iterate_unmasked(present.astype(labels.dtype), labels)
        f1_columns = np.hstack([metrics.compute_precision_recall_f1(*pair, classes=np.array([1])) for pair in pairs])
        return {
            "support": (labels == 1).sum(0),
            "negatives": (labels == 0).sum(0),
            "threshold": get_thresholds(self.card),
            "false_positives": (present & (labels == 0)).sum(0),
            "false_negatives": (~present & (labels == 1)).sum(0),
            **dict(zip(_F1_COLUMNS, f1_columns, strict=True)),
        } | metrics.compute_ranking_metrics(self.per_image["probabilities"], labels)

    @functools.cached_property
    def calibration(self) -> metrics.Calibration:
        known = self.labels >= 0
        return metrics.compute_calibration(self.per_image["probabilities"][known], self.labels[known])

    def iterate_image_rows(self, names: Sequence[str]) -> Iterator[list[Any]]:
        yield ["path", *(f"{kind}:{name}" for kind in ("probability", "true") for name in self.card.class_names)]
        for name, probabilities, true_labels in zip(names, self.per_image["probabilities"], self.labels, strict=True):
            yield [name, *probabilities.tolist(), *(None if value < 0 else value for value in true_labels.tolist())]

    def find_mistakes(self, limit: int) -> list[Misclassification]:
        losses = np.where((self.labels >= 0) & (self.present != self.labels), self.per_image["loss"], -1)
        classes, worst = losses.argmax(1), losses.max(1)
        order = [i for i in np.argsort(-worst, kind="stable")[:limit].tolist() if worst[i] >= 0]
        probabilities = self.per_image["probabilities"]
        return [Misclassification(i, int(classes[i]), float(probabilities[i, classes[i]]), None) for i in order]


def collect_scores(card: ModelCard, labels: np.ndarray, logits: Iterable[np.ndarray]) -> Scores:
    """Reduces batches of raw `logits`, in the order of `labels`, to scores at `card`'s temperature and thresholds."""
    return reduce_batches(card, labels, (Batch(each / np.float32(card.temperature), each) for each in logits))


def reduce_batches(card: ModelCard, labels: np.ndarray, batches: Iterable[Batch]) -> Scores:
    """Reduces `batches`, in the order of `labels`, to scores. It keeps no batch in memory."""
    scores_type = MultiLabelScores if card.multi_label else SingleLabelScores
    parts, start = [], 0
    for batch in batches:
        parts.append(scores_type.reduce_batch(card, batch, labels[start : start + len(batch.logits)]))
        start += len(batch.logits)
    return scores_type(card, labels, {name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
