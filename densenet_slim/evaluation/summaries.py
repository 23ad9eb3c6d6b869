"""Builds the entries of metrics.json: the figures with their intervals, and the description of the model."""

import json
from typing import Any

from densenet_slim.checkpoints.model_card import POSITIVE_CLASS_KEY, ModelCard
from densenet_slim.evaluation import figures
from densenet_slim.evaluation.figures import OPERATING_FIGURES, RAW_SUFFIX
from densenet_slim.evaluation.scores import Scores
from densenet_slim.inference.predictor import Predictor
from densenet_slim.tasks.scoring.statistics import Units
from densenet_slim.utils.errors import UserError

INTERVALS = "confidence_intervals"
_CLASS_FIGURES = ("precision", "recall", "f1", "auroc", "average_precision", *OPERATING_FIGURES)
Row = dict[str, Any]


def find_positive_class(predictor: Predictor, name: str | None) -> int | None:
    """Returns the id of the class that a two-class model detects: `name`, the run's, or 1. Other models give None.

    Raises:
        UserError: If `name` is not a class of a two-class model.
    """
    card = (predictor.members or [predictor])[0].card
    if card.multi_label or card.num_classes != 2:
        if name is not None:
            raise UserError(f"--positive_class={name} needs a two-class model; classes.csv has every class's figures")
        return None
    if name is not None and name not in card.class_names:
        raise UserError(f"--positive_class={name} is not one of the model's classes, {' and '.join(card.class_names)}")
    return (card.run or {}).get(POSITIVE_CLASS_KEY, 1) if name is None else card.class_names.index(name)


def summarize_scores(scores: Scores, units: Units, positive_class: int | None) -> tuple[Row, list[Row]]:
    """Returns the headline figures and a row for each class, each with its `confidence_intervals`."""
    estimated = figures.estimate_figures(
        scores.labels, scores.per_image, units, scores.card.num_classes, positive_class
    )
    values = {name: estimate.value for name, estimate in estimated.headline.items()}
    added = [*(OPERATING_FIGURES if positive_class is not None else ()), "loss" + RAW_SUFFIX]
    summary = scores.summary | {name: values.get(name) for name in [*added, "calibration_error" + RAW_SUFFIX]}
    intervals, rows = estimated.compute_intervals(), scores.list_class_rows()
    for row, class_values, class_intervals in zip(rows, estimated.class_values, estimated.class_intervals, strict=True):
        row |= {name: class_values.get(name) for name in OPERATING_FIGURES}
        row[INTERVALS] = {name: class_intervals.get(name) for name in _CLASS_FIGURES if name in row}
    return {"count": len(scores.labels), **summary, INTERVALS: {name: intervals.get(name) for name in summary}}, rows


def describe_model(predictor: Predictor) -> Row:
    """Returns the entries of metrics.json that identify the model. An ensemble has its first fold's `run_settings`."""
    card, checkpoint, members = predictor.card, predictor.checkpoint, predictor.members
    return describe_card((members or [predictor])[0].card) | {
        "checkpoint": predictor.source,
        "folds": [member.source for member in members],
        "step": checkpoint.step if checkpoint else None,
        "averaged": checkpoint.averaged if checkpoint else None,
        "temperature": [member.card.temperature for member in members] or card.temperature,
        "thresholds": card.thresholds and list(card.thresholds),
    }


def describe_card(card: ModelCard) -> Row:
    """Returns those entries of `describe_model` that one model card determines."""
    stored = json.loads(card.to_json())
    return {
        "model_name": card.spec.name,
        "multi_label": card.multi_label,
        "temperature": card.temperature,
        "transform": stored["transform"],
        "run_settings": stored["run"] and stored["run"]["settings"],
    }
