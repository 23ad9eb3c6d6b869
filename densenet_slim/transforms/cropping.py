"""Random crops: of a batch of small images, or of one large image during decoding."""

import functools
import math

import tensorflow as tf

from densenet_slim.transforms.augmentation import Augmentation, RandomValues
from densenet_slim.transforms.resizing import compute_fitted_shape, downscale_antialiased, resize_batch, resize_bilinear
from densenet_slim.transforms.transform import Transform, decode_image
from densenet_slim.utils.image_size import Shape

_JPEG_RATIOS = (1, 2, 4, 8)


def _sample_box(
    image_shape: tf.Tensor, random_values: RandomValues, augmentation: Augmentation, transform: Transform
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the corner and extent, each [..., 2] in pixels, of a random crop from an image of `image_shape`."""
    keeps_whole_image = transform.geometry in ("stretch", "pad")
    aspect = tf.constant([side / min(transform.shape) for side in transform.shape])
    full_extent = image_shape if keeps_whole_image else aspect * tf.reduce_min(image_shape / aspect)
    if augmentation.short_sides:
        low, high = augmentation.short_sides
        short_side = low + tf.floor(random_values["area"][..., :1] * (high - low + 1))
        extent = tf.minimum(tf.reduce_min(image_shape) * transform.shape / short_side, full_extent)
    elif augmentation.min_area < 1:
        area = augmentation.min_area + (1 - augmentation.min_area) * random_values["area"]
        skew = tf.exp((random_values["aspect"] - 0.5) * (0 if transform.geometry == "pad" else math.log(4 / 3)))
        unit = image_shape if keeps_whole_image else tf.sqrt(tf.reduce_prod(image_shape) * (aspect / aspect[::-1]))
        candidates = tf.sqrt(area)[..., None] * tf.stack([skew, 1 / skew], -1) * unit
        fits = tf.cast(tf.reduce_all(candidates <= image_shape, -1, keepdims=True), tf.float32)
        first_fit = fits * tf.cast(tf.cumsum(fits, -2) < 1.5, tf.float32)
        extent = tf.reduce_sum(candidates * first_fit, -2) + full_extent * (1 - tf.reduce_sum(first_fit, -2))
    else:
        extent = full_extent + 0 * random_values["corner"]
        return (image_shape - extent) / 2, extent
    return (image_shape - extent) * random_values["corner"], extent


def crop_batch(
    images: tf.Tensor, random_values: RandomValues, augmentation: Augmentation, transform: Transform, shape: Shape
) -> tf.Tensor:
    """Crops, shifts and scales `images` [N, H, W, C] to float32 [N, *shape, C]. `random_values` has N rows."""
    _, height, width, channels = images.shape
    image_shape = tf.constant([height, width], tf.float32)
    if transform.geometry == "crop_or_pad":
        extent = 0 * random_values["corner"] + transform.shape
        corner = tf.floor((image_shape - extent) / 2)
    else:
        corner, extent = _sample_box(image_shape, random_values, augmentation, transform)
    max_shift = tf.round(image_shape * augmentation.shift)
    corner += tf.floor(random_values["corner"] * (2 * max_shift + 1)) - max_shift
    fill = list(transform.mean[:channels]) if augmentation.fill == "mean" else 0.0
    pixels = tf.cast(images, tf.float32) - fill
    reflect = augmentation.fill == "reflect"
    if transform.geometry != "pad":
        return resize_batch(pixels, corner, extent, shape, reflect) + fill
    with tf.init_scope():  # XLA needs a static shape
        fitted_shape = tuple(compute_fitted_shape((height, width), shape).numpy().tolist())
    return tf.image.resize_with_crop_or_pad(resize_batch(pixels, corner, extent, fitted_shape, reflect) + fill, *shape)


def crop_image(
    image: tf.Tensor, random_values: RandomValues, augmentation: Augmentation, transform: Transform, shape: Shape
) -> tf.Tensor:
    """Returns a random crop of `image` [H, W, C] as uint8 [*shape, channels]. `random_values` is unbatched."""
    top, left, height, width = tf.unstack(_sample_window(tf.shape(image)[:2], random_values, augmentation, transform))
    scaled_shape = _compute_scaled_shape(tf.shape(image)[:2], transform, shape)
    return _resize_crop(image[top : top + height, left : left + width], transform, scaled_shape, shape)


def decode_crop(
    encoded: tf.Tensor, random_values: RandomValues, augmentation: Augmentation, transform: Transform, shape: Shape
) -> tf.Tensor:
    """`crop_image` for encoded bytes. For a JPEG, decodes only the crop, at the lowest sufficient resolution."""

    def decode_jpeg_crop() -> tf.Tensor:
        image_shape = tf.io.extract_jpeg_shape(encoded)[:2]
        window = _sample_window(image_shape, random_values, augmentation, transform)
        scaled_shape = _compute_scaled_shape(image_shape, transform, shape)
        max_ratio = tf.reduce_min(window[2:] // scaled_shape)

        def decode_at_ratio(ratio: int) -> tf.Tensor:
            start, end = ((edge + ratio // 2) // ratio for edge in (window[:2], window[:2] + window[2:]))
            return tf.io.decode_and_crop_jpeg(encoded, tf.concat([start, end - start], 0), 3, ratio)

        ratio_index = tf.reduce_sum(tf.cast(max_ratio >= _JPEG_RATIOS[1:], tf.int32))
        crop = tf.switch_case(ratio_index, [functools.partial(decode_at_ratio, ratio) for ratio in _JPEG_RATIOS])
        return _resize_crop(crop, transform, scaled_shape, shape)

    def decode_png_crop() -> tf.Tensor:
        return crop_image(decode_image(encoded), random_values, augmentation, transform, shape)

    return tf.cond(tf.io.is_jpeg(encoded), decode_jpeg_crop, decode_png_crop)


def _sample_window(
    image_shape: tf.Tensor, random_values: RandomValues, augmentation: Augmentation, transform: Transform
) -> tf.Tensor:
    """Returns the box of `_sample_box` as int32 [top, left, height, width], inside the image."""
    corner, extent = _sample_box(tf.cast(image_shape, tf.float32), random_values, augmentation, transform)
    extent = tf.clip_by_value(tf.cast(extent + 0.5, tf.int32), 1, image_shape)
    return tf.concat([tf.minimum(tf.cast(corner + 0.5, tf.int32), image_shape - extent), extent], 0)


def _compute_scaled_shape(image_shape: tf.Tensor, transform: Transform, shape: Shape) -> tf.Tensor:
    """Returns the part of `shape` that a crop fills. With `pad`, it is the part that the whole image would fill."""
    return compute_fitted_shape(image_shape, shape) if transform.geometry == "pad" else tf.constant(shape)


def _resize_crop(crop: tf.Tensor, transform: Transform, scaled_shape: tf.Tensor, shape: Shape) -> tf.Tensor:
    crop, legacy = transform.convert_channels(crop), transform.interpolation == "legacy"
    # Bilinear interpolation reads every input pixel when it downscales by a factor below 2.
    pixels = tf.cond(
        tf.constant(True) if legacy else tf.reduce_min(tf.shape(crop)[:2] // scaled_shape) < 2,
        lambda: tf.cast(resize_bilinear(crop, scaled_shape, legacy), tf.uint8),
        lambda: downscale_antialiased(crop, scaled_shape),
    )
    if transform.geometry == "pad":
        pixels = tf.image.resize_with_crop_or_pad(pixels, *shape)
    return tf.ensure_shape(pixels, [*shape, transform.channels])
