"""Batch normalization with ReLU on the CPU, in the fewest passes over memory.

Arrays are [pixels, channels]. `features` holds all of a block's feature maps side by side, and `gradient` the
gradient with respect to them. `statistics` is [4, channels]: each channel's batch mean and variance, then two sums
over the layers that read the channel, which give the mean and variance terms of its gradient.

Rows are split into chunks by size alone, so results do not depend on the number of threads.
"""

from typing import Any

import numpy as np

from densenet_slim.backends.cpu import simd
from densenet_slim.backends.cpu.jit import Array, compile_inline, compile_kernel
from densenet_slim.backends.cpu.simd import LANES, load, load_partial, prefetch, store, store_partial, zeros
from densenet_slim.backends.cpu.training.parallel import allocate, compile_task, run_parallel

_MIN_PARALLEL_SIZE = 1 << 16  # fewer values are processed before a second thread would wake
_PREFETCH_DISTANCE = 2048  # in values


@compile_inline
def count_chunks(operand: Array) -> int:
    """Returns the number of chunks that the rows of `operand` are split into."""
    return 1 if operand.size < _MIN_PARALLEL_SIZE else 2 * min(1 + (operand.size >> 20), 32)


@compile_inline
def get_chunk(operand: Array, index: int) -> tuple[int, int]:
    """Returns the first row of the chunk `index` of `operand`, and that of the next."""
    return len(operand) * index // count_chunks(operand), len(operand) * (index + 1) // count_chunks(operand)


@compile_inline
def apply_affine(x: Any, coefficients: Array, c: int) -> Any:
    """Returns x * coefficients[0] + coefficients[1], for the LANES channels from `c`."""
    return x * load(coefficients, c) + load(coefficients, coefficients.shape[1] + c)


@compile_inline
def accumulate_sums(sums: Array, c: int, first: Any, second: Any) -> None:
    """Adds `first` to sums[0] and `second` to sums[1], for the LANES channels from `c`."""
    store(sums, c, load(sums, c) + first)
    store(sums, sums.shape[1] + c, load(sums, sums.shape[1] + c) + second)


@compile_inline
def _prefetch_partial(array: Array, offset: int, lane_count: int) -> None:
    """Prefetches what `load_partial` would read, which may span two cache lines."""
    prefetch(array, offset)
    prefetch(array, offset + min(lane_count, LANES) - 1)


@compile_kernel
def sum_partials(partials: Array, output: Array) -> None:
    """output = partials.sum(0), cropped to the shape of `output`."""
    (part_count, row_count, stride), width = partials.shape, output.shape[1]
    for row in range(len(output)):
        for c in range(0, width, LANES):
            total = zeros()
            for part in range(part_count):
                total = total + load_partial(partials, (part * row_count + row) * stride + c, width - c)
            store_partial(output, row * width + c, width - c, total)


@compile_kernel
def accumulate_moments(new_map: Array, features: Array, offset: int, sums: Array, rows: tuple[int, int, int]) -> None:
    """Updates a chunk's mean and sum of squared deviations, and copies rows to `features` at channel `offset`.

    `rows` is the chunk's first row, and the start and stop of the new ones. `sums` starts as zeros.
    This is Welford's update, 16 rows at a time. Deviations are taken from the running mean, so neither a large mean nor
    an outlier causes cancellation.
    """
    width, capacity, (start, first_new_row, stop) = new_map.shape[1], features.shape[1], rows
    for first_row in range(first_new_row, stop, 16):
        end_row = min(first_row + 16, stop)
        weight = simd.broadcast(np.float32(1 / (end_row - start)))
        for c in range(0, width, LANES):
            if first_row == start:
                store(sums, c, load_partial(new_map, start * width + c, width - c))
            mean, total, square_total = load(sums, c), zeros(), zeros()
            for row in range(first_row, end_row):
                prefetch(new_map, (row + 16) * width + c)
                x = load_partial(new_map, row * width + c, width - c)
                if capacity > width:
                    _prefetch_partial(features, (row + 32) * capacity + offset + c, width - c)
                    store_partial(features, row * capacity + offset + c, width - c, x)
                total, square_total = total + (x - mean), square_total + (x - mean) * (x - mean)
            accumulate_sums(sums, c, total * weight, square_total - total * weight * total)


@compile_kernel
def _compute_moments(new_map: Array, features: Array, offset: int, chunk_sums: Array, index: int) -> None:
    start, stop = get_chunk(new_map, index)
    accumulate_moments(new_map, features, offset, chunk_sums[index], (start, start, stop))


