"""RandAugment (Cubuk, Zoph, Shlens and Le, 2020): two of fourteen operations on each image."""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from densenet_slim.transforms.batch_augmentation import convert_to_gray
from densenet_slim.transforms.resizing import round_to_uint8

Operation = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # float pixels [H, W, C], and a level from -1 to 1


def _warp_image(
    pixels: tf.Tensor,
    matrix: list[list[tf.Tensor | float]],
    shift: list[tf.Tensor | float],
    fill_mode: str = "CONSTANT",
) -> tf.Tensor:
    """Applies an affine transform about the center. `shift` is in fractions of the width and height."""
    image_size = tf.cast(tf.shape(pixels)[1::-1], tf.float32)
    linear, center = tf.convert_to_tensor(matrix, tf.float32), (image_size - 1) / 2
    offset = center - tf.linalg.matvec(linear, center) + image_size * shift
    transform = tf.concat([tf.reshape(tf.concat([linear, offset[:, None]], 1), [6]), [0, 0]], 0)
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=pixels[None],
        transforms=transform[None],
        output_shape=pixels.shape[:2],
        fill_value=128.0,
        fill_mode=fill_mode,
        interpolation="BILINEAR",
    )[0]


def rotate_image(pixels: tf.Tensor, radians: tf.Tensor, fill_mode: str) -> tf.Tensor:
    """Rotates float `pixels` [H, W, C] about the center. "CONSTANT" fills the corners with gray."""
    cos, sin = tf.cos(radians), tf.sin(radians)
    return _warp_image(pixels, [[cos, -sin], [sin, cos]], [0.0, 0.0], fill_mode)


def _stretch_contrast(pixels: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    low, high = tf.reduce_min(pixels, [0, 1]), tf.reduce_max(pixels, [0, 1])
    return tf.where(high > low, tf.math.divide_no_nan(255 * (pixels - low), high - low), pixels)


def _equalize_histogram(pixels: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    channels = pixels.shape[-1]
    bins = tf.cast(pixels, tf.int32) + 256 * tf.range(channels)
    counts = tf.reshape(tf.math.bincount(bins, minlength=256 * channels, dtype=tf.float32), [channels, 256])
    ranks = (tf.cumsum(counts, 1) - counts / 2) / (pixels.shape[0] * pixels.shape[1])
    return 255 * tf.gather(tf.reshape(ranks, [-1]), bins)


def _posterize_image(pixels: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
    return pixels - pixels % 2 ** tf.round(4 * tf.abs(level))


def _make_enhancement(get_baseline: Callable[[tf.Tensor], tf.Tensor]) -> Operation:
    """Returns an operation that scales the difference between the pixels and `get_baseline(pixels)`."""
    return lambda pixels, level: pixels + (pixels - get_baseline(pixels)) * (0.9 * level)


_OPERATIONS: tuple[Operation, ...] = (
    lambda pixels, _: pixels,
    _stretch_contrast,
    _equalize_histogram,
    _posterize_image,
    lambda pixels, level: rotate_image(pixels, level * math.pi / 6, "CONSTANT"),
    lambda pixels, level: tf.where(pixels > 255 * (1 - tf.abs(level)), 255 - pixels, pixels),
    _make_enhancement(tf.zeros_like),
    _make_enhancement(convert_to_gray),
    _make_enhancement(lambda pixels: tf.reduce_mean(convert_to_gray(pixels))),
    _make_enhancement(lambda pixels: tf.nn.avg_pool2d(pixels[None], 3, 1, "SAME")[0]),
    lambda pixels, level: _warp_image(pixels, [[1.0, 0.3 * level], [0.0, 1.0]], [0.0, 0.0]),
    lambda pixels, level: _warp_image(pixels, [[1.0, 0.0], [0.3 * level, 1.0]], [0.0, 0.0]),
    lambda pixels, level: _warp_image(pixels, [[1.0, 0.0], [0.0, 1.0]], [0.45 * level, 0.0]),
    lambda pixels, level: _warp_image(pixels, [[1.0, 0.0], [0.0, 1.0]], [0.0, 0.45 * level]),
)


def apply_rand_augment(image: tf.Tensor, random_values: tf.Tensor, magnitude: float) -> tf.Tensor:
    """Applies two operations to a uint8 `image` [H, W, C] of static shape, at `magnitude` 0 to 10.

    `random_values` [4] selects each operation and its direction.
    """
    for choice, direction in map(tf.unstack, tf.split(random_values, 2)):
        pixels, level = tf.cast(image, tf.float32), tf.sign(direction - 0.5) * magnitude / 10
        branches = [functools.partial(operation, pixels, level) for operation in _OPERATIONS]
        result = tf.switch_case(tf.cast(choice * len(branches), tf.int32), branches)
        image = tf.ensure_shape(round_to_uint8(result), image.shape)
    return image
