"""Treats the folds of a cross-validation directory as one model, which averages their calibrated outputs."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from densenet_slim.checkpoints import storage
from densenet_slim.checkpoints.importers import resolver
from densenet_slim.checkpoints.model_card import FOLD_KEY, ModelCard
from densenet_slim.utils.errors import UserError

_SHARED_PROPERTIES = {
    "task": lambda card: card.task.name,
    "class_names": lambda card: card.class_names,
    "transform": lambda card: card.transform,
    "intensity_range": lambda card: card.intensity_range,
}
_ADVICE = "repeat the training command to finish it, or pass one fold's directory"


def combine_cards(path: str, cards: Sequence[ModelCard]) -> ModelCard:
    """Returns the card of the ensemble in `path`. Its thresholds are the means of those in the members' `cards`.

    Raises:
        UserError: If a fold is missing or unfinished, or the folds differ in classes or preprocessing.
    """
    fold_count = max((card.run or {}).get(FOLD_KEY, {}).get("count", 0) for card in cards)
    if len(cards) < fold_count:
        raise UserError(f"{path} has {len(cards)} of its {fold_count} folds; {_ADVICE}")
    for directory in resolver.list_fold_directories(path):
        latest = storage.read_newest_checkpoint(directory, storage.read_card)
        if latest and latest.run and not latest.run["progress"]["is_finished"]:
            raise UserError(f"the training of {directory} was interrupted; {_ADVICE}")
    for name, get_value in _SHARED_PROPERTIES.items():
        if len(set(map(get_value, cards))) > 1:
            raise UserError(f"the folds in {path} differ in {name}; pass one fold's directory")
    fitted = [card.task.thresholds for card in cards if card.task.thresholds]
    if 0 < len(fitted) < len(cards):
        raise UserError(f"only {len(fitted)} of the {len(cards)} folds in {path} have thresholds; {_ADVICE}")
    task = dataclasses.replace(
        cards[0].task.remove_calibration(), thresholds=tuple(np.mean(fitted, 0).tolist()) if fitted else None
    )
    return dataclasses.replace(cards[0], task=task, run=None)
