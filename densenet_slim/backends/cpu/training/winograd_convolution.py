"""A 3x3 convolution with SAME padding by Winograd's F(4x4, 3x3), in blocks of tiles and channels that stay in L2.

The input's gradient is the convolution of the output's gradient with the flipped kernel. The kernel's gradient comes
from that convolution too, so both share one transform of the output's gradient, and no tiles overlap in `gradient`.
"""

from typing import Any

import numpy as np

from densenet_slim.backends.cpu import matrix, simd, winograd
from densenet_slim.backends.cpu.jit import Array, compile_kernel, round_up
from densenet_slim.backends.cpu.simd import LANES, load_partial, store
from densenet_slim.backends.cpu.training import tiles
from densenet_slim.backends.cpu.training.parallel import allocate, compile_task
from densenet_slim.backends.cpu.training.tiles import Geometry
from densenet_slim.backends.cpu.winograd_matrices import F4_INPUT, F4_KERNEL, F4_OUTPUT

TILE_SIDE = 4
_TAPS, _PIXELS, _POINTS = 9, 16, 36
_ROWS = 6  # six rows of one vector fill the sixteen registers of AVX2
_TILES, _FORWARD_CHANNELS = 24, 3 * LANES  # in a block. The backward pass takes LANES channels
_INPUT, _OUTPUT, _OUTPUT_T, _KERNEL, _KERNEL_T = np.arange(5)  # _T is the transpose

_multiply_tile, _multiply_short_tile = matrix.define_tile_product(_ROWS, 1), matrix.define_tile_product(4, 1)
_multiply_by_weights = matrix.define_tile_product(_ROWS, 1, 64 * LANES)
_transform_input, _transform_output_t, _transform_kernel = (
    winograd.define_transform(m, [(0, 2, 4), (1, 3, 5)]) for m in (F4_INPUT, F4_OUTPUT.T, F4_KERNEL)
)
_transform_output, _transform_kernel_t = (
    winograd.define_transform(m, [(0,), (1, 2), (3, 4), (5,)]) for m in (F4_OUTPUT, F4_KERNEL.T)
)


@compile_kernel
def _transform_tile(transform: int, patch: Array, points: Array, offset: int) -> None:
    """Transforms between `patch`, a square of vectors, and those at `offset` in the rows of `points`."""
    stride = points.shape[1]
    if transform == _INPUT:
        _transform_input((patch, 0, 6 * LANES, LANES), (points, offset, stride))
    elif transform == _OUTPUT_T:
        _transform_output_t((patch, 0, 4 * LANES, LANES), (points, offset, stride))
    elif transform == _KERNEL:
        _transform_kernel((patch, 0, 3 * LANES, LANES), (points, offset, stride))
    elif transform == _OUTPUT:
        _transform_output((points, offset, 6 * stride, stride), (patch, 0, LANES))
    else:
        _transform_kernel_t((points, offset, 6 * stride, stride), (patch, 0, LANES))


@compile_kernel
def _transform_weights(taps: Any, weights: Array, shape: Any, patch: Array) -> None:
    """Transforms `taps`, the matrices of the kernel in a `shape` of (depth, columns), to the rows of `weights`.

    Each row of `weights` is [panels of LANES columns, depth, LANES]. `taps` is (array, offset, tap stride).
    """
    depth, column_count = shape
    for c in range(0, column_count, LANES):
        for k in range(depth):
            for tap in range(_TAPS):
                offset = taps[1] + tap * taps[2] + k * column_count + c
                store(patch, tap * LANES, load_partial(taps[0], offset, column_count - c))
            _transform_tile(_KERNEL, patch, weights, c * depth + k * LANES)


