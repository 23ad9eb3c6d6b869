"""The forward kernels. Whichever writes a feature map also writes each tile's moments to `partials`."""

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
def store_tile_moments(
    partials: tl.tensor,
    values: tl.tensor,
    is_valid: tl.tensor,
    row_count: tl.tensor,
    channels: tl.tensor,
    STRIDE: tl.constexpr,
) -> None:
    """Writes the mean of the valid rows of `values`, and their summed squared deviations, to `partials` [2, STRIDE]."""
    values = values.to(tl.float32)
    mean = tl.sum(tl.where(is_valid[:, None], values, 0.0), 0) / row_count
    deviations = tl.where(is_valid[:, None], values - mean[None, :], 0.0)
    store_pair(partials, channels, STRIDE, mean, tl.sum(deviations * deviations, 0), channels < STRIDE)


@triton.jit
def copy_input(
    arguments: tl.tensor,
    images: tl.tensor,
    features: tl.tensor,
    partials: tl.tensor,
    NAMES: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    PARTIAL_STRIDE: tl.constexpr,
    COPY: tl.constexpr,
    MEASURE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Starts a block's buffer. The grid is [pixel tiles, channel tiles].

    Args:
        images: [PIXELS, CHANNELS].
        features: Output if COPY, [PIXELS, STRIDE]: `images`, followed by zeros.
        partials: Output if MEASURE, [pixel tiles, 2, PARTIAL_STRIDE]: see `store_tile_moments`.
    """
    tile, first_channel = tl.program_id(0), tl.program_id(1) * COLUMNS
    rows, channels = tile * ROWS + tl.arange(0, ROWS), first_channel + tl.arange(0, COLUMNS)
    is_row = (rows < PIXELS)[:, None]
    values = tl.load(
        images + rows[:, None] * CHANNELS + channels[None, :], is_row & (channels < CHANNELS)[None, :], 0.0
    )
    if COPY:
        tl.store(features + rows[:, None] * STRIDE + channels[None, :], values, is_row & (channels < STRIDE)[None, :])
    if MEASURE and first_channel < CHANNELS:
        row_count, destination = tl.minimum(PIXELS - tile * ROWS, ROWS), partials + tile * 2 * PARTIAL_STRIDE
        store_tile_moments(destination, values, rows < PIXELS, row_count, channels, PARTIAL_STRIDE)


@triton.jit
def convolve(
    arguments: tl.tensor,
    source: tl.tensor,
    kernels: tl.tensor,
    coefficients: tl.tensor,
    destination: tl.tensor,
    partials: tl.tensor,
    NAMES: tl.constexpr,
    PIXELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STORED_OUTPUTS: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    DESTINATION_STRIDE: tl.constexpr,
    PARTIAL_STRIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    KERNEL_ALIGNMENT: tl.constexpr,
    MEASURE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes `conv2d(relu(source * scale + shift), kernel)` with SAME padding. The grid is [pixel, output] tiles.

    A 3x3 kernel loads each pixel three times, not nine: the products with its left and right columns are computed
    unshifted, and then moved by one pixel. So the first and last rows of its tile produce no output.

    Args:
        source: [PIXELS, SOURCE_STRIDE], of which `channel_count` channels are read.
        destination: Output, [PIXELS, DESTINATION_STRIDE]. STORED_OUTPUTS channels from `first_output` are written:
            the OUTPUTS results, and then zeros.
        partials: Output if MEASURE, [pixel tiles, 2, PARTIAL_STRIDE]: see `store_tile_moments`.
    """
    channel_count = load_argument(arguments, NAMES, "channel_count", ALIGNMENT)
    kernels += load_argument(arguments, NAMES, "kernel_offset", KERNEL_ALIGNMENT)
    coefficients += load_argument(arguments, NAMES, "norm_offset", ALIGNMENT)
    destination += load_argument(arguments, NAMES, "first_output", ALIGNMENT)
    HALO: tl.constexpr = SIDE // 2
    TILE: tl.constexpr = ROWS - 2 * HALO
    tile, local_rows = tl.program_id(0), tl.arange(0, ROWS)
    rows, outputs = tile * TILE - HALO + local_rows, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_pixel = (rows >= 0) & (rows < PIXELS)
    y = rows // WIDTH % HEIGHT
    left, result, right = (
        tl.zeros([ROWS, COLUMNS], tl.float32),
        tl.zeros([ROWS, COLUMNS], tl.float32),
        tl.zeros([ROWS, COLUMNS], tl.float32),
    )
    # Provably positive, because a branch that skips the loop makes ptxas serialize wgmma.
    step_count = SIDE * (tl.maximum((channel_count - 1) // DEPTH, 0) + 1)
    tl.assume(step_count > 0)
    for step in tl.range(step_count, num_stages=STAGES):
        channels, dy = step // SIDE * DEPTH + tl.arange(0, DEPTH), step % SIDE - HALO
        is_inside = is_pixel & (y + dy >= 0) & (y + dy < HEIGHT) if SIDE == 3 else is_pixel
        mask = is_inside[:, None] & (channels < round_up_channels(channel_count))[None, :]
        values = tl.load(source + (rows + dy * WIDTH)[:, None] * SOURCE_STRIDE + channels[None, :], mask, 0.0)
        scale, shift = load_pair(coefficients, channels, channel_count)
        activations = apply_relu(values * scale[None, :] + shift[None, :]).to(values.dtype)
        taps = kernels + ((dy + HALO) * SIDE * channel_count + channels)[:, None] * OUTPUTS + outputs[None, :]
        is_weight, tap_size = (
            (channels < channel_count)[:, None] & (outputs < OUTPUTS)[None, :],
            channel_count * OUTPUTS,
        )
        if SIDE == 3:
            activations = tl.where(is_inside[:, None], activations, 0.0).to(values.dtype)
            left = tl.dot(activations, tl.load(taps, is_weight, 0.0), left)
            right = tl.dot(activations, tl.load(taps + 2 * tap_size, is_weight, 0.0), right)
        result = tl.dot(activations, tl.load(taps + HALO * tap_size, is_weight, 0.0), result)
    if SIDE == 3:
        x, indices = (rows % WIDTH)[:, None], tl.broadcast_to(local_rows[:, None], [ROWS, COLUMNS])
        result += tl.where(x > 0, tl.gather(left, tl.maximum(indices - 1, 0), 0), 0.0)
        result += tl.where(x < WIDTH - 1, tl.gather(right, tl.minimum(indices + 1, ROWS - 1), 0), 0.0)
        is_pixel &= (local_rows > 0) & (local_rows < ROWS - 1)
    rounded, mask = result.to(destination.dtype.element_ty), is_pixel[:, None] & (outputs < STORED_OUTPUTS)[None, :]
    tl.store(destination + rows[:, None] * DESTINATION_STRIDE + outputs[None, :], rounded, mask)
    if MEASURE:
        row_count = tl.minimum(PIXELS - tile * TILE, TILE)
        store_tile_moments(partials + tile * 2 * PARTIAL_STRIDE, rounded, is_pixel, row_count, outputs, PARTIAL_STRIDE)


@triton.jit
def compute_coefficients(
    arguments: tl.tensor,
    partials: tl.tensor,
    affine: tl.tensor,
    statistics: tl.tensor,
    moments: tl.tensor,
    coefficients: tl.tensor,
    NAMES: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Merges the newest map's tile moments, and prepares the next normalization. The grid is [channel tiles].

    With n, m and s a tile's pixel count, mean and summed squared deviations:
    `mean = sum(n * m) / pixel_count` and `variance = sum(s + n * (m - mean)**2) / pixel_count`.

    Args:
        partials: [ceil(pixel_count / tile_size), 2, partial_stride], for channels `first_new` to `channel_count`.
        affine: Gamma and beta.
        statistics: [2, stride] at `statistics_offset`: the buffer's mean and variance. The new channels are written.
        moments: Output unless `is_fixed`: `statistics` of the first `channel_count` channels.
        coefficients: Output unless `is_fixed`.
    """
    channel_count = load_argument(arguments, NAMES, "channel_count")
    first_new = load_argument(arguments, NAMES, "first_new")
    is_fixed = load_argument(arguments, NAMES, "is_fixed")
    norm_offset = load_argument(arguments, NAMES, "norm_offset")
    statistics_offset = load_argument(arguments, NAMES, "statistics_offset")
    stride = load_argument(arguments, NAMES, "stride")
    pixel_count = load_argument(arguments, NAMES, "pixel_count")
    tile_size = load_argument(arguments, NAMES, "tile_size")
    partial_stride = load_argument(arguments, NAMES, "partial_stride")
    channels = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_channel = channels < channel_count
    gamma, beta = load_pair(affine + norm_offset, channels, channel_count)
    mean, variance = load_pair(statistics + statistics_offset, channels, stride)
    if (tl.program_id(0) + 1) * COLUMNS > first_new:
        is_new, columns = is_channel & (channels >= first_new), partials + channels - first_new
        pivot = tl.load(columns, is_new, 0.0)
        sums, squares = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, tl.cdiv(pixel_count, tile_size), ROWS):
            tiles = (start + tl.arange(0, ROWS))[:, None]
            counts = tl.maximum(tl.minimum(pixel_count - tiles * tile_size, tile_size), 0)
            pointers, mask = columns[None, :] + tiles * 2 * partial_stride, (counts > 0) & is_new[None, :]
            deviations = tl.load(pointers, mask, 0.0) - pivot[None, :]
            sums += counts * deviations
            squares += counts * deviations * deviations + tl.load(pointers + partial_stride, mask, 0.0)
        deviation = tl.sum(sums, 0) / pixel_count
        mean = tl.where(is_new, pivot + deviation, mean)
        variance = tl.where(is_new, apply_relu(tl.sum(squares, 0) / pixel_count - deviation * deviation), variance)
        store_pair(statistics + statistics_offset, channels, stride, mean, variance, is_new)
    if is_fixed == 0:
        scale = gamma * tl.rsqrt(variance + EPSILON)
        store_pair(moments + norm_offset, channels, channel_count, mean, variance, is_channel)
        store_pair(coefficients + norm_offset, channels, channel_count, scale, beta - mean * scale, is_channel)


@triton.jit
def normalize_and_pool(
    arguments: tl.tensor,
    features: tl.tensor,
    coefficients: tl.tensor,
    output: tl.tensor,
    argmax: tl.tensor,
    NAMES: tl.constexpr,
    OUTPUT_PIXELS: tl.constexpr,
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
    """Computes `pool(relu(features * scale + shift))`. The grid is [output pixel tiles, channel tiles].

    Args:
        features: [PIXELS, STRIDE], of which CHANNELS are read.
        output: Output, [OUTPUT_PIXELS, STRIDE].
        argmax: Output if WINDOW is 3, int8 of the same shape: 3 * row + column of the maximum in its window.
        WINDOW: 1 for no pool, 2 for a 2x2 average, 3 for a padded 3x3 maximum. Both pools have stride 2.
    """
    norm_offset = load_argument(arguments, NAMES, "norm_offset")
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    scale, shift = load_pair(coefficients + norm_offset, channels, CHANNELS)
    STEP: tl.constexpr = 1 if WINDOW == 1 else 2
    image, y, x = rows // (OUTPUT_HEIGHT * OUTPUT_WIDTH), rows // OUTPUT_WIDTH % OUTPUT_HEIGHT, rows % OUTPUT_WIDTH
    mask = (rows < OUTPUT_PIXELS) & (channels < STRIDE)
    result, best_tap = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.int32)
    for tap in tl.static_range(WINDOW * WINDOW):
        source_y, source_x = y * STEP + tap // WINDOW - WINDOW // 3, x * STEP + tap % WINDOW - WINDOW // 3
        is_inside = mask & (source_y >= 0) & (source_y < HEIGHT) & (source_x >= 0) & (source_x < WIDTH)
        values = tl.load(
            features + ((image * HEIGHT + source_y) * WIDTH + source_x) * STRIDE + channels, is_inside, 0.0
        )
        activations = tl.where(is_inside, apply_relu(values * scale + shift), 0.0)
        if WINDOW == 3:
            best_tap = tl.where(activations > result, tap, best_tap)
            result = tl.maximum(result, activations, propagate_nan=tl.PropagateNan.ALL)
        else:
            result += activations * (1 / (WINDOW * WINDOW))
    tl.store(output + rows * STRIDE + channels, result.to(output.dtype.element_ty), mask)
    if WINDOW == 3:
        tl.store(argmax + rows * STRIDE + channels, best_tap.to(tl.int8), mask)
