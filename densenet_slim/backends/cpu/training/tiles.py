"""Moves pixels between the arrays of `batch_norm` and a convolution's scratch space, LANES channels at a time.

A convolution works on square tiles of pixels. A table lists each tile's pixel indices, with -1 outside the image.
Pixels that it needs next wait in a prefetch queue, which its matrix products drain at an even rate.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from densenet_slim.backends.cpu import simd
from densenet_slim.backends.cpu.jit import Array, compile_inline, compile_kernel
from densenet_slim.backends.cpu.simd import (
    HALF_LANES,
    INT64,
    LANES,
    load,
    load_partial,
    store,
    store_partial,
    where_positive,
)
from densenet_slim.backends.cpu.training.batch_norm import accumulate_sums

Geometry = tuple[int, int, int]  # the distance between tiles, and the image's height and width
QUEUE_SIZE = 8192  # a prefetch queue is an int64 array: the index of its head, that of its tail, then addresses
_QUEUE_START, _LINE_BYTES = 2, 64

_get_address = simd.define_intrinsic(lambda builder, array: builder.ptrtoint(array, INT64), types.int64)


@functools.partial(simd.define_intrinsic, result_type=types.int64)
def _load_index(builder: Any, table: Any, index: Any) -> Any:
    """Returns table.flat[index], without Numba's test for a negative index."""
    simd.emit_barrier(builder)
    return builder.load(builder.gep(table, [index]))


@simd.define_intrinsic
def _store_index(builder: Any, table: Any, index: Any, value: Any) -> None:
    simd.emit_barrier(builder)
    builder.store(value, builder.gep(table, [index]))


@simd.define_intrinsic
def _store_lines(builder: Any, queue: Any, index: Any, address: Any, count: Any) -> None:
    """Writes the addresses of `count` consecutive cache lines to `queue` from `index`, and up to three more."""
    offsets = ir.VectorType(INT64, 4)([i * _LINE_BYTES for i in range(4)])
    with simd.emit_loop(builder, INT64(0), builder.lshr(builder.add(count, INT64(3)), INT64(2))) as i:
        first = simd.emit_broadcast(builder, builder.add(address, builder.mul(i, INT64(4 * _LINE_BYTES))))
        pointer = builder.bitcast(builder.gep(queue, [index]), offsets.type.as_pointer())
        lines = builder.add(simd.emit_shuffle(builder, first, first, range(4)), offsets)
        builder.store(lines, builder.gep(pointer, [i]), align=8)


@simd.define_intrinsic
def _prefetch_addresses(builder: Any, queue: Any, start: Any, stop: Any) -> None:
    with simd.emit_loop(builder, start, stop) as i:
        simd.emit_prefetch(
            builder, builder.inttoptr(builder.load(builder.gep(queue, [i])), cgutils.voidptr_t), INT64(0)
        )


@simd.define_intrinsic
def _transpose_block(builder: Any, source: Any, target: Any, shape: Any) -> None:
    """`transpose_matrix` for a `shape` of at most HALF_LANES a side."""

    def get_row(matrix: Any, index: Any) -> Any:
        return builder.gep(matrix[0], [builder.add(matrix[1], builder.mul(matrix[2], index))])

    is_full = builder.icmp_signed("==", builder.add(*shape), INT64(2 * HALF_LANES))
    with builder.if_else(is_full, likely=True) as (if_full, if_partial):
        with if_full:
            rows = [get_row(source, INT64(i)) for i in range(HALF_LANES)]
            for first in (0, 4):  # four columns at a time, with rows i and i + 4 in the halves of a vector
                quarters = [simd.emit_load(builder, row, INT64(first), 4) for row in rows]
                vectors = [simd.emit_shuffle(builder, quarters[i], quarters[i + 4], range(8)) for i in range(4)]
                for _ in range(2):
                    vectors = [
                        simd.emit_shuffle(builder, vectors[i], vectors[i + 2], lanes)
                        for i in range(2)
                        for lanes in ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15])
                    ]
                for j, vector in enumerate(vectors):
                    simd.emit_store(builder, get_row(target, INT64(first + j)), INT64(0), vector)
        with (
            if_partial,
            simd.emit_loop(builder, INT64(0), shape[0]) as i,
            simd.emit_loop(builder, INT64(0), shape[1]) as j,
        ):
            builder.store(builder.load(builder.gep(get_row(source, i), [j])), builder.gep(get_row(target, j), [i]))


