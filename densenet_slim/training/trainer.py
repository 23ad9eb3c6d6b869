"""The trainer's entry point."""

import contextlib
import functools
import math
import os
from collections.abc import Callable

import tensorflow as tf

from densenet_slim.checkpoints import loading, storage, training_set
from densenet_slim.checkpoints.importers import resolver
from densenet_slim.checkpoints.model_card import FOLD_KEY, LoadedCheckpoint
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.data import store_factory
from densenet_slim.training import head_fitting, initialization, logger, memory
from densenet_slim.training.config import planning, recipe_selection
from densenet_slim.training.config.options import TrainingResult, TrainOptions
from densenet_slim.training.config.recipes import FITTED_HEAD
from densenet_slim.training.distribution import Cluster, create_cluster
from densenet_slim.training.loop import TrainingLoop
from densenet_slim.training.optimization import optimizers
from densenet_slim.training.run_directory import flag_file, reporting, resuming, run_comparison
from densenet_slim.training.state import TrainingState
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError, extract_error_message


def train_model(
    options: TrainOptions, cluster: Cluster | None = None, on_start: Callable[[], None] | None = None
) -> TrainingResult:
    """Starts the run in `options.train_dir`, or resumes it.

    It changes no process-wide setting. On the main thread, SIGINT and SIGTERM save a checkpoint and make it return
    with `interrupted` set; the caller's handlers are restored on return.

    Args:
        options: The trainer's flags.
        cluster: The devices to use, by default those that `options` and TF_CONFIG select.
        on_start: Called on the chief once the options are accepted and flags.txt is written.

    Raises:
        UserError: For invalid options or data, a checkpoint of another run, divergence, or exhausted memory or disk.
    """
    if not tf.executing_eagerly():
        raise UserError("train_model needs eager execution; call it outside tf.Graph contexts and tf.function")
    train_dir, cluster = files.make_absolute(options.train_dir), cluster or create_cluster(options)
    _check_folds(train_dir)
    resuming.check_directory(train_dir, list_input_paths(options))
    with resuming.lock_directory(train_dir) if cluster.is_chief else contextlib.nullcontext():
        loop = create_loop(options, cluster, train_dir)
        if cluster.is_chief and not (loop.is_finished and loop.plan.is_resumed):
            flag_file.write_flag_file(train_dir, loop.plan, loop.step)
        if cluster.is_chief and on_start:
            on_start()
        try:
            with contextlib.ExitStack() as stack:
                subsets = filter(None, (loop.plan.train, loop.plan.validation))
                for records in dict.fromkeys(subset.records for subset in subsets):
                    stack.enter_context(records.report_corrupt_records())
                signal_number = loop.run()
        except tf.errors.ResourceExhaustedError as error:
            if "No space left" in error.message:
                reason = extract_error_message(error.message)[:300]  # names the file, which can be in XLA's cache
                raise UserError(f"the disk is full: {reason}. Earlier checkpoints are intact") from None
            raise memory.create_memory_error(loop.plan, "the device refused an allocation") from None
        except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
            if not os.environ.get("TF_CONFIG"):
                raise
            reason = extract_error_message(error.message)[:200]
            raise UserError(f"lost a worker ({reason}); restart them all to resume") from None
        result = _create_result(loop, signal_number)
    if result.interrupted:
        logger.info("Stopped and saved at step %d. The same command resumes.", result.step)
        return result
    if result.stopped_early and options.early_stopping_patience:
        logger.info(
            "Stopped early, since validation has not improved in %d validations. To continue, raise or omit "
            "--early_stopping_patience.",
            loop.progress.validations_since_best,
        )
    logger.info("Finished at step %d: %s", result.step, train_dir)
    if result.best_step is not None:
        best_directory = os.path.join(train_dir, storage.BEST_DIRECTORY)
        logger.info("Best on validation, at step %d: %s", result.best_step, best_directory)
    return result


def list_input_paths(options: TrainOptions) -> list[str]:
    """Returns --dataset_dir if it has class directories or is a CSV: no output may be written into it."""
    return [options.dataset_dir] if options.dataset_dir and store_factory.is_source(options) else []


