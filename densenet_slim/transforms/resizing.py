"""The image resizers.

`resize_antialiased` reproduces Pillow, which public weights expect. `resize_bilinear` reproduces TensorFlow 1, which
slim's weights expect, and also scales most training crops. `downscale_antialiased` scales the large training crops,
on which `resize_antialiased` is several times slower. `resize_batch` is the only one that XLA compiles with a
different box for each image, so it runs inside the training step.
"""

import tensorflow as tf

from densenet_slim.utils.image_size import Shape


def round_to_uint8(pixels: tf.Tensor) -> tf.Tensor:
    """Rounds float pixels to the nearest integer and clips them to 0..255."""
    return tf.cast(tf.clip_by_value(pixels + 0.5, 0, 255), tf.uint8)


def compute_fitted_shape(image_shape: tf.Tensor | Shape, shape: Shape) -> tf.Tensor:
    """Returns int32 [2], the largest height and width within `shape` that have the aspect of `image_shape`."""
    sides = tf.cast(image_shape, tf.int64)
    candidates = (2 * sides * tf.constant(shape, tf.int64)[:, None] + sides[:, None]) // (2 * sides[:, None])
    return tf.cast(tf.maximum(tf.reduce_min(candidates, 0), 1), tf.int32)


def resize_antialiased(image: tf.Tensor, scaled_shape: tf.Tensor, shape: tf.Tensor | Shape, bicubic: bool) -> tf.Tensor:
    """Scales an [H, W, C] image to `scaled_shape`, and returns the central crop of `shape` as uint8.

    The horizontal pass comes first, and its result is rounded to uint8. The kernel is bicubic or bilinear.
    """
    scale, channels = tf.cast(scaled_shape / tf.shape(image)[:2], tf.float32), tf.shape(image)[2]
    shift = -tf.round(tf.cast(scaled_shape - shape, tf.float32) / 2)
    for axis in (1, 0):
        lines = tf.transpose(image, [1, 0, 2])
        lines = tf.raw_ops.ScaleAndTranslate(
            images=tf.reshape(lines, [1, tf.shape(lines)[0], 1, -1]),  # The op is fastest along its first axis.
            size=[shape[axis], 1],
            scale=[scale[axis], 1.0],
            translation=[shift[axis], 0.0],
            kernel_type="keyscubic" if bicubic else "triangle",
        )
        image = tf.reshape(round_to_uint8(lines), [shape[axis], -1, channels])
    return image


def downscale_antialiased(image: tf.Tensor, shape: tf.Tensor | Shape) -> tf.Tensor:
    """Scales an [H, W, C] image to uint8 of `shape` with a bilinear kernel, without intermediate rounding."""
    return round_to_uint8(tf.image.resize(image, shape, antialias=True))


def resize_bilinear(image: tf.Tensor, shape: tf.Tensor | Shape, legacy: bool) -> tf.Tensor:
    """Scales an [H, W, C] image to float32 of `shape` without antialiasing. `legacy` omits half-pixel centers."""
    return tf.raw_ops.ResizeBilinear(images=image[None], size=shape, half_pixel_centers=not legacy)[0]


def resize_batch(images: tf.Tensor, corner: tf.Tensor, extent: tf.Tensor, shape: Shape, reflect: bool) -> tf.Tensor:
    """Scales one box of each float32 [N, H, W, C] image to `shape`, as two matrix products.

    `corner` and `extent` are [N, 2], in pixels. Outside the image, pixels are mirrored if `reflect`, and else zero.
    """
    rows, columns = (
        _compute_bicubic_weights(corner[:, axis, None], extent[:, axis, None], size, shape[axis], reflect)
        for axis, size in enumerate(images.shape[1:3])
    )
    return tf.einsum("nxw,nywc->nyxc", columns, tf.einsum("nyh,nhwc->nywc", rows, images))


def _compute_bicubic_weights(start: tf.Tensor, extent: tf.Tensor, size: int, new_size: int, reflect: bool) -> tf.Tensor:
    """Returns [N, new_size, size], the antialiased bicubic weight of each input pixel in each output pixel."""
    positions = (start + extent * ((tf.range(new_size, dtype=tf.float32) + 0.5) / new_size))[..., None]
    if reflect:
        positions = size - tf.abs(size - tf.abs(positions))
    x = tf.abs(tf.range(size, dtype=tf.float32) + 0.5 - positions) / tf.maximum(extent / new_size, 1)[..., None]
    weights = tf.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * tf.square(tf.nn.relu(2 - x)))
    is_inside = (positions >= 0) & (positions <= size)
    return tf.where(is_inside, tf.math.divide_no_nan(weights, tf.reduce_sum(weights, -1, True)), 0)
