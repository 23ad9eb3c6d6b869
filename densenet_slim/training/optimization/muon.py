"""Muon (Jordan et al., 2024), with steps relative to each kernel's norm.

Kernels of similar shape are orthogonalized as a batch.
"""

import collections
import itertools
import math

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from densenet_slim.nets.backend import Backend
from densenet_slim.training.state import ParameterGroup

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 4
_MAX_STACKS = 3  # each takes about 25 kernel launches on a GPU


def orthogonalize(matrices: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Moves each singular value of `matrices` [N, rows, columns] toward 1 by Newton-Schulz iteration in `dtype`."""
    x = tf.cast(tf.math.l2_normalize(matrices, [1, 2], 1e-30), dtype)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = tf.matmul(x, x, transpose_a=True)
        x = x @ (a * tf.eye(x.shape[2], dtype=dtype) + b * gram + c * (gram @ gram))
    return tf.cast(x, tf.float32)


def compute_next_values(
    group: ParameterGroup,
    direction: tf.Tensor,
    learning_rate: tf.Tensor,
    dtype: tf.DType,
    is_compiled: bool = False,
    keeps_scale: bool = False,
) -> tf.Tensor:
    """Returns the group's flat values after one step along the flat `direction`.

    Each kernel is first rescaled to a fixed norm, which is valid only if the batch's statistics normalize its output.
    With `keeps_scale`, the step is scaled to the kernel instead.
    """
    shapes = [(math.prod(shape[:-1]), shape[-1]) for shape in group.shapes.values()]
    kernels, directions = (Backend().split_weights(flat, shapes) for flat in (group.values.read_value(), direction))
    for indices in _assign_stacks(shapes):
        current, updates = (_stack_matrices([parts[i] for i in indices]) for parts in (kernels, directions))
        fixed_norms = [[[math.sqrt(shapes[i][1])]] for i in indices]
        steps = learning_rate * orthogonalize(updates, dtype)
        if keeps_scale:
            updated = current - steps * (tf.norm(current, axis=(1, 2), keepdims=True) / fixed_norms)
        else:
            updated = tf.math.l2_normalize(current, [1, 2]) * fixed_norms - steps
        if is_compiled:  # or XLA would compute each slice in a kernel of its own
            updated = xla.optimization_barrier(updated)[0]
        for position, index in enumerate(indices):
            rows, columns = shapes[index]
            kernels[index] = tf.reshape(tf.slice(updated, [position, 0, 0], [1, rows, columns]), [-1])
    return tf.concat(kernels, 0)


def _assign_stacks(shapes: list[tuple[int, int]]) -> list[list[int]]:
    """Partitions the indices of the matrix `shapes` into at most _MAX_STACKS lists, with little padding."""

    def count_products(indices: list[int]) -> int:
        rows, columns = map(max, zip(*(shapes[index] for index in indices), strict=True))
        return len(indices) * rows * columns**2

    def count_added_products(pair: tuple[list[int], list[int]]) -> int:
        return count_products(pair[0] + pair[1]) - count_products(pair[0]) - count_products(pair[1])

    by_size = collections.defaultdict(list)
    for index, (rows, columns) in enumerate(shapes):
        by_size[rows.bit_length(), columns].append(index)
    stacks = list(by_size.values())
    while len(stacks) > _MAX_STACKS:
        first, second = min(itertools.combinations(stacks, 2), key=count_added_products)
        stacks.remove(second)
        first += second
    return stacks


def apply_cpu_kernel(
    group: ParameterGroup,
    velocity: tf.Variable,
    gradient: tf.Tensor,
    learning_rate: tf.Tensor,
    momentum: float,
    keeps_scale: bool,
) -> None:
    """Updates `velocity` by Nesterov's rule, and `group` as `compute_next_values` does, in one float32 op."""
    from densenet_slim.backends.cpu.training import muon  # Numba is slow to import

    shapes = [(math.prod(shape[:-1]), shape[-1]) for shape in group.shapes.values()]
    state = group.values.read_value(), velocity.read_value()
    next_values, next_velocity = muon.compute_next_state(
        state, gradient, shapes, (*_QUINTIC, _ITERATIONS), learning_rate, momentum, keeps_scale
    )
    group.values.assign(next_values)
    velocity.assign(next_velocity)


def _stack_matrices(matrices: list[tf.Tensor]) -> tf.Tensor:
    """Returns [N, rows, columns], with the smaller matrices padded with zeros."""
    rows, columns = (max(matrix.shape[axis] for matrix in matrices) for axis in (0, 1))
    return tf.stack([tf.pad(x, [[0, rows - x.shape[0]], [0, columns - x.shape[1]]]) for x in matrices])
