"""The backward kernels.

`d` is the gradient of a normalization's output, before ReLU. Each reader of a buffer adds `d * scale` to the buffer's
`gradient`, as if the statistics were constants, and writes the pixel sums of `d` and of `d * (input - mean)`. The
terms for the mean and the variance follow from those sums. They are applied once for all the readers of a feature
map, when the last of them is done.
"""

import triton
import triton.language as tl

from densenet_slim.backends.cuda.kernels.common import (
    apply_relu,
    load_argument,
    load_pair,
    round_up_channels,
    store_pair,
)


@triton.jit
def backpropagate_pool(
    arguments: tl.tensor,
    features: tl.tensor,
    upstream: tl.tensor,
    argmax: tl.tensor,
    coefficients: tl.tensor,
    moments: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    NAMES: tl.constexpr,
    PIXELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUT_HEIGHT: tl.constexpr,
    OUTPUT_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Backpropagates through `normalize_and_pool`. The grid is [channel tiles, splits of the pixels].

    Args:
        features: [PIXELS, STRIDE], the forward input.
        upstream: [output pixels, STRIDE], the gradient of the forward output.
        argmax: The forward pass's, if WINDOW is 3.
        gradient: Output, [PIXELS, STRIDE]: `d * scale`.
        sums: Output, [splits, 2, STRIDE]: each split's sums of `d` and of `d * (features - mean)`.
    """
    norm_offset = load_argument(arguments, NAMES, "norm_offset")
    split = tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    channels = columns[None, :]
    scale, shift = load_pair(coefficients + norm_offset, channels, CHANNELS)
    mean = tl.load(moments + norm_offset + channels, channels < CHANNELS, 0.0)
    STEP: tl.constexpr = 1 if WINDOW == 1 else 2
    plain_sums, centered_sums = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(split * ROWS, PIXELS, tl.num_programs(1) * ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        image, y, x = rows // (HEIGHT * WIDTH), rows // WIDTH % HEIGHT, rows % WIDTH
        mask = (rows < PIXELS) & (channels < STRIDE)
        values = tl.load(features + rows * STRIDE + channels, mask, 0.0)
        result = tl.zeros([ROWS, COLUMNS], tl.float32)
        for window in tl.static_range(4 if WINDOW == 3 else 1):  # windows of 3 overlap at odd rows and columns
            output_y, output_x = y // STEP + window // 2, x // STEP + window % 2
            is_inside = (y % 2 >= window // 2) & (x % 2 >= window % 2)
            is_inside = mask & (is_inside & (output_y < OUTPUT_HEIGHT) & (output_x < OUTPUT_WIDTH))
            indices = ((image * OUTPUT_HEIGHT + output_y) * OUTPUT_WIDTH + output_x) * STRIDE + channels
            part = tl.load(upstream + indices, is_inside, 0.0).to(tl.float32)
            if WINDOW == 3:
                tap = (y + 1 - 2 * output_y) * 3 + x + 1 - 2 * output_x
                result += tl.where(tl.load(argmax + indices, is_inside, 0) == tap, part, 0.0)
            else:
                result += part * (1 / (WINDOW * WINDOW))
        result = tl.where(values * scale + shift > 0, result, 0.0)
        plain_sums += result
        centered_sums += result * (values - mean)
        tl.store(gradient + rows * STRIDE + channels, (result * scale).to(values.dtype), mask)
    store_pair(
        sums + split * 2 * STRIDE, columns, STRIDE, tl.sum(plain_sums, 0), tl.sum(centered_sums, 0), columns < STRIDE
    )


@triton.jit
def backpropagate_convolution(
    arguments: tl.tensor,
    source: tl.tensor,
    upstream: tl.tensor,
    kernels: tl.tensor,
    coefficients: tl.tensor,
    moments: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    kernel_partials: tl.tensor,
    NAMES: tl.constexpr,
    PIXELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr,
    STRIDE: tl.constexpr,
    UPSTREAM_STRIDE: tl.constexpr,
    KERNEL_ALIGNMENT: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes the gradients of `convolve`'s input and kernel in one pass, for DEPTH outputs from FIRST_OUTPUT.

    Tiles are [channels, pixels], so that a thread holds few channels' coefficients and sums. The nine taps of a 3x3
    kernel are two products, since a tile's sides are powers of two: the center, and the eight others side by side.
    The grid is [channel tiles, splits of the pixels].

    Args:
        source: [PIXELS, STRIDE], the forward input, of which `channel_count` channels are read.
        upstream: [PIXELS, UPSTREAM_STRIDE], the gradient of the forward output.
        gradient: [PIXELS, STRIDE]. `d * scale` is written, or added if ACCUMULATE, where
            `d = conv2d_transpose(upstream, kernel) * (source * scale + shift > 0)`.
        sums: Output, [rows, 2, STRIDE]. Row `first_sum + split` gets the sums of `d` and of `d * (source - mean)`.
        kernel_partials: Output, float32 [splits, SIDE, SIDE, channel_count, OUTPUTS]: each split's kernel gradient.
    """
    channel_count = load_argument(arguments, NAMES, "channel_count")
    norm_offset = load_argument(arguments, NAMES, "norm_offset")
    kernels += load_argument(arguments, NAMES, "kernel_offset", KERNEL_ALIGNMENT)
    split = tl.program_id(1)
    sums += (load_argument(arguments, NAMES, "first_sum") + split) * 2 * STRIDE
    kernel_partials += split * channel_count * (SIDE * SIDE * OUTPUTS)
    channels, outputs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), FIRST_OUTPUT + tl.arange(0, DEPTH)
    is_channel, is_stored = channels < channel_count, channels < round_up_channels(channel_count)
    scale, shift = load_pair(coefficients + norm_offset, channels, channel_count)
    # This reduction changes no value. Without it, Triton 3.6 gives `source` two layouts and does not prefetch it.
    shift = tl.max(tl.broadcast_to(shift[:, None], [COLUMNS, 2]), 1)
    mean = tl.load(moments + norm_offset + channels, is_channel, 0.0)
    center_indices = (SIDE * SIDE // 2 * channel_count + channels)[:, None] * OUTPUTS + outputs[None, :]
    center_mask = is_channel[:, None] & (outputs < OUTPUTS)[None, :]
    center, center_gradient = (
        tl.load(kernels + center_indices, center_mask, 0.0),
        tl.zeros([COLUMNS, DEPTH], tl.float32),
    )
    if SIDE == 3:
        positions = tl.arange(0, 8 * DEPTH)
        taps = tl.max_constancy(positions // DEPTH + positions // (4 * DEPTH), DEPTH)
        ring_outputs = tl.max_contiguous(tl.multiple_of(FIRST_OUTPUT + positions % DEPTH, 16), DEPTH)
        dy, dx = tl.max_constancy(1 - taps // 3, DEPTH), tl.max_constancy(1 - taps % 3, DEPTH)
        neighbors = (dy * WIDTH + dx) * UPSTREAM_STRIDE + ring_outputs
        ring_indices = (taps[None, :] * channel_count + channels[:, None]) * OUTPUTS + ring_outputs[None, :]
        ring_mask = is_channel[:, None] & (ring_outputs < OUTPUTS)[None, :]
        ring, ring_gradient = (
            tl.load(kernels + ring_indices, ring_mask, 0.0),
            tl.zeros([COLUMNS, 8 * DEPTH], tl.float32),
        )
    plain_sums, centered_sums = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    tl.assume(split * ROWS < PIXELS)  # or the branch that skips the loop makes ptxas serialize wgmma
    for start in tl.range(split * ROWS, PIXELS, tl.num_programs(1) * ROWS, num_stages=STAGES):
        rows = start + tl.arange(0, ROWS)
        is_pixel = rows < PIXELS
        indices, mask = rows[:, None] * STRIDE + channels[None, :], is_pixel[:, None] & is_stored[None, :]
        values = tl.trans(tl.load(source + indices, mask, 0.0))
        output_mask = is_pixel[:, None] & (outputs < UPSTREAM_STRIDE)[None, :]
        output_gradient = tl.load(upstream + rows[:, None] * UPSTREAM_STRIDE + outputs[None, :], output_mask, 0.0)
        result = tl.dot(center, tl.trans(output_gradient))
        if SIDE == 3:
            y, x = (rows // WIDTH % HEIGHT)[:, None] + dy[None, :], (rows % WIDTH)[:, None] + dx[None, :]
            is_inside = is_pixel[:, None] & (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
            pointers = upstream + rows[:, None] * UPSTREAM_STRIDE + neighbors[None, :]
            patches = tl.load(pointers, tl.max_constancy(is_inside, [1, DEPTH]), 0.0)
            result = tl.dot(ring, tl.trans(patches), result)
        normalized = values * scale[:, None] + shift[:, None]
        activations = apply_relu(normalized).to(values.dtype)  # past the last pixel, they meet gradients of zero
        center_gradient = tl.dot(activations, output_gradient, center_gradient)
        if SIDE == 3:
            ring_gradient = tl.dot(activations, patches, ring_gradient)
        result = tl.where(normalized > 0, result, 0.0)
        plain_sums += tl.sum(result, 1)
        centered_sums += tl.sum(result * (values - mean[:, None]), 1)
        result *= scale[:, None]
        if ACCUMULATE:
            result += tl.trans(tl.load(gradient + indices, mask, 0.0))
        tl.store(gradient + indices, tl.trans(result.to(values.dtype)), mask)
    store_pair(sums, channels, STRIDE, plain_sums, centered_sums, is_channel)
    tl.store(kernel_partials + center_indices, center_gradient, center_mask)
    if SIDE == 3:
        tl.store(kernel_partials + ring_indices, ring_gradient, ring_mask)


@triton.jit
def add_rows(
    columns: tl.tensor,
    mask: tl.tensor,
    row_count: tl.tensor,
    stride: tl.tensor,
    pair_offset: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Returns the sums of `row_count` rows at the pointers `columns`, and of those `pair_offset` further on."""
    first, second = tl.zeros([ROWS, columns.shape[0]], tl.float32), tl.zeros([ROWS, columns.shape[0]], tl.float32)
    for start in range(0, row_count, ROWS):
        rows = (start + tl.arange(0, ROWS))[:, None]
        pointers, is_value = columns[None, :] + rows * stride, (rows < row_count) & mask[None, :]
        first += tl.load(pointers, is_value, 0.0)
        second += tl.load(pointers + pair_offset, is_value, 0.0)
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit
def finalize_gradients(
    arguments: tl.tensor,
    source: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    kernel_partials: tl.tensor,
    coefficients: tl.tensor,
    moments: tl.tensor,
    statistics: tl.tensor,
    corrections: tl.tensor,
    affine_gradient: tl.tensor,
    kernel_gradient: tl.tensor,
    map_gradient: tl.tensor,
    NAMES: tl.constexpr,
    EPSILON: tl.constexpr,
    PIXELS: tl.constexpr,
    STRIDE: tl.constexpr,
    MAP_CHANNELS: tl.constexpr,
    MAP_STRIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    KERNEL_ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Completes one layer's backward pass, with three kinds of program.

    With S and C the totals of `sums`, and unless the layer `is_fixed`, it adds `scale * S / PIXELS` to a channel's
    bias, and `scale * C / (variance + EPSILON) / PIXELS` to its slope.

    1. `row_splits` programs for each channel tile write `map_gradient` [PIXELS, MAP_STRIDE], which is
       `gradient - bias - (source - mean) * slope` of the newest MAP_CHANNELS. No earlier layer reads those.
    2. One program for each channel tile writes `affine_gradient`: `C / sqrt(variance + EPSILON)` and S. It stores
       the older channels' bias and slope in `corrections`.
    3. The other programs add the rows of `kernel_partials` [split_count, kernel_size] into `kernel_gradient`.

    Args:
        source: [PIXELS, STRIDE], the layer's input.
        gradient: [PIXELS, STRIDE], accumulated by this layer and the later ones.
        sums: [sum_count, 2, STRIDE], from this layer's backward kernel.
        statistics: [2, STRIDE] at `statistics_offset`, the batch's mean and variance.
        corrections: [2, STRIDE] at `statistics_offset`, the bias and slope of the later layers.
    """
    channel_count = load_argument(arguments, NAMES, "channel_count", ALIGNMENT)
    norm_offset = load_argument(arguments, NAMES, "norm_offset")
    is_fixed = load_argument(arguments, NAMES, "is_fixed")
    statistics_offset = load_argument(arguments, NAMES, "statistics_offset")
    sum_count = load_argument(arguments, NAMES, "sum_count")
    row_splits = load_argument(arguments, NAMES, "row_splits")
    MAP_CHUNKS: tl.constexpr = (MAP_STRIDE + COLUMNS - 1) // COLUMNS
    program, first_new = tl.program_id(0), channel_count - MAP_CHANNELS
    map_programs = row_splits * MAP_CHUNKS
    kernel_program = program - map_programs - tl.cdiv(channel_count, COLUMNS)
    if kernel_program < 0:
        columns = tl.where(program < map_programs, program % MAP_CHUNKS, program - map_programs) * COLUMNS + tl.arange(
            0, COLUMNS
        )
        channels = tl.where(program < map_programs, first_new, 0) + columns
        is_channel = channels < channel_count
        scale = tl.load(coefficients + norm_offset + channels, is_channel & (is_fixed == 0), 0.0)
        variance = tl.load(moments + norm_offset + channel_count + channels, is_channel, 1.0) + EPSILON
        mean = tl.load(statistics + statistics_offset + channels, is_channel, 0.0)
        bias, slope = load_pair(corrections + statistics_offset, channels, STRIDE)
        plain_sum, centered_sum = add_rows(sums + channels, is_channel, sum_count, 2 * STRIDE, STRIDE, ROWS // 2)
        bias += scale * plain_sum / PIXELS
        slope += scale * centered_sum / variance / PIXELS
        if program < map_programs:
            for start in tl.range(program // MAP_CHUNKS * ROWS, PIXELS, row_splits * ROWS, num_stages=3):
                rows = (start + tl.arange(0, ROWS))[:, None]
                indices, mask = (
                    rows * STRIDE + (first_new + columns)[None, :],
                    (rows < PIXELS) & (columns < MAP_CHANNELS)[None, :],
                )
                centered = tl.load(source + indices, mask, 0.0) - mean[None, :]
                result = tl.where(
                    mask, tl.load(gradient + indices, mask, 0.0) - bias[None, :] - centered * slope[None, :], 0.0
                )
                pointers, mask = (
                    map_gradient + rows * MAP_STRIDE + columns[None, :],
                    (rows < PIXELS) & (columns < MAP_STRIDE)[None, :],
                )
                tl.store(pointers, result.to(map_gradient.dtype.element_ty), mask)
        else:
            gamma_gradient = centered_sum * tl.rsqrt(variance)
            store_pair(affine_gradient + norm_offset, channels, channel_count, gamma_gradient, plain_sum, is_channel)
            store_pair(corrections + statistics_offset, channels, STRIDE, bias, slope, channels < first_new)
    else:
        size = load_argument(arguments, NAMES, "kernel_size", KERNEL_ALIGNMENT)
        split_count = load_argument(arguments, NAMES, "split_count")
        elements = kernel_program * ROWS + tl.arange(0, ROWS)
        total, _ = add_rows(kernel_partials + elements, elements < size, split_count, size, 0, COLUMNS)
        tl.store(
            kernel_gradient + load_argument(arguments, NAMES, "kernel_offset") + elements,
            total.to(kernel_gradient.dtype.element_ty),
            elements < size,
        )
