"""Device functions that the forward and backward kernels share."""

import triton
import triton.language as tl


@triton.constexpr_function
def find_index(names: str, name: str) -> int:
    return names.split(",").index(name)


@triton.jit
def load_argument(
    arguments: tl.tensor, NAMES: tl.constexpr, name: tl.constexpr, MULTIPLE: tl.constexpr = 1
) -> tl.tensor:
    """Returns the launch's integer `name`, which the compiler may assume is a multiple of `MULTIPLE`."""
    return tl.multiple_of(tl.load(arguments + find_index(NAMES, name)), MULTIPLE)


@triton.jit
def load_pair(pairs: tl.tensor, channels: tl.tensor, channel_count: tl.tensor) -> tl.tuple:
    """Returns the two values that `pairs` [2, channel_count] holds for each of `channels`, or zeros past the end."""
    mask = channels < channel_count
    return tl.load(pairs + channels, mask, 0.0), tl.load(pairs + channel_count + channels, mask, 0.0)


@triton.jit
def store_pair(
    pairs: tl.tensor, channels: tl.tensor, stride: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor
) -> None:
    """Writes both rows of `pairs` [2, stride] at `channels`."""
    tl.store(pairs + channels, first, mask)
    tl.store(pairs + stride + channels, second, mask)


@triton.jit
def apply_relu(values: tl.tensor) -> tl.tensor:
    """Keeps NaN, so that an overflow reaches the loss."""
    return tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def round_up_channels(channel_count: tl.tensor) -> tl.tensor:
    """Masks at multiples of 16 keep loads vectorized. The extra channels meet a scale and shift of zero."""
    return (channel_count + 15) // 16 * 16
