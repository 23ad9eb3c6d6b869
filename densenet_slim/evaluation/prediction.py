"""Runs a model or an ensemble on eval's images, with only the folds and thresholds that never saw each image."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from densenet_slim.checkpoints.model_card import CROSS_FIT_KEY, FOLD_KEY
from densenet_slim.evaluation.options import ALL_SPLITS
from densenet_slim.evaluation.scores import Batch
from densenet_slim.evaluation.selection import Selection
from densenet_slim.inference import ensemble
from densenet_slim.inference.postprocessing import get_thresholds
from densenet_slim.inference.predictor import Predictor
from densenet_slim.tasks.scoring import fitting


class Scorer:
    """Predicts the examples of `selection`.

    Attributes:
        is_cross_fitted: Whether they may include the validation data, and so get the cross-fitted thresholds.
        is_optimistic: Whether they may include it, but the model has only the thresholds that were fitted on all of it.
    """

    def __init__(self, predictor: Predictor, selection: Selection) -> None:
        self._predictor, self._mask = predictor, selection.member_mask
        self._cards = [member.card for member in predictor.members or [predictor]]
        self._parts = fitting.assign_parts(selection.content_hashes, selection.group_hashes)
        is_validation = selection.split_name in ("validation", ALL_SPLITS)
        if FOLD_KEY in (self._cards[0].run or {}):  # Its carved validation images are in its record, and so left out.
            splits = selection.examples.splits
            is_validation = any(split.split == "validation" and split.split_origin != "carved" for split in splits)
        is_threshold_data = (
            bool(predictor.card.thresholds) and is_validation and selection.is_training_data is not False
        )
        cross_fitted = [(card.run or {}).get(CROSS_FIT_KEY) for card in self._cards]
        self.is_cross_fitted = is_threshold_data and all(cross_fitted)
        self.is_optimistic = is_threshold_data and not self.is_cross_fitted
        whole = [[get_thresholds(card)] * fitting.CROSS_FIT_PARTS for card in self._cards]
        self._thresholds = np.array(cross_fitted if self.is_cross_fitted else whole)  # [members, parts, K]

    def predict(self, pixel_batches: Iterable[np.ndarray]) -> Iterator[Batch]:
        """Yields the output for each of `pixel_batches`, which hold the selection's images in order."""
        start = 0
        for pixels in pixel_batches:
            rows, start = slice(start, start + len(pixels)), start + len(pixels)
            mask, thresholds = self._mask[:, rows], None
            if self._predictor.card.thresholds and (self.is_cross_fitted or not mask.all()):
                thresholds = (self._thresholds[:, self._parts[rows]] * (mask / mask.sum(0))[..., None]).sum(0)
            yield Batch(*self._compute_logits(pixels, mask), thresholds)

    def _compute_logits(self, pixels: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the logits after the temperature, and before it."""
        if not self._predictor.members:
            raw_logits = self._predictor.compute_logits(pixels)
            return raw_logits / np.float32(self._predictor.card.temperature), raw_logits
        logits = np.zeros((*mask.shape, self._predictor.card.num_classes), np.float32)
        for member, member_logits, is_used in zip(self._predictor.members, logits, mask, strict=True):
            if is_used.any():
                member_logits[is_used] = member.compute_logits(pixels[is_used])
        raw_cards = [dataclasses.replace(card, temperature=1.0) for card in self._cards]
        return ensemble.combine_logits(logits, self._cards, mask), ensemble.combine_logits(logits, raw_cards, mask)
