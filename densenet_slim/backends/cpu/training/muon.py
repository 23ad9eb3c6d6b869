"""Muon's whole update as one float32 kernel. `training.muon` defines it.

Each Newton-Schulz iteration multiplies a matrix X by a polynomial P of its Gram matrix G = X^T X. The next Gram matrix
is then P G P, so the iteration runs on square matrices, and only two products read the tall X. This squares the
condition number, which float32 tolerates, but neither bfloat16 nor TensorFloat-32 would.
"""

from typing import Any

import numba
import numpy as np
import tensorflow as tf

from densenet_slim.backends.cpu import matrix, simd
from densenet_slim.backends.cpu.jit import Array, compile_kernel, round_up
from densenet_slim.backends.cpu.simd import LANES, broadcast, load, load_partial, store, store_partial
from densenet_slim.backends.cpu.training.numba_op import OutputSpec, call_kernel
from densenet_slim.backends.cpu.training.parallel import allocate, compile_task, run_parallel
from densenet_slim.backends.cpu.training.tiles import transpose_matrix

_ROWS, _DEPTH = 6, 128  # of a tile's product, whose operands stay in the L1 cache
_multiply_tile = matrix.define_tile_product(_ROWS, 1)


def compute_next_state(
    state: tuple[tf.Tensor, tf.Tensor],
    gradient: tf.Tensor,
    shapes: list[tuple[int, int]],
    rule: tuple[float, float, float, int],
    learning_rate: tf.Tensor,
    momentum: float,
    keeps_scale: bool,
) -> list[tf.Tensor]:
    """Returns `state`, the flat values and velocity of matrices of `shapes`, after one step.

    `rule` is the polynomial's three coefficients, and the number of iterations.
    """
    task_count, spec = min(numba.get_num_threads(), len(shapes)), OutputSpec(gradient.shape)
    constants = [tf.constant(item, tf.float32) for item in (_assign_tasks(shapes, task_count), rule)]
    inputs = [*state, gradient, *constants, tf.reshape(learning_rate, [1])]
    return call_kernel(apply_muon, inputs, [spec, spec], float(momentum), int(keeps_scale), task_count)


def _assign_tasks(shapes: list[tuple[int, int]], task_count: int) -> Array:
    """Returns the rows, the columns and the task of each matrix, as float32. The tasks get about equal work."""
    table, loads = np.pad(np.array(shapes, np.float32), [(0, 0), (0, 1)]), np.zeros(task_count)
    costs = np.array([columns * (columns + 32) * (rows + 6 * columns) for rows, columns in shapes])
    for index in np.argsort(-costs, kind="stable"):
        table[index, 2] = task = loads.argmin()
        loads[task] += costs[index]
    return table


@compile_kernel
def _multiply(a: Array, b: Array, c: Array, shape: Any, is_symmetric: bool) -> None:
    """c = a @ b for a `shape` of (rows, depth, columns). If `is_symmetric`, c = a.T @ b, from its lower triangle.

    The arrays have one row stride, and are padded to whole tiles.
    """
    (row_count, depth, column_count), stride = shape, c.shape[1]
    row_stride, column_stride = (1, stride) if is_symmetric else (stride, 1)
    for k in range(0, depth, _DEPTH):
        for j in range(0, column_count, LANES):
            for i in range(j * is_symmetric, row_count, _ROWS):
                a_tile = a, i * row_stride + k * column_stride, row_stride, column_stride
                b_tile, c_tile = (b, k * stride + j, stride), (c, i * stride + j, stride)
                _multiply_tile(a_tile, b_tile, c_tile, min(_DEPTH, depth - k), k > 0)
    for j in range(LANES, column_count * is_symmetric, LANES):
        transpose_matrix((c, j * stride, stride), (c, j, stride), min(LANES, column_count - j), j)


@compile_kernel
def _combine(first: Array, first_weight: float, second: Array, second_weight: float, output: Array) -> None:
    """output = first * first_weight + second * second_weight."""
    weights = broadcast(np.float32(first_weight)), broadcast(np.float32(second_weight))
    for offset in range(0, output.size, LANES):
        simd.prevent_unrolling()
        store(output, offset, load(first, offset) * weights[0] + load(second, offset) * weights[1])


