"""Muon (Jordan et al., 2024) on kernels of fixed norm. Kernels of similar shape are orthogonalized as a batch."""

import collections
import math

import tensorflow as tf

from densenet_slim.training.state import ParameterGroup

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 4


def orthogonalize(matrices: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Moves each singular value of `matrices` [N, rows, columns] toward 1 by Newton-Schulz iteration in `dtype`."""
    x = tf.cast(tf.math.l2_normalize(matrices, [1, 2], 1e-30), dtype)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = tf.matmul(x, x, transpose_a=True)
        x = x @ (a * tf.eye(x.shape[2], dtype=dtype) + b * gram + c * (gram @ gram))
    return tf.cast(x, tf.float32)


def compute_next_values(
    group: ParameterGroup, direction: tf.Tensor, learning_rate: tf.Tensor, dtype: tf.DType
) -> tf.Tensor:
    """Returns the group's flat values after one step along the flat `direction`.

    Each kernel is first rescaled to a fixed norm, which is valid only if batch normalization follows it.
    """
    stacks = collections.defaultdict(list)
    for index, shape in enumerate(group.shapes.values()):
        stacks[shape[-1], math.prod(shape[:-1]).bit_length()].append(index)
    kernels, directions = tf.split(group.values.read_value(), group.sizes), tf.split(direction, group.sizes)
    for (columns, _), indices in stacks.items():
        sizes = [group.sizes[index] for index in indices]
        current, updates = (_stack_kernels([parts[i] for i in indices], columns) for parts in (kernels, directions))
        rescaled = tf.math.l2_normalize(current, [1, 2]) * math.sqrt(columns)
        updated = rescaled - learning_rate * orthogonalize(updates, dtype)
        pieces = tf.split(tf.reshape(updated, [-1]), [length for size in sizes for length in (size, max(sizes) - size)])
        for index, piece in zip(indices, pieces[::2], strict=True):
            kernels[index] = piece
    return tf.concat(kernels, 0)


def apply_cpu_kernel(
    group: ParameterGroup, velocity: tf.Variable, gradient: tf.Tensor, learning_rate: tf.Tensor, momentum: float
) -> None:
    """Updates `velocity` by Nesterov's rule, and `group` as `compute_next_values` does, in one float32 op."""
    from densenet_slim.backends.cpu import muon  # Numba is slow to import

    shapes = [(math.prod(shape[:-1]), shape[-1]) for shape in group.shapes.values()]
    state = group.values.read_value(), velocity.read_value()
    next_values, next_velocity = muon.compute_next_state(
        state, gradient, shapes, (*_QUINTIC, _ITERATIONS), learning_rate, momentum
    )
    group.values.assign(next_values)
    velocity.assign(next_velocity)


def _stack_kernels(parts: list[tf.Tensor], columns: int) -> tf.Tensor:
    """Stacks flat kernels as [N, rows, columns], and pads the shorter ones with rows of zeros."""
    max_size = max(part.shape[0] for part in parts)
    padded = [piece for part in parts for piece in (part, tf.zeros(max_size - part.shape[0]))]
    return tf.reshape(tf.concat(padded, 0), [len(parts), -1, columns])
