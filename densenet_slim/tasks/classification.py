"""What the single-label and the multi-label task share: probabilities, thresholds and binary metrics."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from densenet_slim.tasks.base import RAW_SUFFIX, OnnxOutputs, Row, Section, Task
from densenet_slim.tasks.scoring import fitting
from densenet_slim.utils import progress
from densenet_slim.utils.errors import UserError

if TYPE_CHECKING:
    import tensorflow as tf

RECALL_AT = 5
TEXT_TOP_K = 5
MIN_PROBABILITY = np.finfo(float).tiny


@dataclasses.dataclass(frozen=True)
class ClassificationTask(Task):
    """A task whose outputs are probabilities."""

    @abc.abstractmethod
    def compute_log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Returns the logarithm of `activation` of `logits`, which the temperature has already divided."""

    @abc.abstractmethod
    def get_indicators(self, labels: np.ndarray) -> np.ndarray:
        """Returns [N, fitted thresholds] of 1, 0, and -1 for masked."""

    def compute_outputs(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(self.compute_log_probabilities(logits / np.float32(self.temperature)))

    def get_thresholds(self) -> np.ndarray:
        return np.array(self.thresholds or [fitting.DEFAULT_THRESHOLD] * len(self.class_names))

    def describe_labels(self, labels: np.ndarray) -> list[str]:
        counts = np.bincount(self.list_memberships(labels)[1], minlength=len(self.class_names))
        return [f"{name} ({count:,})" for name, count in zip(self.class_names, counts.tolist(), strict=True)]

    def check_target(self, flag: str, has_positive_class: bool, labels: np.ndarray | None) -> list[str]:
        if labels is None:
            raise UserError(f"{flag} needs validation data; set --validation_fraction")
        is_fitted, minimum = fitting.has_examples(self.get_indicators(labels)), fitting.MIN_THRESHOLD_EXAMPLES
        if not is_fitted.any():
            raise UserError(
                f"{flag} needs {minimum} positive and {minimum} negative validation images of a class, which the "
                f"{len(labels):,} images lack; raise --validation_fraction"
            )
        return [self.class_names[index] for index in np.flatnonzero(~is_fitted)]

    def decide_classes(self, logits: np.ndarray) -> np.ndarray:
        """Returns the id of each image's first class, int64 [N]."""
        return logits.argmax(1)

    def describe_predictions(self, logits: np.ndarray) -> Row:
        class_ids, probabilities = self.decide_classes(logits), self.compute_outputs(logits)
        labels = [self.class_names[class_id] for class_id in class_ids.tolist()]
        return {"labels": labels, "class_ids": class_ids, "probabilities": probabilities}

    def build_decisions(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        import tensorflow as tf

        class_ids = self._build_class_ids(logits)
        return {"class_id": class_ids, "label": tf.gather(tf.constant(self.class_names), class_ids)}

    def _build_class_ids(self, logits: tf.Tensor) -> tf.Tensor:
        import tensorflow as tf

        return tf.argmax(logits, 1)

    def build_onnx_decisions(self, add_op: Callable[..., str], logits: str, predictions: str) -> OnnxOutputs:
        class_id = self._build_onnx_class_id(add_op, logits)
        label = add_op("Gather", np.array(self.class_names, object), class_id)
        return {"class_id": (class_id, np.int64, [1]), "label": (label, object, [1])}

    def _build_onnx_class_id(self, add_op: Callable[..., str], logits: str) -> str:
        return add_op("ArgMax", logits, axis=1, keepdims=0)

    def list_warnings(self, results: Row) -> list[str]:
        names = [row["label"] for row in results["classes"] if row["support"] and row["precision"] is None]
        return [f"The model never predicts {progress.format_truncated_list(names)}."] if names else []

    def _create_calibration_section(self, probabilities: np.ndarray, outcomes: np.ndarray, results: Row) -> Section:
        from densenet_slim.tasks.scoring import charts

        text = f"Below the line, probabilities are too high. The error is {results['calibration_error'] or 0:.1%}"
        if np.any(np.array(results["temperature"]) != 1):
            value = "" if results["folds"] else f" of {results['temperature']:.2f}"
            raw_error = results["calibration_error" + RAW_SUFFIX]
            text += f" with the fitted temperature{value}, and {raw_error:.1%} without"
        return Section("Calibration", f"{text}.", charts.plot_reliability(probabilities, outcomes))


def rank_classes(logits: np.ndarray) -> np.ndarray:
    """Returns class ids [N, classes] by descending logit. Ties go to the lower id, as in argmax."""
    return np.argsort(-logits, axis=1, kind="stable")


def is_chance_level(results: Row, name: str, chance: float) -> bool:
    """Returns whether the metric `name` in `results` is defined, and its interval reaches down to `chance`."""
    return results.get(name) is not None and (results["confidence_intervals"][name] or [results[name]])[0] <= chance


def to_rows(array: np.ndarray) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, array.tolist()))


def list_names(class_names: Sequence[str], class_ids: Sequence[int] | np.ndarray) -> list[str]:
    return [class_names[class_id] for class_id in class_ids]
