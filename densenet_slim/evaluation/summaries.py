"""Builds the entries of metrics.json: the metrics with their intervals, and the description of the model."""

import json

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.inference.predictor import Predictor
from densenet_slim.tasks.base import Row, Scores
from densenet_slim.tasks.scoring.statistics import Units, summarize_estimates


def summarize_scores(scores: Scores, units: Units) -> tuple[Row, list[Row]]:
    """Returns the headline metrics and a row for each class, each with its `confidence_intervals`."""
    metrics = scores.estimate_metrics(units)
    return {"count": len(scores.labels), **summarize_estimates(metrics.headline)}, metrics.class_rows


def describe_model(predictor: Predictor) -> Row:
    """Returns the entries of metrics.json that identify the model. An ensemble has its first fold's `run_settings`."""
    task, checkpoint, members = predictor.card.task, predictor.checkpoint, predictor.members
    return describe_card((members or [predictor])[0].card) | {
        "checkpoint": predictor.source,
        "folds": [member.source for member in members],
        "step": checkpoint.step if checkpoint else None,
        "averaged": checkpoint.averaged if checkpoint else None,
        "temperature": [member.card.task.temperature for member in members] or task.temperature,
        "thresholds": task.thresholds and list(task.thresholds),
    }


def describe_card(card: ModelCard) -> Row:
    """Returns those entries of `describe_model` that one model card determines."""
    stored = json.loads(card.to_json())
    return {
        "model_name": card.spec.name,
        **card.task.encode_mode(),
        "temperature": card.task.temperature,
        "transform": stored["transform"],
        "run_settings": stored["run"] and stored["run"]["settings"],
        "data_settings": card.data_settings,
    }
