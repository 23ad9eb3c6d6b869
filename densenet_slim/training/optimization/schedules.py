"""The learning rate and the image size as functions of the step."""

import math

import tensorflow as tf

from densenet_slim.nets.specs import NetworkSpec
from densenet_slim.training.config.recipes import Recipe
from densenet_slim.utils.image_size import ImageSize, normalize_image_size, to_shape

_RESIZING_STAGES = ((0.35, 0.5), (0.7, 0.75))  # (fraction of the run, fraction of the image side)


def compute_learning_rate(
    recipe: Recipe, step: tf.Tensor, steps_per_epoch: float, total_steps: int | None
) -> tf.Tensor:
    """Returns the float32 learning rate of the update that follows `step` completed steps."""
    step, decay_type = tf.cast(step, tf.float64), recipe.learning_rate_decay_type
    decay_steps = max(1, int(steps_per_epoch * recipe.num_epochs_per_decay))
    rate = tf.constant(recipe.learning_rate, tf.float64)
    if decay_type == "exponential":
        rate *= tf.constant(recipe.learning_rate_decay_factor, tf.float64) ** (step // decay_steps)
    elif decay_type == "polynomial":
        rate += (recipe.end_learning_rate - rate) * tf.minimum(step / decay_steps, 1)
    elif decay_type == "linear" and total_steps:
        rate *= 1 - step / total_steps
    elif decay_type == "steps" and total_steps:
        for fraction in recipe.milestones:
            rate = tf.where(step >= round(fraction * total_steps), rate / 10, rate)
    if recipe.warmup_epochs:
        rate = tf.minimum(rate, recipe.learning_rate * step / (steps_per_epoch * recipe.warmup_epochs))
    return tf.cast(rate, tf.float32)


def list_resizing_stages(total_steps: int | None, size: ImageSize, spec: NetworkSpec) -> list[tuple[ImageSize, int]]:
    """Returns each reduced image size of progressive resizing, and the step at which it ends."""
    stages, multiple = [], 4 if spec.default_image_size <= 64 else 32
    if total_steps and total_steps >= 300:  # a new size costs seconds of tracing
        for fraction, scale in _RESIZING_STAGES:
            height, width = (round(side * scale / multiple) * multiple for side in to_shape(size))
            if height * width < math.prod(to_shape(size)) and min(height, width) >= 4 * multiple:
                stages.append((normalize_image_size((height, width)), round(fraction * total_steps)))
    return stages
