"""Treats the folds of a cross-validation directory as one model, which averages their calibrated probabilities."""

import dataclasses
import os
import re
from collections.abc import Sequence

import numpy as np

from densenet_slim.checkpoints.model_card import FOLD_KEY, ModelCard
from densenet_slim.inference import postprocessing
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

_FOLD_NAME = re.compile(r"fold([0-9]+)")
_SHARED_FIELDS = ("class_names", "multi_label", "transform", "intensity_range")


def list_fold_directories(path: str) -> list[str]:
    """Returns the directories `path`/fold<i> by number, or an empty list if `path` has a checkpoint of its own."""
    if not files.is_directory(path := files.make_absolute(path)):
        return []
    names = files.list_directory(path)
    if any(name.endswith(".index") or name == "model.safetensors" for name in names):
        return []
    folds = sorted((int(match[1]), os.path.join(path, name)) for name in names if (match := _FOLD_NAME.fullmatch(name)))
    return [directory for _, directory in folds if files.is_directory(directory)]


def combine_cards(path: str, cards: Sequence[ModelCard]) -> ModelCard:
    """Returns the card of the ensemble in `path`. Its thresholds are the means of those in the members' `cards`.

    Raises:
        UserError: If a fold is missing, only some have thresholds, or the folds differ in classes or preprocessing.
    """
    fold_count = max((card.run or {}).get(FOLD_KEY, {}).get("count", 0) for card in cards)
    if len(cards) < fold_count:
        raise UserError(
            f"{path} has {len(cards)} of its {fold_count} folds; repeat the training command to finish it, or pass "
            "one fold's directory"
        )
    for field in _SHARED_FIELDS:
        if len({getattr(card, field) for card in cards}) > 1:
            raise UserError(f"the folds in {path} differ in {field}; pass one fold's directory")
    fitted = [card.thresholds for card in cards if card.thresholds]
    if 0 < len(fitted) < len(cards):
        raise UserError(
            f"only {len(fitted)} of the {len(cards)} folds in {path} have thresholds; repeat the training command to "
            "finish it, or pass one fold's directory"
        )
    thresholds = tuple(np.mean(fitted, 0).tolist()) if fitted else None
    return dataclasses.replace(cards[0], thresholds=thresholds, temperature=1.0, run=None)


def combine_logits(
    member_logits: np.ndarray | Sequence[np.ndarray], cards: Sequence[ModelCard], mask: np.ndarray | None = None
) -> np.ndarray:
    """Returns float32 logits [N, classes] whose softmax, or sigmoid, is the members' mean calibrated probability.

    Args:
        member_logits: The raw logits of M members, [M, N, classes].
        cards: The members' model cards.
        mask: bool [M, N], the members to average for each image, at least one. None selects all.

    Raises:
        UserError: If a logit is not finite.
    """
    weights = np.ones((len(cards), 1)) if mask is None else np.asarray(mask, np.float64)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights / weights.sum(0))[..., None]

    def compute_log_mean(sign: int) -> np.ndarray:
        log_probabilities = [
            postprocessing.compute_log_probabilities(sign * logits, card.multi_label, card.temperature)
            for logits, card in zip(member_logits, cards, strict=True)
        ]
        return np.logaddexp.reduce(log_weights + log_probabilities, 0)

    return (compute_log_mean(1) - compute_log_mean(-1) if cards[0].multi_label else compute_log_mean(1)).astype("f4")