@compile_kernel
def _normalize_rows(features: Array, coefficients: Array, output: Array, chunk: int) -> None:
    """output = relu(apply_affine(features))."""
    width, capacity, (start, stop) = output.shape[1], features.shape[1], get_chunk(output, chunk)
    prefetch_rows = _PREFETCH_DISTANCE // width + 2
    for row in range(start, stop):
        for c in range(0, width, LANES):
            prefetch(features, (row + prefetch_rows) * capacity + c)
            prefetch(output, (row + prefetch_rows) * width + c)
            y = apply_affine(load_partial(features, row * capacity + c, width - c), coefficients, c)
            store_partial(output, row * width + c, width - c, simd.where_positive(y, y))


@compile_kernel
def _backpropagate_rows(
    features: Array,
    coefficients: Array,
    upstream: Array,
    gradient: Array,
    accumulate: int,
    chunk_sums: Array,
    index: int,
) -> None:
    """The backward pass of `_normalize_rows`. Sums the gradient before the ReLU, and its product with x - mean."""
    width, capacity, stride = upstream.shape[1], features.shape[1], coefficients.shape[1]
    (start, stop), sums, prefetch_rows = get_chunk(upstream, index), chunk_sums[index], _PREFETCH_DISTANCE // width + 4
    for first_row in range(start, stop, 4):
        for c in range(0, width, LANES):
            scale, shift = load(coefficients, c), load(coefficients, stride + c)
            mean, total, weighted_total = load(coefficients, 2 * stride + c), zeros(), zeros()
            for row in range(first_row, min(first_row + 4, stop)):
                offset, lane_count = row * capacity + c, width - c
                prefetch(features, offset + prefetch_rows * capacity)
                prefetch(gradient, offset + prefetch_rows * capacity)
                prefetch(upstream, (row + prefetch_rows) * width + c)
                x = load_partial(features, offset, lane_count)
                masked = simd.where_positive(x * scale + shift, load_partial(upstream, row * width + c, lane_count))
                total, weighted_total = total + masked, weighted_total + masked * (x - mean)
                previous = load_partial(gradient, offset, lane_count) if accumulate else zeros()
                store_partial(gradient, offset, lane_count, masked * scale + previous)
            accumulate_sums(sums, c, total, weighted_total)


@compile_kernel
def _finalize_rows(
    features: Array, gradient: Array, offset: int, coefficients: Array, output: Array, chunk: int
) -> None:
    """output = gradient + apply_affine(features), over the channels from `offset`."""
    width, capacity, (start, stop) = output.shape[1], features.shape[1], get_chunk(output, chunk)
    for row in range(start, stop):
        for c in range(0, width, LANES):
            lane_count, index = width - c, row * capacity + offset + c
            _prefetch_partial(features, index + 24 * capacity, lane_count)
            _prefetch_partial(gradient, index + 24 * capacity, lane_count)
            correction = apply_affine(load_partial(features, index, lane_count), coefficients, c)
            store_partial(output, row * width + c, lane_count, load_partial(gradient, index, lane_count) + correction)


@compile_task
def allocate_sums(operand: Array, chunk_count: int) -> Array:
    """Returns zeros for two values of each chunk and channel of `operand`: [chunks, 2, channels + LANES]."""
    sums = allocate((chunk_count, 2, operand.shape[1] + LANES))
    simd.clear(sums, sums.size)
    return sums


@compile_task
def compute_coefficients(gamma: Array, beta: Array, moments: Array, epsilon: float) -> Array:
    """Returns each channel's scale, shift and mean, [3, channels + LANES], so that any channel starts a vector."""
    coefficients = allocate((3, len(gamma) + LANES))
    simd.clear(coefficients, coefficients.size)
    for c in range(len(gamma)):
        simd.prevent_unrolling()
        mean, scale = moments[0, c], gamma[c] / np.sqrt(moments[1, c] + epsilon)
        coefficients[0, c], coefficients[1, c], coefficients[2, c] = scale, beta[c] - mean * scale, mean
    return coefficients


@compile_task
def compute_correction(statistics: Array, start: int, stop: int, row_count: int, epsilon: float) -> Array:
    """Returns the affine map from the channels `start` to `stop` to the mean and variance terms of their gradient."""
    coefficients = allocate((2, stop - start + LANES))
    simd.clear(coefficients, coefficients.size)
    for c in range(start, stop):
        simd.prevent_unrolling()
        coefficients[0, c - start] = slope = -statistics[3, c] / (statistics[1, c] + epsilon) / row_count
        coefficients[1, c - start] = -statistics[2, c] / row_count - slope * statistics[0, c]
    return coefficients


