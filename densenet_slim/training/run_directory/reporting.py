"""A run's output: its summary, a progress bar or slim's log lines, metrics.jsonl and TensorBoard events."""

import json
import math
import os
import sys
from typing import Any

import tensorflow as tf
from tqdm import tqdm

from densenet_slim.training import logger
from densenet_slim.training.config.planning import TrainingPlan
from densenet_slim.training.config.recipes import FITTED_HEAD
from densenet_slim.training.run_directory.resuming import METRICS_FILENAME
from densenet_slim.utils import files
from densenet_slim.utils.image_size import format_image_size

_TAGS = {"loss": "total_loss", "learning_rate": "learning_rate", "images_per_second": "images_per_second"}


def format_summary(plan: TrainingPlan) -> str:
    """Returns a table of the network's stages, followed by the data, the recipe and the device."""
    card, recipe, options = plan.card, plan.recipe, plan.options
    shapes, moving_names = plan.variables.shapes, plan.variables.moving_names
    sizes = {name: math.prod(shape) for name, shape in shapes.items() if name not in moving_names}
    lines = [f"{card.spec.name:<22}{'output':>14}{'parameters':>13}"]
    for stage, tensor in plan.variables.outputs.end_points.items():
        if count := sum(size for name, size in sizes.items() if stage in name.split("/")[1:2]):
            lines.append(f"  {stage:<20}{'x'.join(map(str, tensor.shape[1:])):>14}{count:>13,}")
    trainable_count = sum(size for name, size in sizes.items() if name not in plan.frozen_names)
    suffix = f" ({trainable_count:,} trained)" if plan.frozen_names else ""
    lines.append(f"  {'total':<34}{sum(sizes.values()):>13,}{suffix}")
    validation = f"{len(plan.validation):,}" if plan.validation else "none"
    size, steps, compute = format_image_size(card.transform.size), plan.last_step, plan.compute
    lines.append(f"Data: {len(plan.train):,} images to train on and {validation} to validate, at {size} px")
    if plan.validation:
        lines[-1] += f"; best/ follows {plan.selection_metric}"
    length = f"{steps:,} steps ({steps / plan.steps_per_epoch:.3g} epochs)" if steps < math.inf else "no end"
    name = f"{recipe.name}, from a fitted classifier" if recipe.variant == FITTED_HEAD else recipe.name
    lines.append(f"Recipe: {name}; {recipe.optimizer} at {recipe.learning_rate:.3g}; {length}")
    parts = f" ({recipe.batch_size} x {plan.cluster.replica_count} replicas x {options.accumulation_steps} accumulated)"
    device = f"{'GPU' if plan.cluster.on_gpu else 'CPU'}, {compute.dtype.name}{', XLA' if compute.jit_compile else ''}"
    device += f", {compute.name} backend"
    lines.append(f"Global batch: {plan.global_batch}{parts if plan.global_batch > recipe.batch_size else ''}; {device}")
    return "\n".join(lines)


class Reporter:
    """Shows progress on every worker. Only the chief writes files."""

    def __init__(self, plan: TrainingPlan, train_dir: str, step: int) -> None:
        self._plan, self._path = plan, os.path.join(train_dir, METRICS_FILENAME)
        self._progress_bar = tqdm(
            initial=step, total=plan.last_step, unit="step", smoothing=0.02, disable=not sys.stderr.isatty()
        )
        self._event_writer = None
        self._pending_lines: list[str] = []
        if plan.cluster.is_chief:
            self._event_writer = tf.summary.create_file_writer(train_dir, 1000, 1000 * plan.options.save_summaries_secs)
            self._truncate_metrics(step if plan.is_resumed else -1)

    def _truncate_metrics(self, step: int) -> None:
        """Removes the rows after `step`, and a truncated last row, from metrics.jsonl."""
        lines = files.read_bytes(self._path).splitlines(keepends=True) if tf.io.gfile.exists(self._path) else []
        valid_lines = [line for line in lines if line.endswith(b"}\n") and json.loads(line)["step"] <= step]
        with files.write_atomically(os.path.dirname(self._path), staging_name=".saving-metrics") as staging_directory:
            files.write_bytes(os.path.join(staging_directory, METRICS_FILENAME), b"".join(valid_lines))

    def advance(self, steps: int) -> None:
        self._progress_bar.update(steps)

    def log_message(self, message: str) -> None:
        with tqdm.external_write_mode(sys.stderr):
            logger.info("%s", message)

    def write_metrics(self, row: dict[str, Any]) -> None:
        """Logs `row`, and on the chief appends it to metrics.jsonl and the TensorBoard events."""
        step, speed = int(row["step"]), row["images_per_second"]
        input_wait = f"{row['input_wait_fraction']:.0%} waiting for input"
        if self._progress_bar.disable:
            step_seconds = self._plan.global_batch / speed
            logger.info("global step %d: loss = %.4f (%.3f sec/step), %s", step, row["loss"], step_seconds, input_wait)
        postfix = f"epoch {row['epoch']:.1f}, loss {row['loss']:.3f}, {speed:,.0f} images/s, {input_wait}"
        self._progress_bar.set_postfix_str(postfix, refresh=False)
        scores = {name: name.replace("_", "/", 1) for name in row if name.startswith("validation_")}
        if scores:
            formatted_scores = ", ".join(f"{name.partition('_')[2]} {row[name]:.4f}" for name in scores)
            is_full_size = str(row["image_size"]) == format_image_size(self._plan.card.transform.size)
            size_note = "" if is_full_size else f" at {row['image_size']} px"
            self.log_message(f"Epoch {row['epoch']:.3g}: validation {formatted_scores}{size_note}")
        if self._event_writer:
            self._pending_lines.append(json.dumps(row) + "\n")
            if not files.is_remote(self._path):  # an object store uploads the whole file for each append
                self.flush_metrics()
            values = [{"tag": tag, "simple_value": row[name]} for name, tag in (_TAGS | scores).items()]
            with self._event_writer.as_default(), tf.device("CPU:0"):
                tf.summary.experimental.write_raw_pb(tf.compat.v1.Summary(value=values).SerializeToString(), step)

    def flush_metrics(self) -> None:
        """Appends the pending rows to metrics.jsonl."""
        if lines := "".join(self._pending_lines):
            self._pending_lines = []
            with tf.io.gfile.GFile(self._path, "a") as file:
                file.write(lines)

    def close(self) -> None:
        self._progress_bar.close()
        if self._event_writer:
            self._event_writer.close()
            self.flush_metrics()
