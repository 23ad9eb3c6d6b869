"""`Transform.resize_image` in NumPy, for prediction without TensorFlow.

It gives the same pixels, so it performs the float32 operations of TensorFlow's kernels in their order.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.image_size import Shape

_GRAY_WEIGHTS = np.array([0.2989, 0.5870, 0.1140], np.float32)
_BLOCK_ROWS = 128  # the rows that are transposed at a time, so that they stay in the cache
_BLOCK_VALUES = 1 << 16  # the output values that are accumulated at a time, so that they stay in the cache


Resampler = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def resample_columns(image: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Filters the rows of uint8 [H, W, C] with `indices` and `weights`, [taps, outputs]. Returns [outputs, H, C]."""
    return _filter_lines(_transpose_image(image), indices, weights)


def resize_array(transform: Transform, image: np.ndarray, resample: Resampler = resample_columns) -> np.ndarray:
    """Resizes one uint8 [H, W, 1 or 3] image to uint8 of `transform.input_shape`."""
    if image.shape[2] > transform.channels:
        image = _convert_to_gray(image)
    shape, sides = transform.shape, np.array(image.shape[:2])
    if transform.geometry == "pad":
        candidates = (2 * sides * np.array(shape)[:, None] + sides[:, None]) // (2 * sides[:, None])
        fitted_shape = tuple(np.maximum(candidates.min(0), 1).tolist())
        image = _resize_and_crop(image, fitted_shape, fitted_shape, transform.interpolation, resample)
    elif transform.geometry == "stretch":
        top, left = (sides * (1 - transform.crop_fraction) / 2).astype(int)
        cropped = image[top : sides[0] - top, left : sides[1] - left]
        image = _resize_and_crop(cropped, shape, shape, transform.interpolation, resample)
    elif transform.geometry == "resize_crop":
        scaled_shape = tuple((sides * transform.list_min_scaled_sides(shape) // sides[:, None]).max(0).tolist())
        image = _resize_and_crop(image, scaled_shape, shape, transform.interpolation, resample)
    return np.broadcast_to(_crop_or_pad(image, shape), transform.input_shape)


def _convert_to_gray(image: np.ndarray) -> np.ndarray:
    red, green, blue = (image[..., [c]] * np.float32(1 / 255) * weight for c, weight in enumerate(_GRAY_WEIGHTS))
    return ((red + green + blue) * np.float32(255.5)).astype(np.uint8)


def _crop_or_pad(image: np.ndarray, shape: Shape) -> np.ndarray:
    if image.shape[:2] == shape:
        return image
    top, left = (max(side - target, 0) // 2 for side, target in zip(image.shape, shape, strict=False))
    image = image[top : top + shape[0], left : left + shape[1]]
    missing = (target - side for side, target in zip(image.shape, shape, strict=False))
    return np.pad(image, [*((count // 2, count - count // 2) for count in missing), (0, 0)])


def _resize_and_crop(
    image: np.ndarray, scaled_shape: Shape, shape: Shape, interpolation: str, resample: Resampler
) -> np.ndarray:
    """Scales `image` to `scaled_shape`, and returns the central crop of `shape`."""
    if image.shape[:2] == scaled_shape == shape:
        return image
    if interpolation == "legacy":
        return _resize_legacy(image, scaled_shape, shape)
    (row_indices, row_weights), column_taps = (
        _compute_taps(image.shape[axis], scaled_shape[axis], shape[axis], interpolation == "bicubic") for axis in (0, 1)
    )
    first_row, last_row = row_indices.min(), row_indices.max()
    columns = resample(image[first_row : last_row + 1], *column_taps)
    return resample(columns, row_indices - first_row, row_weights)


def _transpose_image(image: np.ndarray) -> np.ndarray:
    """Swaps the rows and the columns. Copying one channel at a time is several times faster than copying pixels."""
    transposed = np.empty((image.shape[1], image.shape[0], image.shape[2]), np.uint8)
    for start, channel in itertools.product(range(0, len(image), _BLOCK_ROWS), range(image.shape[2])):
        transposed[:, start : start + _BLOCK_ROWS, channel] = image[start : start + _BLOCK_ROWS, :, channel].T
    return transposed


@functools.lru_cache(maxsize=256)
def _compute_taps(side: int, scaled_side: int, output_side: int, bicubic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the input indices and the weights of ScaleAndTranslate along one axis, each [taps, output_side]."""
    inverse_scale = np.float32(1 / np.float64(np.float32(scaled_side / side)))
    kernel_scale = max(inverse_scale, np.float32(1))
    radius = kernel_scale * (2 if bicubic else 1)
    centers = (np.arange(output_side, dtype=np.float32) + 0.5) * inverse_scale
    centers += inverse_scale * round((scaled_side - output_side) / 2)
    starts, ends = np.clip([np.ceil(centers - radius - 0.5), np.floor(centers + radius - 0.5)], 0, side - 1).astype(int)
    indices = starts + np.arange((ends - starts).max() + 1)[:, None]
    x = np.abs((indices.astype(np.float32) + 0.5 - centers) * (1 / kernel_scale))
    if bicubic:
        outer = np.where(x < 2, ((-0.5 * x + 2.5) * x - 4) * x + 2, 0)
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
    else:
        weights = np.maximum(1 - x, 0)
    weights *= indices <= ends
    return np.minimum(indices, ends), weights * (1 / weights.cumsum(0)[-1])


def _filter_lines(image: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Resamples the first axis of `image` with the result of `_compute_taps`."""
    output = np.empty((indices.shape[1], *image.shape[1:]), np.uint8)
    step = max(_BLOCK_VALUES // image[0].size, 1)
    for block in (slice(start, start + step) for start in range(0, len(output), step)):
        total = np.zeros(output[block].shape, np.float32)
        for tap_indices, tap_weights in zip(indices[:, block], weights[:, block, None, None], strict=True):
            term = image[tap_indices].astype(np.float32)
            term *= tap_weights
            total += term
        output[block] = _round_to_uint8(total)
    return output


def _resize_legacy(image: np.ndarray, scaled_shape: Shape, shape: Shape) -> np.ndarray:
    def locate_samples(axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        side, start = image.shape[axis], (scaled_shape[axis] - shape[axis]) // 2
        positions = np.arange(start, start + shape[axis], dtype=np.float32) * (np.float32(side) / scaled_shape[axis])
        lower, upper = np.floor(positions), np.minimum(np.ceil(positions), side - 1)
        return lower.astype(int), upper.astype(int), (positions - lower)[:, None]

    def interpolate(first: np.ndarray, second: np.ndarray, fraction: np.ndarray) -> np.ndarray:
        return first + np.subtract(second, first, dtype=np.float32) * fraction

    (top, bottom, row_fraction), (left, right, column_fraction) = locate_samples(0), locate_samples(1)
    upper, lower = (
        interpolate(x.take(left, 1), x.take(right, 1), column_fraction) for x in (image[top], image[bottom])
    )
    return _round_to_uint8(interpolate(upper, lower, row_fraction[:, None]))


def _round_to_uint8(pixels: np.ndarray) -> np.ndarray:
    return (pixels + 0.5).clip(0, 255).astype(np.uint8)
