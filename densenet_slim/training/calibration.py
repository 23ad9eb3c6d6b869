"""Checks that a run's validation data can fit thresholds for its target sensitivity or specificity."""

import dataclasses
from collections.abc import Callable

from densenet_slim.tasks.base import Task
from densenet_slim.tasks.scoring.fitting import MIN_THRESHOLD_EXAMPLES
from densenet_slim.training import logger
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.inputs.examples import Examples
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.text import truncate_text


def check_target(
    options: TrainOptions,
    task: Task,
    validation: Examples | None,
    select_validation: Callable[[TrainOptions], Examples | None],
) -> None:
    """Raises UserError unless `validation` suffices for the target in `options`, if there is one.

    Fold 0 checks the later folds too, with `select_validation`, so that none is refused after hours of training.
    """
    flag = "--target_sensitivity" if options.target_sensitivity else "--target_specificity"
    folds = range(options.num_folds or 0) if options.fold_index == 0 else [options.fold_index]
    for index in folds if options.threshold_target else ():
        examples = (
            validation
            if index == options.fold_index
            else select_validation(dataclasses.replace(options, fold_index=index))
        )
        try:
            names = task.check_target(
                flag, options.positive_class is not None, examples.get_labels() if examples else None
            )
        except UserError as error:
            raise UserError(f"fold {index}: {error}" if options.num_folds else error) from None
        if names:
            message = "%s needs %d positive and negative validation images. These classes keep the threshold 0.5: %s"
            logger.warning(message, flag, MIN_THRESHOLD_EXAMPLES, truncate_text(", ".join(names), 300))
