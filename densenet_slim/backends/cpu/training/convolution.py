"""Normalization, ReLU and a convolution in one pass over the features, and their gradients in one more. Float32.

Each thread takes a shard of the tiles, and works on blocks of tiles and channels, so that the normalized values and
their gradient never leave the cache. The arrays are those of `batch_norm`; a kernel is [taps * input channels, output
channels]. In the backward pass each shard writes its own terms of `sums` and of the kernel's gradient.
"""

from typing import Any

import numpy as np

from densenet_slim.backends.cpu.jit import Array
from densenet_slim.backends.cpu.training import pointwise, tiles, winograd_convolution
from densenet_slim.backends.cpu.training.batch_norm import (
    allocate_sums,
    compute_coefficients,
    compute_correction,
    merge_moments,
    sum_partials,
)
from densenet_slim.backends.cpu.training.parallel import allocate, compile_task, run_parallel

# The kinds of convolution, as the distance between their tiles: 1x1; a 2x2 average and then 1x1; 3x3 with SAME padding.
POINTWISE, POOLED, WINOGRAD = 1, 2, winograd_convolution.TILE_SIDE


@compile_task
def compute_convolution(
    features: Array,
    gamma: Array,
    beta: Array,
    moments: Array,
    kernel: Array,
    output: Array,
    output_statistics: Array,
    output_means: Array,
    output_variances: Array,
    *settings: Any,
) -> None:
    """Writes the convolution of `batch_norm.apply_batch_norm_relu`'s result to `output`.

    `settings` is (epsilon, kind, input height, input width, thread count). Only the kind POINTWISE writes the other
    three outputs, which are those of `batch_norm.compute_batch_statistics`.
    """
    coefficients, geometry = compute_coefficients(gamma, beta, moments, settings[0]), settings[1:4]
    arrays, counts = (features, coefficients, kernel, output), tiles.count_shards(geometry, len(features), settings[4])
    if geometry[0] == WINOGRAD:
        run_parallel(winograd_convolution.convolve_shard, (geometry, counts, arrays), counts[1])
        return
    sums = allocate_sums(output, counts[1])
    run_parallel(pointwise.convolve_shard, (geometry, counts, arrays, sums), counts[1])
    if geometry[0] == POINTWISE:
        merge_moments(output, sums, output_statistics, output_means, output_variances)


@compile_task
def compute_convolution_gradients(
    features: Array,
    gamma: Array,
    beta: Array,
    moments: Array,
    kernel: Array,
    upstream: Array,
    output: Array,
    output_statistics: Array,
    gradient: Array,
    sums: Array,
    kernel_gradient: Array,
    *settings: Any,
) -> None:
    """The backward pass of `compute_convolution`. `gradient` and `sums` are as in `accumulate_input_gradient`.

    `settings` continues with (whether to add to `gradient`, whether to correct `upstream`, the output's epsilon). The
    correction is `batch_norm.compute_correction`, for POINTWISE only. Nothing else reads `output` or its statistics.
    """
    coefficients, geometry = compute_coefficients(gamma, beta, moments, settings[0]), settings[1:4]
    counts = tiles.count_shards(geometry, len(features), settings[4])
    shard_sums = allocate_sums(coefficients, counts[1])
    kernel_gradients = allocate((counts[1], kernel.shape[0], kernel.shape[1]))
    arrays = features, coefficients, kernel, upstream, gradient, shard_sums, kernel_gradients, settings[5]
    if geometry[0] == WINOGRAD:
        run_parallel(winograd_convolution.backpropagate_shard, (geometry, counts, arrays), counts[1])
    else:
        row_count, width, zero = len(upstream) * settings[6], upstream.shape[1] * settings[6], np.int64(0)
        normalized = output[:row_count], compute_correction(output_statistics, zero, width, row_count, settings[7])
        run_parallel(pointwise.backpropagate_shard, (geometry, counts, arrays, normalized), counts[1])
    sum_partials(shard_sums, sums)
    sum_partials(kernel_gradients, kernel_gradient)