@compile_inline
def count_tiles(geometry: Geometry) -> tuple[int, int]:
    """Returns the rows and columns of tiles in one image."""
    step, height, width = geometry
    return (height + step - 1) // step, (width + step - 1) // step


@compile_inline
def count_shards(geometry: Geometry, pixel_count: int, thread_count: int) -> tuple[int, int]:
    """Returns the number of tiles in `pixel_count` pixels of whole images, and the number of shards for them."""
    row_count, column_count = count_tiles(geometry)
    tile_count = pixel_count // (geometry[1] * geometry[2]) * row_count * column_count
    return tile_count, min(thread_count, tile_count)


@compile_inline
def get_shard(counts: tuple[int, int], index: int) -> tuple[int, int]:
    """Returns the first tile of the shard `index` and of the next one, given the result of `count_shards`."""
    return counts[0] * index // counts[1], counts[0] * (index + 1) // counts[1]


@compile_kernel
def list_pixels(geometry: Geometry, image: Geometry, border: int, start: int, stop: int, table: Array) -> None:
    """Writes the pixels of the tiles from `start` to `stop` to the rows of `table`, and -1 to its other rows.

    `geometry` defines the tiles. `image` is the array that is indexed, in which each has a `border` of pixels.
    """
    (row_count, column_count), (step, height, width) = count_tiles(geometry), image
    if geometry[0] == 1:
        for t in range(len(table)):
            _store_index(table, t, start + t if start + t < stop else -1)
        return
    rows, column = divmod(start, column_count)
    (index, row), side = divmod(rows, row_count), step + 2 * border
    for t in range(len(table)):
        for i in range(side):
            y = row * step + i - border
            for j in range(side):
                x = column * step + j - border
                is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width) & (start + t < stop)
                _store_index(table, (t * side + i) * side + j, (index * height + y) * width + x if is_inside else -1)
        column += 1
        if column == column_count:
            index, row, column = (index + 1, 0, 0) if row + 1 == row_count else (index, row + 1, 0)


@compile_inline
def gather_values(source: Array, pixels: Any, c: int, target: Any) -> None:
    """Copies the channels from `c` of `pixels`, which is (table, offset, stride, count), with zeros for padding.

    `target` is (array, offset, stride).
    """
    width = source.shape[1]
    for k in range(pixels[3]):
        pixel = _load_index(pixels[0], pixels[1] + k * pixels[2])
        value = load_partial(source, pixel * width + c, width - c) if pixel >= 0 else simd.zeros()
        store(target[0], target[1] + k * target[2], value)


@compile_inline
def gather_activations(features: Array, coefficients: Array, pixels: Any, c: int, target: Any, add: bool) -> None:
    """Like `gather_values`, with normalization and ReLU. With `add`, it adds to `target`."""
    width, stride = features.shape[1], coefficients.shape[1]
    scale, shift, lane_count = load(coefficients, c), load(coefficients, stride + c), stride - LANES - c
    for k in range(pixels[3]):
        pixel, offset = _load_index(pixels[0], pixels[1] + k * pixels[2]), target[1] + k * target[2]
        y = simd.zeros()
        if pixel >= 0:
            y = simd.multiply_add(load_partial(features, pixel * width + c, lane_count), scale, shift)
            y = where_positive(y, y)
        store(target[0], offset, y + load(target[0], offset) if add else y)


@compile_inline
def add_correction(features: Array, correction: Array, pixels: Any, c: int, target: Any) -> None:
    """Adds the result of `batch_norm.compute_correction` to the gradient that `gather_values` wrote to `target`."""
    width, scale, shift = features.shape[1], load(correction, c), load(correction, correction.shape[1] + c)
    for k in range(pixels[3]):
        pixel, offset = _load_index(pixels[0], pixels[1] + k * pixels[2]), target[1] + k * target[2]
        if pixel >= 0:
            x = load_partial(features, pixel * width + c, width - c)
            store(target[0], offset, x * scale + shift + load(target[0], offset))


