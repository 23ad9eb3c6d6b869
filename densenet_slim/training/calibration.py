"""Validates a run's target sensitivity or specificity, and stores what validation fitted in its model cards."""

import dataclasses
from typing import Any

import numpy as np

from densenet_slim.checkpoints.model_card import CROSS_FIT_KEY, POSITIVE_CLASS_KEY, TARGET_KEY, ModelCard
from densenet_slim.data.identity import IdentitySet
from densenet_slim.tasks.scoring import fitting
from densenet_slim.training import logger
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.inputs import example_selection
from densenet_slim.training.inputs.examples import Examples, JoinedSplits
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.text import truncate_text


def check_target(options: TrainOptions, card: ModelCard, validation: Examples | None) -> None:
    """Raises UserError unless `validation` can fit thresholds for the target in `options`, if there is one."""
    is_two_class = card.num_classes == 2 and not card.multi_label
    if options.positive_class is not None and not is_two_class:
        raise UserError("--positive_class applies only to single-label data with two classes")
    choices = " or ".join(map(repr, card.class_names[:2]))
    if options.positive_class not in (None, *card.class_names):
        raise UserError(f"--positive_class={options.positive_class} is not a class; choose {choices}")
    if not options.threshold_target:
        return
    if len(options.threshold_target) > 1:
        raise UserError("pass --target_sensitivity or --target_specificity, not both: one threshold decides the two")
    flag = f"--target_{next(iter(options.threshold_target))}"
    if not (is_two_class or card.multi_label):
        raise UserError(f"{flag} needs two classes or multi-label data, but the data has {card.num_classes} classes")
    if is_two_class and options.positive_class is None:
        raise UserError(f"{flag} needs --positive_class, the class to detect: {choices}")
    if validation is None:
        raise UserError(f"{flag} needs validation data; set --validation_fraction")
    labels, minimum = validation.labels[validation.indices].reshape(len(validation), -1), fitting.MIN_THRESHOLD_EXAMPLES
    is_unfitted = np.minimum((labels == 1).sum(0), (labels == 0).sum(0)) < minimum
    requirement = f"{flag} needs {minimum} positive and {minimum} negative validation images of a class"
    if is_unfitted.all():
        fold = f" of fold {options.fold_index}" if options.num_folds else ""
        raise UserError(f"{requirement}, which the {len(validation):,} images{fold} lack; raise --validation_fraction")
    if is_unfitted.any():
        names = truncate_text(", ".join(np.array(card.class_names)[is_unfitted]), 300)
        logger.warning("%s. These classes have fewer, and keep the threshold 0.5: %s", requirement, names)


def check_later_folds(
    options: TrainOptions, records: JoinedSplits, card: ModelCard, recipe: str, trained_on: IdentitySet
) -> None:
    """Applies `check_target` to the folds after fold 0, so that none is refused after hours of training."""
    if options.threshold_target and options.fold_index == 0:
        for index in range(1, options.num_folds or 0):
            fold_options = dataclasses.replace(options, fold_index=index)
            _, validation = example_selection.select_examples(fold_options, records, card, recipe, trained_on)
            check_target(fold_options, card, validation)


def create_card(
    card: ModelCard, run: dict[str, Any], options: TrainOptions, validation: tuple[Examples, np.ndarray] | None
) -> ModelCard:
    """Returns the model card of one checkpoint.

    Args:
        card: The plan's card.
        run: The settings and the progress to store.
        options: Gives the target and the positive class.
        validation: Validation examples and their logits [N, classes] under the checkpoint's weights. With None, the
            card has no temperature and no thresholds.
    """
    if options.positive_class is not None:
        run = run | {POSITIVE_CLASS_KEY: card.class_names.index(options.positive_class)}
    if validation is None:
        return dataclasses.replace(card, run=run)
    (examples, logits), target = validation, None
    if options.threshold_target:
        target = fitting.Target(options.target_sensitivity, options.target_specificity, run.get(POSITIVE_CLASS_KEY, 1))
        run = run | {TARGET_KEY: options.threshold_target}
    fitted = fitting.fit_postprocessing(logits, examples.labels[examples.indices], *examples.get_hashes(), target)
    if fitted.cross_fitted_thresholds:
        run = run | {CROSS_FIT_KEY: fitted.cross_fitted_thresholds}
    return dataclasses.replace(card, temperature=fitted.temperature, thresholds=fitted.thresholds, run=run)
