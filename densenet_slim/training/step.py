"""The training step: augment, differentiate, average over replicas, update."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from densenet_slim.nets import functional
from densenet_slim.nets.nets_factory import TRACE_LOCK
from densenet_slim.training.config.backend_selection import compile_if
from densenet_slim.training.config.planning import TrainingPlan
from densenet_slim.training.inputs.input_pipeline import Batch, InputPipeline, set_batch_size
from densenet_slim.training.optimization import optimizers, schedules
from densenet_slim.training.state import EMA_SLOT, TrainingState
from densenet_slim.training.variables import HEAD, KERNELS, MOVING

BATCH_NORM_DECAY = 0.9
_LOSS_SCALE_GROWTH_INTERVAL = 1000
BatchMeans = dict[str, tf.Tensor]  # the loss, each trained group's gradient, and under MOVING the batch's statistics


class StepResults(NamedTuple):
    """What one call of a `StepRunner` did."""

    step_count: float
    mean_loss: float
    seconds: float
    input_wait_seconds: float
    is_stop_requested: bool  # by any worker


StepRunner = Callable[[Iterator[Batch], int, bool], StepResults]


def build_replica_step(plan: TrainingPlan, state: TrainingState, pipeline: InputPipeline) -> Callable[..., tf.Tensor]:
    """Returns `step(batch, stop, resident_images) -> [loss, the mean of stop over the replicas]`."""
    replica_count, xla = plan.cluster.replica_count, plan.compute.jit_compile

    def compute_means(batch: Batch, resident_images: tf.Tensor | None) -> BatchMeans:
        if resident_images is not None:  # On a GPU, only XLA can gather uint8.
            batch = batch | {"images": tf.gather(resident_images, batch["indices"])}
        return _accumulate_gradients(plan, state, pipeline, batch)

    # The all-reduce stays outside XLA, so there the step is two programs instead of one.
    compute_means = compile_if(xla and replica_count > 1, compute_means)
    update = compile_if(xla and replica_count > 1, lambda means: _apply_update(plan, state, means))

    def step(batch: Batch, stop: tf.Tensor, resident_images: tf.Tensor | None = None) -> tf.Tensor:
        means = compute_means(set_batch_size(batch, plan.global_batch // replica_count), resident_images)
        if replica_count > 1:
            means, stop = tf.distribute.get_replica_context().all_reduce("MEAN", (means, tf.identity(stop)))
        return tf.stack([update(means), stop])

    return compile_if(xla and replica_count == 1, step)


def build_step_runner(plan: TrainingPlan, state: TrainingState, pipeline: InputPipeline) -> StepRunner:
    """Returns `run_steps(batches, count, stop)`, which queues `count` steps and then waits for them."""
    cluster, replica_step = plan.cluster, build_replica_step(plan, state, pipeline)
    first_step, resident_spec = int(cluster.get_local_value(state.step)), pipeline.resident_spec
    resident_images = None

    @tf.function(autograph=False)
    def run_step(batch: Batch, stop: tf.Tensor, resident: tf.Tensor | None) -> tf.Tensor:
        # Seeds a network's stateful random ops, such as slim.dropout, in this function's graph only.
        tf.compat.v1.get_default_graph().seed = 1 + plan.options.seed + 1_000_003 * first_step
        with TRACE_LOCK:
            return cluster.get_local_value(cluster.strategy.run(replica_step, (batch, stop, resident)))

    def run_steps(batches: Iterator[Batch], count: int, stop: bool) -> StepResults:
        nonlocal resident_images
        start_time, stop_flag, results = time.monotonic(), tf.identity(float(stop)), []
        blocked_seconds = 0.0
        for _ in range(count):
            request_time, batch, arrival_time = time.monotonic(), next(batches), time.monotonic()
            blocked_seconds += arrival_time - request_time
            if resident_spec is not None and resident_images is None:
                if cluster.replica_count == 1:  # traces the step while another thread decodes the images
                    run_step.get_concrete_function(batch, stop_flag, resident_spec)
                resident_images = pipeline.copy_images_to_devices(cluster.strategy)
            results.append(run_step(batch, stop_flag, resident_images))
        loss, stop_fraction = np.mean(results, 0)
        seconds, last_step_seconds = time.monotonic() - start_time, time.monotonic() - arrival_time
        # Estimates the compute time as `count` times `last_step_seconds`. If a GPU has queued steps, that exceeds
        # `seconds`, and the wait is 0. `blocked_seconds` bounds the wait, so that compilation does not count.
        wait_seconds = min(max(seconds - count * last_step_seconds, 0), blocked_seconds)
        return StepResults(count, float(loss), seconds, wait_seconds, bool(stop_fraction))

    return run_steps


def _accumulate_gradients(
    plan: TrainingPlan, state: TrainingState, pipeline: InputPipeline, batch: Batch
) -> BatchMeans:
    """Returns the mean of `_compute_gradients` over the microbatches of `batch`, computed sequentially."""
    microbatch_count = plan.options.accumulation_steps
    if microbatch_count == 1:
        return _compute_gradients(plan, state, pipeline, batch, 0)
    stacked = tf.nest.map_structure(lambda x: tf.reshape(x, [microbatch_count, -1, *x.shape[1:]]), batch)

    def add_microbatch(microbatch: tf.Tensor, totals: BatchMeans) -> tuple[tf.Tensor, BatchMeans]:
        examples = tf.nest.map_structure(lambda x: x[microbatch], stacked)
        means = _compute_gradients(plan, state, pipeline, examples, microbatch)
        with tf.control_dependencies(list(means.values())):
            return microbatch + 1, {name: total + means[name] / microbatch_count for name, total in totals.items()}

    zeros = {"loss": tf.zeros([])} | {role: tf.zeros(sum(group.sizes)) for role, group in state.groups.items()}
    return tf.while_loop(lambda index, _: index < microbatch_count, add_microbatch, (0, zeros), parallel_iterations=1)[
        1
    ]


def _compute_gradients(
    plan: TrainingPlan, state: TrainingState, pipeline: InputPipeline, batch: Batch, microbatch: tf.Tensor | int
) -> BatchMeans:
    recipe, compute = plan.recipe, plan.compute
    images, partner_fraction = compute.compile_pixel_function(pipeline.augment_batch)(batch, compute.dtype)
    vectors = state.read_groups(compute.dtype)
    mode = functional.Mode(
        True, compute.backend, recipe.dropout_keep_prob, lambda scope: f"{scope}/moving_mean" in state.frozen_weights
    )
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    stream = tf.cast(tf.cast(replica, tf.int32) * plan.options.accumulation_steps + microbatch, tf.int64)
    seed = tf.stack([(plan.options.seed << 32) + tf.constant(0, tf.int64), state.step * 2**20 + stream])
    weights = state.split_weights(vectors, compute.backend)
    outputs = functional.apply(plan.card.spec, weights, images, mode, seed, plan.card.num_classes)

    def compute_loss(logits: tf.Tensor) -> tf.Tensor:
        task, labels = plan.card.task, batch["labels"]
        example_losses = task.compute_losses(logits, labels, recipe.label_smoothing, plan.class_weights)
        if partner_fraction is not None:
            partner_losses = task.compute_losses(logits, labels[::-1], recipe.label_smoothing, plan.class_weights)
            example_losses += (partner_losses - example_losses) * partner_fraction[:, 0]
        return tf.reduce_mean(example_losses) / plan.unmasked_fraction

    means = {"loss": compute_loss(outputs.logits)}
    if "AuxLogits" in outputs.end_points:  # slim's weight for an auxiliary classifier
        means["loss"] += 0.4 * compute_loss(tf.cast(outputs.end_points["AuxLogits"], tf.float32))
    for name, (l1, l2) in (plan.variables.penalties or {}).items() if not recipe.decay_everything else ():
        value = tf.cast(weights[name], tf.float32)
        means["loss"] += l1 * tf.reduce_sum(tf.abs(value)) + l2 * tf.nn.l2_loss(value)
    scale = state.loss_scale.read_value() if compute.dtype == tf.float16 else None
    trainable_vectors = [vectors[role] for role in state.trainable_groups]
    gradients = tf.gradients(means["loss"], trainable_vectors, scale, unconnected_gradients="zero")
    for role, gradient in zip(state.trainable_groups, gradients, strict=True):
        means[role] = tf.cast(gradient, tf.float32) if scale is None else tf.cast(gradient, tf.float32) / scale
    if MOVING in state.groups:
        scopes = dict.fromkeys(name.rpartition("/")[0] for name in state.groups[MOVING].shapes)
        means[MOVING] = tf.concat([moment for scope in scopes for moment in outputs.moments[scope]], 0)
    return means


def _apply_update(plan: TrainingPlan, state: TrainingState, means: BatchMeans) -> tf.Tensor:
    """Applies one update. Returns the loss with weight decay, or NaN if the batch statistics are not finite."""
    recipe, step = plan.recipe, state.step.read_value()
    loss, gradients = means["loss"], {role: means[role] for role in state.trainable_groups}
    decayed_roles = (KERNELS, HEAD) if plan.variables.penalties is None else ()
    for role, group in state.trainable_groups.items():
        if recipe.weight_decay and (recipe.decay_everything or role in decayed_roles):
            loss += recipe.weight_decay * tf.nn.l2_loss(group.values)
            gradients[role] += recipe.weight_decay * group.values

    def apply_gradients() -> None:
        rate = schedules.compute_learning_rate(recipe, step, plan.steps_per_epoch, plan.total_steps)
        for role, group in state.trainable_groups.items():
            optimizers.apply_gradient(recipe, role, group, gradients[role], rate, step, plan.compute)

    if plan.compute.dtype == tf.float16:  # a step whose gradients overflow is skipped, and the loss scaled down
        finite = tf.math.is_finite(tf.add_n([tf.reduce_sum(gradient) for gradient in gradients.values()]))
        tf.cond(finite, apply_gradients, lambda: None)
        growth = tf.where((step + 1) % _LOSS_SCALE_GROWTH_INTERVAL == 0, 2.0, 1.0)
        state.loss_scale.assign(tf.maximum(state.loss_scale * tf.where(finite, growth, 0.5), 1))
    else:
        apply_gradients()
    completed = tf.cast(step, tf.float32)
    if MOVING in state.groups:  # the first batches outweigh the starting values, so that short runs evaluate well
        decay = tf.minimum(BATCH_NORM_DECAY, completed / (completed + 3))
        _update_moving_average(state.groups[MOVING].values, means[MOVING], decay)
        loss = tf.where(tf.math.is_finite(tf.reduce_sum(state.groups[MOVING].values)), loss, float("nan"))
    for group in state.groups.values() if recipe.moving_average_decay else ():
        decay = tf.minimum(recipe.moving_average_decay, (1 + completed) / (10 + completed))
        _update_moving_average(group.slots[EMA_SLOT], group.values, decay)
    state.step.assign(step + 1)
    return loss


def _update_moving_average(average: tf.Variable, value: tf.Tensor, decay: tf.Tensor) -> None:
    average.assign_sub((average - value) * (1 - decay))
