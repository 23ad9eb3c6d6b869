"""Normalization, ReLU and a 3x3 max pool with stride 2 and one pixel of padding, in one pass in each direction.

The arrays are those of `batch_norm`. `indices` has the output's shape, and holds the position from 0 to 8 of each
window's first maximum, or -1 if the ReLU made all of the window zero.
"""

from typing import Any

import numpy as np

from densenet_slim.backends.cpu import simd
from densenet_slim.backends.cpu.jit import Array, compile_kernel
from densenet_slim.backends.cpu.simd import LANES, broadcast, load, load_partial, select_greater, store_partial
from densenet_slim.backends.cpu.training import batch_norm
from densenet_slim.backends.cpu.training.batch_norm import accumulate_sums, apply_affine, compute_coefficients
from densenet_slim.backends.cpu.training.parallel import compile_task, run_parallel


@compile_kernel
def _pool_rows(arrays: Any, height: int, width: int, chunk_count: int, chunk: int) -> None:
    (features, coefficients, output, indices), row_count, column_count = arrays, (height + 1) // 2, (width + 1) // 2
    channel_count, total_rows = output.shape[1], len(output) // column_count
    for row in range(total_rows * chunk // chunk_count, total_rows * (chunk + 1) // chunk_count):
        first_row, top = row // row_count * height, row % row_count * 2 - 1
        for column in range(column_count):
            left = 2 * column - 1
            for c in range(0, channel_count, LANES):
                maximum, index, lane_count = simd.zeros(), broadcast(np.float32(-1)), channel_count - c
                for y in range(max(top, 0), min(top + 3, height)):
                    for x in range(max(left, 0), min(left + 3, width)):
                        offset = ((first_row + y) * width + x) * channel_count + c
                        value = apply_affine(load_partial(features, offset, lane_count), coefficients, c)
                        index = select_greater(value, maximum, broadcast(np.float32((y - top) * 3 + x - left)), index)
                        maximum = select_greater(value, maximum, value, maximum)
                store_partial(output, (row * column_count + column) * channel_count + c, lane_count, maximum)
                store_partial(indices, (row * column_count + column) * channel_count + c, lane_count, index)


@compile_kernel
def _backpropagate_rows(arrays: Any, height: int, width: int, chunk_sums: Array, chunk: int) -> None:
    (features, coefficients, indices, upstream, gradient), sums = arrays, chunk_sums[chunk]
    channel_count, total_rows, half = features.shape[1], len(features) // width, broadcast(np.float32(0.5))
    row_count, column_count = (height + 1) // 2, (width + 1) // 2
    for row in range(total_rows * chunk // len(chunk_sums), total_rows * (chunk + 1) // len(chunk_sums)):
        first_row, y = row // height * row_count, row % height
        for x in range(width):
            for c in range(0, channel_count, LANES):
                value, lane_count = simd.zeros(), channel_count - c
                for i in range(y // 2, min((y + 3) // 2, row_count)):  # the windows that hold this pixel
                    for j in range(x // 2, min((x + 3) // 2, column_count)):
                        offset = ((first_row + i) * column_count + j) * channel_count + c
                        position = broadcast(np.float32((y - 2 * i + 1) * 3 + x - 2 * j + 1))
                        distance = load_partial(indices, offset, lane_count) - position
                        total = value + load_partial(upstream, offset, lane_count)
                        value = select_greater(half, distance * distance, total, value)
                offset, mean = (row * width + x) * channel_count + c, load(coefficients, 2 * coefficients.shape[1] + c)
                accumulate_sums(sums, c, value, value * (load_partial(features, offset, lane_count) - mean))
                store_partial(gradient, offset, lane_count, value * load(coefficients, c))


@compile_task
def compute_max_pool(
    features: Array, gamma: Array, beta: Array, moments: Array, output: Array, indices: Array, *settings: Any
) -> None:
    """Pools `batch_norm.apply_batch_norm_relu`'s result. `settings` is (epsilon, input height, input width)."""
    arrays = features, compute_coefficients(gamma, beta, moments, settings[0]), output, indices
    chunk_count = batch_norm.count_chunks(features)
    run_parallel(_pool_rows, (arrays, settings[1], settings[2], chunk_count), chunk_count)


@compile_task
def compute_max_pool_gradient(
    features: Array,
    gamma: Array,
    beta: Array,
    moments: Array,
    indices: Array,
    upstream: Array,
    gradient: Array,
    sums: Array,
    *settings: Any,
) -> None:
    """The backward pass of `compute_max_pool`. It initializes `gradient` and `sums` for `finalize_bn_gradient`."""
    arrays = features, compute_coefficients(gamma, beta, moments, settings[0]), indices, upstream, gradient
    chunk_sums = batch_norm.allocate_sums(features, batch_norm.count_chunks(features))
    run_parallel(_backpropagate_rows, (arrays, settings[1], settings[2], chunk_sums), len(chunk_sums))
    batch_norm.sum_partials(chunk_sums, sums)
