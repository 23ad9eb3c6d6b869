"""A 1x1 convolution, after a 2x2 average if its tiles are two pixels apart, that skips the zeros of its input.

The output channels are split into panels. The forward pass multiplies each pixel's nonzero channels by a panel of the
kernel. The backward pass multiplies each channel's nonzero pixels by a panel of the output's gradient, which gives the
kernel's gradient and, from the same loads, the input's gradient at just those pixels that the ReLU passes it to.
"""

from typing import Any

import numpy as np

from densenet_slim.backends.cpu import simd, sparse
from densenet_slim.backends.cpu.jit import Array, compile_inline, compile_kernel, round_up
from densenet_slim.backends.cpu.simd import HALF_LANES, LANES, broadcast, load, load_partial, store, store_partial
from densenet_slim.backends.cpu.sparse import DEPTH
from densenet_slim.backends.cpu.training import tiles
from densenet_slim.backends.cpu.training.batch_norm import accumulate_moments
from densenet_slim.backends.cpu.training.parallel import allocate, compile_task
from densenet_slim.backends.cpu.training.tiles import Geometry

_NARROW, _WIDE = 3 * LANES, 4 * LANES  # the widths of a panel, whose DEPTH rows fill at most half of the L1 cache
_FORWARD_TILES, _TERM_COUNT = 128, DEPTH * HALF_LANES
_multiply_narrow, _multiply_wide = (sparse.define_row_product(width // LANES) for width in (_NARROW, _WIDE))


@compile_kernel
def _copy_panels(kernel: Array, panels: Array, scale: float, is_packing: bool) -> None:
    """Copies `kernel` * `scale` to `panels`, [panels, input channels, panel width], or back if not `is_packing`."""
    (row_count, width), panel_width, factor = kernel.shape, panels.shape[2], broadcast(np.float32(scale))
    for row in range(row_count):
        for panel in range(len(panels)):
            for j in range(0, panel_width, LANES):
                c, offset = panel * panel_width + j, (panel * row_count + row) * panel_width + j
                if is_packing:
                    store(panels, offset, load_partial(kernel, row * width + c, width - c) * factor)
                elif c < width:
                    store_partial(kernel, row * width + c, width - c, load(panels, offset) * factor)


@compile_task
def _pack_kernel(kernel: Array, tap_count: int) -> Array:
    """Returns `kernel` in the panels that need the least padding, scaled for the average of `tap_count` pixels."""
    input_width, output_width = kernel.shape
    panel_width = _WIDE if round_up(output_width, _WIDE) <= round_up(output_width, _NARROW) else _NARROW
    panels = allocate(((output_width - 1) // panel_width + 1, input_width, panel_width))
    _copy_panels(kernel, panels, 1 / tap_count, np.bool_(True))
    return panels


@compile_inline
def _get_offset(panels: Array, c: int) -> int:
    """Returns the offset of the output channel `c` in the first row of its panel."""
    _, row_count, width = panels.shape
    return c // width * row_count * width + c % width


@compile_kernel
def _list_block(geometry: Geometry, tile: int, stop: int, inputs: Array, outputs: Array) -> None:
    """Lists the input and the output pixels of the block that starts at `tile`, and those of the next block."""
    (step, height, width), border = geometry, np.int64(0)
    tiles.list_pixels(geometry, geometry, border, tile, stop, inputs)
    tiles.list_pixels(geometry, (np.int64(1), height // step, width // step), border, tile, stop, outputs)


@compile_inline
def _multiply_row(mask: int, a: Any, b: Any, c: Any, dots: Any) -> None:
    if c[0].shape[2] == _WIDE:
        _multiply_wide(mask, a, b, c, dots)
    else:
        _multiply_narrow(mask, a, b, c, dots)


@compile_task
def convolve_shard(geometry: Geometry, counts: Any, arrays: Any, moments: Array, index: int) -> None:
    """The forward pass of the shard `index`. Unless it pools, it also writes its output's sums to moments[index]."""
    (features, coefficients, kernel, output), (start, stop) = arrays, tiles.get_shard(counts, index)
    (input_width, output_width), tap_count, zero = kernel.shape, geometry[0] * geometry[0], np.int64(0)
    weights, block = _pack_kernel(kernel, tap_count), np.int64(_FORWARD_TILES)
    panel_count, _, panel_width = weights.shape
    x, y = allocate((block, DEPTH)), allocate((panel_count, block, panel_width))
    inputs, outputs = np.empty((2 * block, tap_count), np.int64), np.empty((2 * block, 1), np.int64)
    masks, queue = np.empty(block, np.int64), np.empty(tiles.QUEUE_SIZE, np.int64)
    for tile in range(start, stop, block):
        tile_count = min(block, stop - tile)
        _list_block(geometry, tile, stop, inputs, outputs)
        simd.clear(y, y.size)
        for first in range(0, input_width, DEPTH):
            width = min(DEPTH, input_width - first)
            for c in range(0, width, LANES):
                for tap in range(tap_count):
                    pixels = inputs, tap, tap_count, tile_count
                    tiles.gather_activations(features, coefficients, pixels, first + c, (x, c, x.shape[1]), tap > 0)
            for r in range(tile_count):
                masks[r] = sparse.compute_mask(x, r * DEPTH, width)
            tiles.enqueue_next_block(queue, features, inputs, (first, np.int64(DEPTH), input_width), zero)
            if first == max(input_width // DEPTH - 1, 0) * DEPTH:
                tiles.enqueue_pixels(queue, output, outputs, (zero, block), zero, output_width)
            rate = tiles.get_prefetch_rate(queue, panel_count * tile_count)
            for panel in range(panel_count):
                b = weights, (panel * input_width + first) * panel_width
                for r in range(tile_count):
                    tiles.prefetch_queued(queue, rate)
                    _multiply_row(masks[r], (x, r * DEPTH), b, (y, (panel * block + r) * panel_width), ())
        for c in range(0, output_width, LANES):
            source = y, _get_offset(y, c), panel_width
            tiles.scatter_values(source, (outputs, zero, outputs.shape[1], tile_count), c, output)
        if tap_count == 1:
            accumulate_moments(output, output, zero, moments[index], (start, tile, tile + tile_count))


@compile_inline
def _multiply_backward(x: Array, masks: Array, weights: Array, dy: Array, c: int, queue: Array, outputs: Any) -> None:
    """dw[c:] += x @ dy and dx = weights[c:] @ dy.T, for len(masks) channels. `outputs` is (dw, dx, terms)."""
    (panel_count, row_count, width), (dw, dx, terms) = weights.shape, outputs
    rate = tiles.get_prefetch_rate(queue, panel_count * len(masks))
    for panel in range(panel_count):
        for r in range(len(masks) + 1):
            if r < len(masks):
                tiles.prefetch_queued(queue, rate)
                offset = (panel * row_count + c + r) * width
                for j in range(0, _WIDE, LANES):
                    simd.prefetch(weights, offset + 2 * width + j)
                    simd.prefetch(dw, offset + 2 * width + j)
                dots = weights, offset, (terms, r % 2 * _TERM_COUNT)
                _multiply_row(masks[r], (x, r * DEPTH), (dy, panel * DEPTH * width), (dw, offset), dots)
            if r > 0:  # one row late, so that it does not wait for the row's last products
                sparse.accumulate_dots((terms, (r - 1) % 2 * _TERM_COUNT), dx, (r - 1) * DEPTH, panel > 0)


@compile_task
def backpropagate_shard(geometry: Geometry, counts: Any, arrays: Any, normalized_output: Any, index: int) -> None:
    """The backward pass of the shard `index`, as `convolution` describes.

    `normalized_output` is the output, which may be empty, and the correction that its gradient `upstream` then lacks.
    """
    features, coefficients, kernel, upstream, gradient, sums, kernel_gradients, accumulate = arrays
    output, correction = normalized_output
    (start, stop), backward = (
        tiles.get_shard(counts, index),
        (features, coefficients, gradient, sums[index], accumulate),
    )
    (input_width, output_width), tap_count, zero = kernel.shape, geometry[0] * geometry[0], np.int64(0)
    weights, block, lanes = _pack_kernel(kernel, tap_count), np.int64(DEPTH), np.int64(LANES)
    panel_count, _, panel_width = weights.shape
    dw, dy = allocate(weights.shape), allocate((panel_count, block, panel_width))
    x, dx = allocate((DEPTH, block)), allocate((DEPTH, block))  # [channels, tiles]
    patch, terms = allocate((block, LANES)), allocate((2, _TERM_COUNT))
    inputs, outputs = np.empty((2 * block, tap_count), np.int64), np.empty((2 * block, 1), np.int64)
    masks, queue = np.empty(DEPTH, np.int64), np.empty(tiles.QUEUE_SIZE, np.int64)
    simd.clear(dw, dw.size)
    for tile in range(start, stop, block):
        tile_count = min(block, stop - tile)
        _list_block(geometry, tile, stop, inputs, outputs)
        for c in range(0, panel_count * panel_width, LANES):
            rows, target = (outputs, zero, outputs.shape[1], tile_count), (dy, _get_offset(dy, c), panel_width)
            tiles.gather_values(upstream, rows, c, target)
            if len(output) and c < output_width:
                tiles.add_correction(output, correction, rows, c, target)
        for first in range(0, input_width, DEPTH):
            width = min(DEPTH, input_width - first)
            for c in range(0, width, LANES):
                for tap in range(tap_count):
                    pixels = inputs, tap, tap_count, tile_count
                    tiles.gather_activations(features, coefficients, pixels, first + c, (patch, zero, lanes), tap > 0)
                tiles.transpose_matrix((patch, zero, lanes), (x, c * block, block), block, lanes)
            for r in range(width):
                masks[r] = sparse.compute_mask(x, r * block, tile_count)
            tiles.enqueue_next_block(queue, features, inputs, (first, np.int64(DEPTH), input_width), zero)
            tiles.enqueue_pixels(queue, gradient, inputs, (zero, block), first, width)
            if first == max(input_width // DEPTH - 1, 0) * DEPTH:
                tiles.enqueue_pixels(queue, upstream, outputs, (block, block), zero, output_width)
                if len(output):
                    tiles.enqueue_pixels(queue, output, outputs, (block, block), zero, output_width)
            _multiply_backward(x, masks[:width], weights, dy, first, queue, (dw, dx, terms))
            for c in range(0, width, LANES):
                tiles.transpose_matrix((dx, c * block, block), (patch, zero, lanes), lanes, block)
                for tap in range(tap_count):
                    tiles.scatter_gradient(patch, (inputs, tap, tap_count, tile_count), first + c, backward)
    _copy_panels(kernel_gradients[index], dw, 1 / tap_count, np.bool_(False))
