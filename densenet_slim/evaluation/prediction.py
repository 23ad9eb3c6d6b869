"""Runs a model or an ensemble on eval's images, with only the folds and thresholds that never saw each image."""

from collections.abc import Iterable, Iterator

import numpy as np

from densenet_slim.checkpoints.model_card import FOLD_KEY
from densenet_slim.data.settings import HELD_OUT
from densenet_slim.evaluation.options import ALL_SPLITS
from densenet_slim.evaluation.selection import Selection
from densenet_slim.inference.predictor import Predictor
from densenet_slim.tasks.base import Batch
from densenet_slim.tasks.scoring import fitting


class Scorer:
    """Predicts the examples of `selection`.

    Attributes:
        is_cross_fitted: Whether they may include the validation data, and so get the cross-fitted thresholds.
        is_optimistic: Whether they may include it, but the model has only the thresholds that were fitted on all of it.
        has_image_thresholds: Whether the thresholds depend on the image's fold or cross-fitting part.
    """

    def __init__(self, predictor: Predictor, selection: Selection) -> None:
        self._predictor, self._mask = predictor, selection.member_mask
        cards = [member.card for member in predictor.members or [predictor]]
        self._tasks, has_thresholds = [card.task for card in cards], bool(predictor.card.task.thresholds)
        self._parts = fitting.assign_parts(fitting.get_unit_hashes(selection.content_hashes, selection.group_hashes))
        is_validation = selection.split_name in ("validation", ALL_SPLITS)
        if FOLD_KEY in (cards[0].run or {}):  # A fold's training set includes the images that it held out to validate.
            is_validation = any(
                x.split == "validation" and x.split_origin != HELD_OUT for x in selection.examples.splits
            )
        is_threshold_data = has_thresholds and is_validation and selection.is_training_data is not False
        self.is_cross_fitted = is_threshold_data and all(task.cross_fitted_thresholds for task in self._tasks)
        self.is_optimistic = is_threshold_data and not self.is_cross_fitted
        self.has_image_thresholds = has_thresholds and (self.is_cross_fitted or not self._mask.all())
        rows = (
            x.cross_fitted_thresholds if self.is_cross_fitted else [x.thresholds] * fitting.CROSS_FIT_PARTS
            for x in self._tasks
        )
        self._thresholds = np.array(list(rows))  # [members, parts, classes]

    def predict(self, pixel_batches: Iterable[np.ndarray]) -> Iterator[Batch]:
        """Yields the output for each of `pixel_batches`, which hold the selection's images in order."""
        start = 0
        for pixels in pixel_batches:
            rows, start = slice(start, start + len(pixels)), start + len(pixels)
            mask, thresholds = self._mask[:, rows], None
            if self.has_image_thresholds:
                thresholds = (self._thresholds[:, self._parts[rows]] * (mask / mask.sum(0))[..., None]).sum(0)
            yield Batch(*self._compute_logits(pixels, mask), thresholds)

    def _compute_logits(self, pixels: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the logits after the temperature, and before it."""
        task, members = self._predictor.card.task, self._predictor.members
        if not members:
            raw_logits = self._predictor.compute_logits(pixels)
            return raw_logits / np.float32(task.temperature), raw_logits
        logits = list(np.zeros((*mask.shape, len(task.class_names)), np.float32))
        for member, member_logits, is_used in zip(members, logits, mask, strict=True):
            if is_used.any():
                member_logits[is_used] = member.compute_logits(pixels[is_used])
        raw_tasks = [each.remove_calibration() for each in self._tasks]
        return task.combine_logits(logits, self._tasks, mask), task.combine_logits(logits, raw_tasks, mask)