def _check_folds(train_dir: str) -> None:
    for directory in resolver.list_fold_directories(train_dir):
        for prefix in storage.list_checkpoints(directory)[:1]:
            if (card := storage.read_card(prefix)) and FOLD_KEY in (card.run or {}):
                raise UserError(
                    f"{train_dir} holds the folds of a cross-validation; resume them with --num_folds and without "
                    "--fold_index, or use another --train_dir"
                )


def _create_result(loop: TrainingLoop, signal_number: int) -> TrainingResult:
    directories, progress = (loop.train_dir, os.path.join(loop.train_dir, storage.BEST_DIRECTORY)), loop.progress
    last, best = (next(iter(storage.list_checkpoints(directory)), None) for directory in directories)
    best_step = None if progress.best_rank is None else progress.best_step
    metrics, stopped_early = progress.best_metrics, progress.stopped_early
    return TrainingResult(loop.train_dir, last, loop.step, best, best_step, metrics, stopped_early, signal_number)


def create_loop(options: TrainOptions, cluster: Cluster, train_dir: str) -> TrainingLoop:
    """Returns the loop that resumes `train_dir`, or that starts from --checkpoint_path or from random weights."""
    source = None if storage.list_checkpoints(train_dir) else _load_source(options, train_dir)
    restored = resuming.read_latest_checkpoint(train_dir)
    source = None if restored else source
    plan = planning.create_plan(options, cluster, source, restored)
    progress = _resume_progress(restored, plan) if restored else resuming.Progress()
    tensors = restored.tensors if restored else initialization.create_initial_weights(plan)
    if len(set(cluster.all_gather(int(tensors.get(storage.GLOBAL_STEP, 0))))) > 1:
        raise UserError(f"the workers see different checkpoints in --train_dir={train_dir}; all must read the chief's")
    if restored and restored.card.run and cluster.is_chief and not storage.list_checkpoints(train_dir):  # from best/
        training_set.write_training_set(train_dir, plan.training_set)
        storage.write_checkpoint(train_dir, int(tensors[storage.GLOBAL_STEP]), tensors, restored.card, keep=1)
    logger.info("%s", reporting.format_summary(plan))
    memory.check_memory(plan)
    fits_head = plan.recipe.variant == FITTED_HEAD and not restored
    if head := head_fitting.fit_head(plan, tensors) if fits_head else None:
        tensors |= head.weights
    with cluster.strategy.scope():
        slots = functools.partial(optimizers.get_initial_slots, plan.recipe)
        roles = {name: plan.variables.get_role(name) for name in plan.variables.shapes}
        state = TrainingState(roles, tensors, plan.frozen_names, slots, bool(plan.recipe.moving_average_decay))
    return TrainingLoop(plan, state, progress, train_dir, head)


def _load_source(options: TrainOptions, train_dir: str) -> LoadedCheckpoint | None:
    if not options.checkpoint_path:
        return None
    source = loading.load_weights(options.checkpoint_path, LoadOptions(model_name=options.model_name))
    best_directory = os.path.join(train_dir, storage.BEST_DIRECTORY)
    if os.path.realpath(os.path.dirname(source.source)) == os.path.realpath(best_directory):
        raise UserError(f"the run would replace its input {source.source}; choose another --train_dir")
    # Slim restores the raw weights, not their moving averages.
    if source.averaged and recipe_selection.select_recipe_name(options, source, None) == "slim":
        return loading.load_weights(source.source, LoadOptions(model_name=options.model_name, moving_average_decay=0))
    return source


def _resume_progress(restored: resuming.RestoredCheckpoint, plan: planning.TrainingPlan) -> resuming.Progress:
    """Checks that `plan` can resume `restored`, and returns the progress to continue from."""
    progress = restored.progress
    if "validation set" in run_comparison.check_same_run(restored, plan):  # the earlier scores are not comparable
        return resuming.Progress(progress.elapsed_seconds)
    if restored.tensors.get(storage.GLOBAL_STEP, 0) < plan.last_step:
        progress.stopped_early &= progress.validations_since_best >= (plan.options.early_stopping_patience or math.inf)
    return progress
