"""The kernel gradient of the strided first convolution, in float32.

oneDNN's kernel gradient is slow for three input channels. Images are [pixels, channels], as in `batch_norm`.
"""

from typing import Any

import numpy as np

from densenet_slim.backends.cpu import matrix, simd
from densenet_slim.backends.cpu.jit import Array, round_up
from densenet_slim.backends.cpu.simd import LANES
from densenet_slim.backends.cpu.training.batch_norm import sum_partials
from densenet_slim.backends.cpu.training.parallel import allocate, compile_task, run_parallel

_ROWS = 6
_multiply_tile = matrix.define_tile_product(_ROWS, 1)


@compile_task
def _accumulate_rows(images: Array, upstream: Array, partials: Array, settings: Any, index: int) -> None:
    """Writes the kernel's gradient from the shard `index` of the output's rows to partials[index]."""
    (side, stride, height, width, _), channel_count, output_width = settings, images.shape[1], upstream.shape[1]
    row_count, column_count = (height - side) // stride + 1, (width - side) // stride + 1
    taps, total_rows = np.empty(partials.shape[1], np.int64), len(upstream) // column_count
    for i in range(len(taps)):  # the padding repeats the first taps
        simd.prevent_unrolling()
        taps[i] = i // (side * channel_count) % side * width * channel_count + i % (side * channel_count)
    partial, start = partials[index], total_rows * index // len(partials)
    for row in range(start, total_rows * (index + 1) // len(partials)):
        offset = (row // row_count * height + row % row_count * stride) * width * channel_count
        prefetched = (row + 1) * column_count * output_width
        for c in range(0, output_width, LANES):
            b = upstream, row * column_count * output_width + c, output_width
            for i in range(0, len(taps), _ROWS):
                for _ in range(column_count * _ROWS // len(taps) + 1):
                    simd.prevent_unrolling()
                    simd.prefetch(upstream, prefetched)
                    prefetched += LANES
                a = images, offset, taps[i:], stride * channel_count
                _multiply_tile(a, b, (partial, i * output_width + c, output_width), column_count, row > start)


@compile_task
def compute_kernel_gradient(images: Array, upstream: Array, kernel_gradient: Array, *settings: Any) -> None:
    """Writes the kernel gradient of a VALID convolution whose output channels are a multiple of LANES.

    `settings` is (kernel side, stride, image height, image width, shard count). Each shard needs an output row.
    """
    partials = allocate((settings[4], round_up(len(kernel_gradient), _ROWS), upstream.shape[1]))
    run_parallel(_accumulate_rows, (images, upstream, partials, settings), len(partials))
    sum_partials(partials, kernel_gradient)