@compile_task
def compute_batch_statistics(
    new_map: Array, features: Array, statistics: Array, means: Array, variances: Array
) -> None:
    """Copies `new_map` into `features`, to end at channel len(means), and writes its moments to `statistics`.

    `means` and `variances` receive the mean and the unbiased variance of all channels up to there.
    """
    sums = allocate_sums(new_map, count_chunks(new_map))
    run_parallel(_compute_moments, (new_map, features, len(means) - new_map.shape[1], sums), len(sums))
    merge_moments(new_map, sums, statistics, means, variances)


@compile_kernel
def merge_moments(new_map: Array, sums: Array, statistics: Array, means: Array, variances: Array) -> None:
    """Writes the results of `compute_batch_statistics`, given the `sums` of equal chunks from `accumulate_moments`."""
    row_count, offset = len(new_map), len(means) - new_map.shape[1]
    for c in range(new_map.shape[1]):
        mean = square_mean = 0.0  # the chunks are merged in float64
        for i in range(len(sums)):
            simd.prevent_unrolling()
            chunk_rows, chunk_mean = row_count * (i + 1) // len(sums) - row_count * i // len(sums), sums[i, 0, c]
            mean += chunk_mean * (chunk_rows / row_count)
            square_mean += (sums[i, 1, c] + np.float64(chunk_mean) * chunk_mean * chunk_rows) / row_count
        statistics[0, offset + c], statistics[1, offset + c] = mean, max(square_mean - mean * mean, 0)
        statistics[2, offset + c] = statistics[3, offset + c] = 0
    for c in range(len(means)):
        simd.prevent_unrolling()
        means[c], variances[c] = statistics[0, c], statistics[1, c] * (row_count / max(row_count - 1, 1))


@compile_task
def apply_batch_norm_relu(features: Array, gamma: Array, beta: Array, moments: Array, y: Array, epsilon: float) -> None:
    """Writes relu(batch_norm(x)) to `y`, where x is the first len(gamma) channels of `features`."""
    run_parallel(_normalize_rows, (features, compute_coefficients(gamma, beta, moments, epsilon), y), count_chunks(y))


@compile_task
def accumulate_input_gradient(
    features: Array, gamma: Array, beta: Array, moments: Array, dy: Array, gradient: Array, sums: Array, *settings: Any
) -> None:
    """Backpropagates `dy`, the gradient of `apply_batch_norm_relu`'s output, with `moments` held constant.

    `settings` is (epsilon, whether to add to `gradient` instead of initializing it). `sums`, [2, channels], is written
    for `finalize_bn_gradient`.
    """
    coefficients, chunk_sums = (
        compute_coefficients(gamma, beta, moments, settings[0]),
        allocate_sums(dy, count_chunks(dy)),
    )
    run_parallel(_backpropagate_rows, (features, coefficients, dy, gradient, settings[1], chunk_sums), len(chunk_sums))
    sum_partials(chunk_sums, sums)


@compile_task
def finalize_bn_gradient(
    features: Array,
    gamma: Array,
    beta: Array,
    moments: Array,
    gradient: Array,
    sums: Array,
    map_gradient: Array,
    gamma_gradient: Array,
    beta_gradient: Array,
    statistics: Array,
    epsilon: float,
    uses_batch_moments: bool,
) -> None:
    """Writes the complete gradient of the last map that this layer reads, which no earlier layer does.

    It also writes the gradients of gamma and beta. With `uses_batch_moments`, it adds `sums` to `statistics`. If
    `map_gradient` has no rows, whoever reads `gradient` must apply `compute_correction`.
    """
    offset, coefficients = len(gamma) - map_gradient.shape[1], compute_coefficients(gamma, beta, moments, epsilon)
    for c in range(len(gamma)):
        simd.prevent_unrolling()
        gamma_gradient[c], beta_gradient[c] = sums[1, c] / np.sqrt(moments[1, c] + epsilon), sums[0, c]
        if uses_batch_moments:
            statistics[2, c] += sums[0, c] * coefficients[0, c]
            statistics[3, c] += sums[1, c] * coefficients[0, c]
    correction = compute_correction(statistics, offset, len(gamma), len(features), epsilon)
    run_parallel(_finalize_rows, (features, gradient, offset, correction, map_gradient), count_chunks(map_gradient))
