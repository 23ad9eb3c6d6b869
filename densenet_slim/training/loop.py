"""The training loop: steps, with logging, validation and checkpoints between them."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from densenet_slim.checkpoints import example_sheet, storage, training_set
from densenet_slim.tasks.base import Task
from densenet_slim.tasks.scoring import fitting
from densenet_slim.training import step
from densenet_slim.training.config.planning import PREFERS_LATER_KEY, TrainingPlan
from densenet_slim.training.head_fitting import FittedHead
from densenet_slim.training.inputs.input_pipeline import InputPipeline
from densenet_slim.training.optimization import schedules
from densenet_slim.training.run_directory.background_writer import BackgroundWriter
from densenet_slim.training.run_directory.reporting import Reporter
from densenet_slim.training.run_directory.resuming import Progress
from densenet_slim.training.state import TrainingState
from densenet_slim.training.validation import ValidationScore, Validator
from densenet_slim.utils import gpu
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import ImageSize, format_image_size

_MAX_STEPS_PER_CALL = 20  # under XLA; signals are handled between calls
_MIN_VALIDATION_INTERVAL = 5
# Without one of these, a run stores no pixels of its training images.
_SHEET_FLAGS = {"rotation_degrees", "vertical_flip", "color_jitter", "min_crop_area"}
_DEVICE_PREFETCH = tf.distribute.InputOptions(experimental_per_replica_buffer_size=3)


class TrainingLoop:
    """Runs `plan` from the step in `state`, and writes checkpoints and metrics to `train_dir`.

    A new run's fitted `head` is logged and validated as step 0.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        state: TrainingState,
        progress: Progress,
        directory: str,
        head: FittedHead | None = None,
    ) -> None:
        self.plan, self.state, self.progress, self.train_dir = plan, state, progress, directory
        self.step = self._saved_step = int(plan.cluster.get_local_value(state.step))
        interval = plan.steps_per_epoch * plan.options.validate_every_epochs
        self._validation_interval = max(_MIN_VALIDATION_INTERVAL, interval)
        self._last_save_time = time.monotonic()
        self._start_time = self._last_save_time - progress.elapsed_seconds
        self._start_time -= head.results.seconds if head else 0
        self._head, self._unlogged_calls = head, [head.results] if head else []
        self._directories_with_training_set: set[str] = set()
        self._current_score: ValidationScore | None = None  # of the current weights, at full size
        self._signal_number = 0
        self._interrupted = False

    def run(self) -> int:
        """Trains until the last step, early stopping or a signal. Returns the signal's number, or 0."""
        with (
            contextlib.closing(Reporter(self.plan, self.train_dir, self.step)) as self._reporter,
            self._catch_signals(),
            contextlib.closing(BackgroundWriter()) as self._writer,
            gpu.disable_tf32() if self.plan.compute.dtype == tf.float32 else contextlib.nullcontext(),
        ):
            if self._head:
                scores = self._record_score(self._head.score) if self._head.score else {}
                self._log_metrics(self.plan.card.transform.size, scores)
                if self.is_finished:
                    self._save_checkpoint(self.train_dir)
                    self._writer.wait_for_tasks()
            while not self.is_finished:
                self._train_at_one_size()
        return self._signal_number or signal.SIGTERM if self._interrupted else 0

    @property
    def is_finished(self) -> bool:
        """Whether `run` would take no further step."""
        return self._interrupted or self.progress.stopped_early or self.step >= self.plan.last_step

    @contextlib.contextmanager
    def _catch_signals(self) -> Iterator[None]:
        def handle_signal(signal_number: int, _: object) -> None:
            self._signal_number = signal_number
            signal.signal(signal.SIGINT, previous_handlers.get(signal.SIGINT, handle_signal))  # for a second Ctrl-C

        # Only the main thread can install a handler, and one that Python did not install cannot be restored.
        is_main_thread = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main_thread}
        previous_handlers = {number: handler for number, handler in handlers.items() if handler is not None}
        for signal_number in previous_handlers:
            signal.signal(signal_number, handle_signal)
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def _train_at_one_size(self) -> None:
        plan, options, transform = self.plan, self.plan.options, self.plan.card.transform
        remaining_stages = (stage for stage in plan.resizing_stages if self.step < stage[1])
        size, resize_step = next(remaining_stages, (transform.size, None))
        settings = plan.augmentation, size, plan.global_batch, options.seed, plan.compute.jit_compile
        can_gather = plan.compute.jit_compile or not plan.cluster.on_gpu  # uint8 images, on the step's device
        pipeline = InputPipeline(plan.train, transform, *settings, allows_resident_images=can_gather)
        validator = Validator(plan, self.state, plan.validation, size) if plan.validation else None
        run_steps = step.build_step_runner(plan, self.state, pipeline)
        dataset_fn = functools.partial(pipeline.create_dataset, self.step)
        iterator = iter(plan.cluster.strategy.distribute_datasets_from_function(dataset_fn, _DEVICE_PREFETCH))
        first_batch = next(iterator)
        if not self.step and plan.cluster.is_chief and _SHEET_FLAGS & options.overrides.keys():
            preview = functools.partial(pipeline.preview_batch, plan.cluster.get_local_value(first_batch))
            self._writer.submit_task(
                lambda: example_sheet.write_sheet(self.train_dir, preview(example_sheet.IMAGE_COUNT))
            )
        batches = itertools.chain([first_batch], iterator)
        while not self.is_finished and self.step != resize_step:
            next_log = (self.step // options.log_every_n_steps + 1) * options.log_every_n_steps
            next_validation = self._get_next_validation_step()
            step_count = min(next_log, next_validation, resize_step or next_log) - self.step
            step_count = min(step_count, _MAX_STEPS_PER_CALL if plan.compute.jit_compile else 1)
            results = run_steps(batches, step_count, bool(self._signal_number))
            self.step, self._interrupted = self.step + step_count, results.is_stop_requested
            self._current_score = None
            if not math.isfinite(results.mean_loss):
                raise self._create_divergence_error("loss")
            self._unlogged_calls.append(results)
            self._reporter.advance(step_count)
            if self.step in (next_log, next_validation) or self._interrupted:
                scores = self._validate(validator) if validator and self.step == next_validation else {}
                self._log_metrics(size, scores)
            if 0 < options.save_interval_secs <= time.monotonic() - self._last_save_time:
                self._save_checkpoint(self.train_dir)
        if self.is_finished:  # before `iterator` is released: TensorFlow can take a minute to close a device's iterator
            if self.step > self._saved_step:
                self._save_checkpoint(self.train_dir)
            self._writer.wait_for_tasks()

    def _get_next_validation_step(self) -> int:
        validation_count = math.floor((self.step + 0.5) / self._validation_interval)
        nearest = math.ceil((validation_count + 1) * self._validation_interval - 0.5)  # ties round down
        nearest += nearest + 1 == self.plan.total_steps  # the run's length may have been rounded up
        return int(min(max(nearest, self.step + 1), self.plan.last_step))

    def _validate(self, validator: Validator) -> dict[str, float]:
        score = validator.run()
        if not math.isfinite(score.scores["validation_loss"]):
            raise self._create_divergence_error("validation loss")
        if validator.image_size != self.plan.card.transform.size:  # not the score of the checkpoint at its card's size
            return score.scores
        return self._record_score(score)

    def _record_score(self, score: ValidationScore) -> dict[str, float]:
        self._current_score, progress = score, self.progress
        progress.validations_since_best += 1
        if progress.best_rank is None or score.rank > progress.best_rank:
            progress.best_rank, progress.validations_since_best = score.rank, 0
        is_equivalent = (
            self.plan.origin.get(PREFERS_LATER_KEY) and score.rank[0] + score.margin >= progress.best_rank[0]
        )
        if is_equivalent or not progress.validations_since_best:
            progress.best_step, progress.best_metrics = self.step, score.scores
            self._save_checkpoint(os.path.join(self.train_dir, storage.BEST_DIRECTORY))
        if progress.validations_since_best >= (self.plan.options.early_stopping_patience or math.inf):
            progress.stopped_early = True
        return score.scores

    def _log_metrics(self, size: ImageSize, scores: dict[str, float]) -> None:
        plan, (counts, losses, seconds, waits, _) = self.plan, np.array(self._unlogged_calls).T
        self._unlogged_calls, step_index = [], max(self.step - 1, 0)
        row = {
            "step": self.step,
            "epoch": round(self.step / plan.steps_per_epoch, 4),
            "seconds": round(time.monotonic() - self._start_time, 3),
            "loss": float(np.average(losses, weights=counts)),
            "images_per_second": float(plan.global_batch * counts.sum() / seconds.sum()),
            "input_wait_fraction": round(float(waits.sum() / seconds.sum()), 3),
            "image_size": size if isinstance(size, int) else format_image_size(size),
        }
        row |= {"peak_memory_mb": gpu.get_peak_memory() >> 20} if plan.cluster.on_gpu else {}

        def write_row() -> dict[str, Any]:
            with tf.device("CPU:0"):
                rate = schedules.compute_learning_rate(
                    plan.recipe, tf.constant(step_index), plan.steps_per_epoch, plan.total_steps
                )
            self._reporter.write_metrics(complete_row := row | {"learning_rate": float(rate)} | scores)
            return complete_row

        if not plan.options.on_metrics:
            self._writer.submit_task(write_row)
        elif any(plan.cluster.all_gather(int(bool(plan.options.on_metrics(write_row()))))):
            self.progress.stopped_early = True

    def _save_checkpoint(self, directory: str) -> None:
        plan, progress, is_latest = self.plan, self.progress, directory == self.train_dir
        if plan.cluster.is_chief:
            self._writer.wait_for_tasks()  # so that at most one copy of the state waits for the disk
            tensors = self.state.to_tensors(plan.cluster.strategy)
            if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
                raise self._create_divergence_error("weights")
            progress.elapsed_seconds = time.monotonic() - self._start_time
            progress.is_finished = progress.stopped_early or self.step >= plan.last_step
            run = plan.describe_run() | {"progress": progress.to_dict()}
            if directory not in self._directories_with_training_set:
                training_set.write_training_set(directory, plan.training_set)
                self._directories_with_training_set.add(directory)
            keep, saved_step = plan.options.max_checkpoints if is_latest else 1, self.step
            score = self._current_score

            def write_checkpoint() -> None:
                task = _calibrate_task(plan, score) if score else plan.card.task
                fitted = {"cross_fitted_thresholds": rows} if (rows := task.cross_fitted_thresholds) else {}
                card = dataclasses.replace(plan.card, run=run | fitted, task=task)
                storage.write_checkpoint(directory, saved_step, tensors, card, keep)

            if is_latest:
                self._writer.submit_task(self._reporter.flush_metrics)
            self._writer.submit_task(write_checkpoint)
        if is_latest:
            self._saved_step, self._last_save_time = self.step, time.monotonic()

    def _create_divergence_error(self, quantity: str) -> UserError:
        self._writer.wait_for_tasks()
        status = f"The checkpoint of step {self._saved_step} is intact" if self._saved_step else "Nothing was saved"
        return UserError(f"the {quantity} turned NaN or infinite at step {self.step}. {status}; lower --learning_rate")


def _calibrate_task(plan: TrainingPlan, score: ValidationScore) -> Task:
    unit_hashes = fitting.get_unit_hashes(*score.examples.get_hashes())
    return plan.card.task.calibrate(
        score.logits, score.examples.get_labels(), unit_hashes, plan.options.threshold_target
    )