@compile_task
def convolve_shard(geometry: Geometry, counts: Any, arrays: Any, index: int) -> None:
    """The forward pass of the shard `index`, as `convolution` describes."""
    (features, coefficients, kernel, output), (start, stop) = arrays, tiles.get_shard(counts, index)
    input_width, output_width, zero = len(kernel) // _TAPS, output.shape[1], np.int64(0)
    y_stride, block_count = round_up(output_width, LANES), (input_width - 1) // _FORWARD_CHANNELS + 1
    # An odd number of cache lines in a row, so that the points of a tile do not share a cache set.
    weights = allocate((block_count, _POINTS, _FORWARD_CHANNELS * y_stride + LANES))
    x = allocate((_POINTS, _TILES * _FORWARD_CHANNELS + LANES))
    y, patch = allocate((_POINTS, _TILES * y_stride + LANES)), allocate((_POINTS, LANES))
    inputs, outputs = np.empty((_TILES, _POINTS), np.int64), np.empty((2 * _TILES, _PIXELS), np.int64)
    queue = np.empty(tiles.QUEUE_SIZE, np.int64)
    vectors, one, points, pixel_count = (patch, zero, np.int64(LANES)), np.int64(1), len(patch), outputs.shape[1]
    for block in range(block_count):
        first = block * _FORWARD_CHANNELS
        taps, width = (kernel, first * output_width, kernel.size // _TAPS), min(_FORWARD_CHANNELS, input_width - first)
        _transform_weights(taps, weights[block], (width, output_width), patch)
    for tile in range(start, stop, _TILES):
        tile_count = min(_TILES, stop - tile)
        tiles.list_pixels(geometry, geometry, np.int64(1), tile, stop, inputs)
        tiles.list_pixels(geometry, geometry, zero, tile, stop, outputs)
        for block in range(block_count):
            first, is_last = block * _FORWARD_CHANNELS, block + 1 == block_count
            width = min(_FORWARD_CHANNELS, input_width - first)
            for t in range(tile_count):
                for c in range(0, width, LANES):
                    pixels = inputs, t * _POINTS, one, points
                    tiles.gather_activations(features, coefficients, pixels, first + c, vectors, np.bool_(False))
                    _transform_tile(_INPUT, patch, x, t * _FORWARD_CHANNELS + c)
            channels, row_size = (first, np.int64(_FORWARD_CHANNELS), input_width), geometry[2] * features.shape[1]
            tiles.enqueue_next_block(queue, features, outputs, channels, row_size)  # the tile above has the top row
            if is_last:
                tiles.enqueue_pixels(queue, output, outputs, (zero, tile_count), zero, output_width)
            rate = tiles.get_prefetch_rate(queue, _POINTS * y_stride // LANES * round_up(tile_count, _ROWS) // _ROWS)
            for p in range(_POINTS):
                for c in range(0, output_width, LANES):
                    b = weights, (block * _POINTS + p) * weights.shape[2] + c * width, LANES
                    for t in range(0, tile_count, _ROWS):
                        tiles.prefetch_queued(queue, rate)
                        a = x, p * x.shape[1] + t * _FORWARD_CHANNELS, _FORWARD_CHANNELS, 1
                        _multiply_by_weights(a, b, (y, p * y.shape[1] + t * y_stride + c, y_stride), width, block > 0)
        for t in range(tile_count):
            for c in range(0, output_width, LANES):
                _transform_tile(_OUTPUT, patch, y, t * y_stride + c)
                tiles.scatter_values(vectors, (outputs, t * _PIXELS, one, pixel_count), c, output)


@compile_task
def backpropagate_shard(geometry: Geometry, counts: Any, arrays: Any, index: int) -> None:
    """The backward pass of the shard `index`, as `convolution` describes."""
    features, coefficients, kernel, upstream, gradient, sums, kernel_gradients, accumulate = arrays
    (start, stop), kernel_gradient = tiles.get_shard(counts, index), kernel_gradients[index]
    input_width, output_width, zero, lanes = len(kernel) // _TAPS, upstream.shape[1], np.int64(0), np.int64(LANES)
    y_stride, block_count = round_up(output_width, LANES), (input_width - 1) // LANES + 1
    weights = allocate((block_count, _POINTS, (output_width | 1) * LANES))
    dw = allocate((block_count, _POINTS, (output_width + 3 | 1) * LANES))
    taps, x = allocate((_TAPS, output_width * LANES)), allocate((_POINTS, (_TILES + 1) * LANES))
    dy, patch = allocate((_POINTS, _TILES * y_stride + LANES)), allocate((_POINTS, LANES))
    inputs, outputs = np.empty((2 * _TILES, _PIXELS), np.int64), np.empty((_TILES, _POINTS), np.int64)
    queue, backward = np.empty(tiles.QUEUE_SIZE, np.int64), (features, coefficients, gradient, sums[index], accumulate)
    vectors, one, points, pixel_count = (patch, zero, lanes), np.int64(1), len(patch), inputs.shape[1]
    for block in range(block_count):
        for tap in range(_TAPS):
            source = kernel, ((_TAPS - 1 - tap) * input_width + block * LANES) * output_width, output_width
            width = min(LANES, input_width - block * LANES)
            tiles.transpose_matrix(source, (taps, tap * taps.shape[1], lanes), width, output_width)
        _transform_weights((taps, zero, taps.shape[1]), weights[block], (output_width, lanes), patch)
    for tile in range(start, stop, _TILES):
        tile_count = min(_TILES, stop - tile)
        tiles.list_pixels(geometry, geometry, zero, tile, stop, inputs)
        tiles.list_pixels(geometry, geometry, np.int64(1), tile, stop, outputs)
        for t in range(tile_count):
            for c in range(0, output_width, LANES):
                tiles.gather_values(upstream, (outputs, t * _POINTS, one, points), c, vectors)
                _transform_tile(_INPUT, patch, dy, t * y_stride + c)
        for block in range(block_count):
            first, is_last = block * LANES, block + 1 == block_count
            for t in range(tile_count):
                pixels = inputs, t * _PIXELS, one, pixel_count
                tiles.gather_activations(features, coefficients, pixels, first, vectors, np.bool_(False))
                _transform_tile(_OUTPUT_T, patch, x, t * LANES)
            tiles.enqueue_next_block(queue, features, inputs, (first, lanes, input_width), zero)
            tiles.enqueue_pixels(queue, gradient, inputs, (zero, tile_count), first, lanes)
            if is_last:
                next_tiles = np.int64(_TILES), np.int64(_TILES)
                tiles.enqueue_pixels(queue, upstream, inputs, next_tiles, geometry[2] * output_width, output_width)
            rate = tiles.get_prefetch_rate(queue, _POINTS * round_up(tile_count, _ROWS) // _ROWS)
            for p in range(_POINTS):
                row, o, x_offset, dy_offset = block * _POINTS + p, 0, p * x.shape[1], p * dy.shape[1]
                while o < output_width:  # dw += dy.T @ x
                    a, b = (dy, dy_offset + o, 1, y_stride), (x, x_offset, LANES)
                    target = dw, row * dw.shape[2] + o * LANES, LANES
                    for j in range(_ROWS):
                        simd.prefetch(dw, target[1] + dw.shape[2] + j * LANES)
                    if output_width - o in (5, 6) or output_width - o > 8:
                        _multiply_tile(a, b, target, tile_count, tile > start)
                        o += _ROWS
                    else:
                        _multiply_short_tile(a, b, target, tile_count, tile > start)
                        o += 4
                for t in range(0, tile_count, _ROWS):  # dx = dy @ weights, in place of x
                    tiles.prefetch_queued(queue, rate)
                    a, b = (dy, dy_offset + t * y_stride, y_stride, 1), (weights, row * weights.shape[2], LANES)
                    _multiply_by_weights(a, b, (x, x_offset + t * LANES, LANES), output_width, False)
            for t in range(tile_count):
                _transform_tile(_OUTPUT, patch, x, t * LANES)
                tiles.scatter_gradient(patch, (inputs, t * _PIXELS, one, pixel_count), first, backward)
    for block in range(block_count):
        for o in range(output_width):
            _transform_tile(_KERNEL_T, patch, dw[block], o * LANES)
            for tap in range(_TAPS):
                store(taps, tap * taps.shape[1] + o * LANES, simd.load(patch, tap * LANES))
        for tap in range(_TAPS):
            rows = kernel_gradient, ((_TAPS - 1 - tap) * input_width + block * LANES) * output_width, output_width
            width = min(LANES, input_width - block * LANES)
            tiles.transpose_matrix((taps, tap * taps.shape[1], lanes), rows, output_width, width)