@compile_inline
def scatter_values(source: Any, pixels: Any, c: int, target: Array) -> None:
    """The reverse of `gather_values`."""
    width = target.shape[1]
    for k in range(pixels[3]):
        pixel = _load_index(pixels[0], pixels[1] + k * pixels[2])
        if pixel >= 0:
            store_partial(target, pixel * width + c, width - c, load(source[0], source[1] + k * source[2]))


@compile_inline
def scatter_gradient(source: Array, pixels: Any, c: int, backward: Any) -> None:
    """Backpropagates `source`, LANES values a pixel, through `gather_activations`. It is unused where the ReLU is 0.

    `backward` is (features, coefficients, gradient, sums, accumulate), as in `batch_norm.accumulate_input_gradient`.
    """
    features, coefficients, gradient, sums, accumulate = backward
    width, stride = features.shape[1], coefficients.shape[1]
    scale, shift, mean = load(coefficients, c), load(coefficients, stride + c), load(coefficients, 2 * stride + c)
    total, weighted_total, lane_count = simd.zeros(), simd.zeros(), stride - LANES - c
    for k in range(pixels[3]):
        offset = _load_index(pixels[0], pixels[1] + k * pixels[2]) * width + c
        if offset >= 0:
            x = load_partial(features, offset, lane_count)
            value = where_positive(simd.multiply_add(x, scale, shift), load(source, k * LANES))
            total, weighted_total = total + value, weighted_total + value * (x - mean)
            previous = load_partial(gradient, offset, lane_count) if accumulate else simd.zeros()
            store_partial(gradient, offset, lane_count, value * scale + previous)
    accumulate_sums(sums, c, total, weighted_total)


@compile_kernel
def transpose_matrix(source: Any, target: Any, row_count: int, column_count: int) -> None:
    """Writes the transpose of `source` to `target`. Each is (array, offset, row stride)."""
    for i in range(0, row_count, HALF_LANES):
        for j in range(0, column_count, HALF_LANES):
            block = source[0], source[1] + i * source[2] + j, source[2]
            shape = min(row_count - i, HALF_LANES), min(column_count - j, HALF_LANES)
            _transpose_block(block, (target[0], target[1] + j * target[2] + i, target[2]), shape)


@compile_kernel
def enqueue_pixels(queue: Array, array: Array, table: Array, tiles: Any, offset: int, channel_count: int) -> None:
    """Queues `channel_count` values from `offset`, for each pixel of `tiles`: (first row in `table`, row count)."""
    tail, address, pixel_bytes = queue[1], _get_address(array) + 4 * offset, 4 * array.shape[1]
    is_unaligned = (address | pixel_bytes) % _LINE_BYTES > 0  # the values then extend into one more cache line
    line_count = (channel_count + LANES - 1) // LANES + (is_unaligned and channel_count < array.shape[1])
    for index in range(tiles[0] * table.shape[1], (tiles[0] + tiles[1]) * table.shape[1]):
        pixel = _load_index(table, index)
        if pixel >= 0 and tail + line_count + 3 <= QUEUE_SIZE:
            _store_lines(queue, tail, address + pixel * pixel_bytes, line_count)
            tail += line_count
    queue[1] = tail


@compile_kernel
def enqueue_next_block(queue: Array, features: Array, table: Array, channels: Any, offset: int) -> None:
    """Restarts `queue` with the features of the block after this one, displaced by `offset` values.

    `channels` is (this block's first, the count in a block, the total count). `table` lists two blocks of tiles.
    """
    queue[0] = queue[1] = _QUEUE_START
    (first, block_width, width), tile_count = channels, len(table) // 2
    first_tile, first = (0, first + block_width) if first + block_width < width else (tile_count, 0)
    enqueue_pixels(queue, features, table, (first_tile, tile_count), offset + first, min(block_width, width - first))


@compile_inline
def get_prefetch_rate(queue: Array, call_count: int) -> int:
    """Returns the `count` with which `call_count` calls of `prefetch_queued` empty `queue`."""
    return (queue[1] - queue[0] + call_count - 1) // call_count


@compile_inline
def prefetch_queued(queue: Array, count: int) -> None:
    """Prefetches and removes the first `count` addresses of `queue`."""
    head = queue[0]
    queue[0] = min(head + count, queue[1])
    _prefetch_addresses(queue, head, queue[0])