@compile_kernel
def _compute_factor(x: Array, shape: Any, rule: Array, squares: Array) -> int:
    """Returns the index in `squares`, which is scratch space, of the matrix that orthogonalizes `x` from the right."""
    (row_count, width), gram, polynomial, product = shape, squares[2], squares[3], squares[4]
    cube, symmetric, general, squared_norm = (width, width, width), np.bool_(True), np.bool_(False), 0.0
    _multiply(x, x, gram, (width, row_count, width), symmetric)
    for i in range(width):
        squared_norm += gram[i, i]
    squared_norm, iteration_count = max(squared_norm, 1e-30), int(rule[3])
    _combine(gram, 1 / squared_norm, gram, 0.0, gram)
    for iteration in range(iteration_count):
        _multiply(gram, gram, product, cube, symmetric)
        _combine(gram, np.float64(rule[1]), product, np.float64(rule[2]), polynomial)
        for i in range(width):
            polynomial[i, i] += rule[0]
        if iteration == 0:
            _combine(polynomial, 1 / np.sqrt(squared_norm), polynomial, 0.0, squares[0])
        else:  # symmetric only up to amplified rounding errors
            _multiply(squares[1 - iteration % 2], polynomial, squares[iteration % 2], cube, general)
        if iteration + 1 < iteration_count:
            _multiply(polynomial, gram, product, cube, symmetric)
            _multiply(product, polynomial, gram, cube, symmetric)
    return (iteration_count - 1) % 2


@compile_task
def _update_matrices(
    arrays: Any, table: Array, rule: Array, rate: float, momentum: float, keeps_scale: int, task: int
) -> None:
    (values, velocity, gradient, next_values, next_velocity), end = arrays, 0
    decay = broadcast(np.float32(momentum))
    for index in range(len(table)):
        row_count, width = int(table[index, 0]), int(table[index, 1])
        start, end, stride = end, end + row_count * width, round_up(width, LANES) | LANES
        if table[index, 2] != task:
            continue
        tall = allocate((2, row_count + _ROWS, stride))
        squares, direction, update = allocate((5, width + _ROWS, stride)), tall[0], tall[1]
        square_sums, squared_norm = simd.zeros(), 0.0
        for row in range(row_count):
            for c in range(0, width, LANES):
                offset, lane_count = start + row * width + c, width - c
                value, slope = load_partial(values, offset, lane_count), load_partial(gradient, offset, lane_count)
                new_velocity = load_partial(velocity, offset, lane_count) * decay + slope
                store_partial(next_velocity, offset, lane_count, new_velocity)
                store(direction, row * stride + c, new_velocity * decay + slope)
                square_sums = value * value + square_sums
        store(update, 0, square_sums)
        for lane in range(LANES):
            squared_norm += update[0, lane]
        factor = squares[_compute_factor(direction, (row_count, width), rule, squares)]
        _multiply(direction, factor, update, (row_count, width, width), np.bool_(False))
        factors = np.sqrt(width / max(squared_norm, 1e-12)), np.float64(rate)
        if keeps_scale:
            factors = 1.0, rate * np.sqrt(squared_norm / width)
        scale, step = broadcast(np.float32(factors[0])), broadcast(np.float32(factors[1]))
        for row in range(row_count):
            for c in range(0, width, LANES):
                offset, lane_count = start + row * width + c, width - c
                value = load_partial(values, offset, lane_count) * scale - load(update, row * stride + c) * step
                store_partial(next_values, offset, lane_count, value)


@compile_task
def apply_muon(
    values: Array,
    velocity: Array,
    gradient: Array,
    table: Array,
    rule: Array,
    rate: Array,
    next_values: Array,
    next_velocity: Array,
    momentum: float,
    keeps_scale: int,
    task_count: int,
) -> None:
    """The op of `compute_next_state`. `table` is from `_assign_tasks`."""
    arrays = values, velocity, gradient, next_values, next_velocity
    run_parallel(_update_matrices, (arrays, table, rule, rate[0], momentum, keeps_scale), task_count)
