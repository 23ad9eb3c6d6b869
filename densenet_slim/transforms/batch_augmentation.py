"""Augmentation of cropped batches. XLA compiles these ops, so they run inside the training step."""

import math

import tensorflow as tf

from densenet_slim.transforms.augmentation import Augmentation, RandomValues

# ImageNet's RGB principal components, one per row, and their eigenvalues on a scale of 0..1.
_EIGENVECTORS = ((-0.5675, -0.5808, -0.5836), (0.7192, -0.0045, -0.6948), (0.4009, -0.8140, 0.4203))
_EIGENVALUES = (0.2175, 0.0188, 0.0045)


def convert_to_gray(pixels: tf.Tensor) -> tf.Tensor:
    """Returns the ITU-R 601 luma [..., 1] of float pixels [..., 1 or 3]."""
    return pixels if pixels.shape[-1] == 1 else tf.reduce_sum(pixels * [0.299, 0.587, 0.114], -1, keepdims=True)


def flip_images(pixels: tf.Tensor, random_values: RandomValues, augmentation: Augmentation) -> tf.Tensor:
    """Flips each image of [N, H, W, C] along each enabled axis whose random value is below 0.5."""
    for name, axis, is_enabled in (("flip", 2, augmentation.flip), ("vertical_flip", 1, augmentation.vertical_flip)):
        if is_enabled:
            pixels = tf.where(random_values[name][:, :, None, None] < 0.5, tf.reverse(pixels, [axis]), pixels)
    return pixels


def jitter_color(pixels: tf.Tensor, random_values: RandomValues, augmentation: Augmentation) -> tf.Tensor:
    """Varies the brightness, saturation, contrast and lighting of float pixels [N, H, W, C], in that order."""
    brightness, saturation, contrast = tf.unstack(2 * random_values["color"][:, :, None, None, None] - 1, axis=1)
    if augmentation.brightness or augmentation.brightness_shift:
        pixels = pixels * (1 + brightness * augmentation.brightness) + brightness * augmentation.brightness_shift
    if augmentation.saturation:
        pixels += (pixels - convert_to_gray(pixels)) * (saturation * augmentation.saturation)
    if augmentation.contrast:
        pixels += (pixels - tf.reduce_mean(pixels, [1, 2], keepdims=True)) * (contrast * augmentation.contrast)
    if augmentation.lighting and pixels.shape[-1] == 3:
        radius, angle = tf.split(random_values["lighting"], 2, 1)
        normal = tf.sqrt(-2 * tf.math.log1p(-radius)) * tf.cos(2 * math.pi * angle)
        pixels += ((normal * _EIGENVALUES * (255 * augmentation.lighting)) @ tf.constant(_EIGENVECTORS))[:, None, None]
    return tf.clip_by_value(pixels, 0, 255) if augmentation.saturation else pixels


def _make_square_mask(images: tf.Tensor, center: tf.Tensor, side: tf.Tensor | float) -> tf.Tensor:
    """Returns a mask [N, H, W, 1] from each square's `center` [N, 2] and `side`, as fractions of the image."""
    rows, columns = (
        tf.cast(tf.abs((tf.range(size, dtype=tf.float32) + 0.5) / size - center[:, axis, None]) < side / 2, tf.float32)
        for axis, size in enumerate(images.shape[1:3])
    )
    return rows[:, :, None, None] * columns[:, None, :, None]


def erase_squares(images: tf.Tensor, random_values: RandomValues, augmentation: Augmentation) -> tf.Tensor:
    """Sets one square of each normalized image of [N, H, W, C] to zero."""
    if not augmentation.erase:
        return images
    return images * (1 - _make_square_mask(images, random_values["erase"], augmentation.erase))


def mix_images(
    images: tf.Tensor, random_values: RandomValues, augmentation: Augmentation
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Applies mixup or CutMix to [N, H, W, C], pairing each image with one of the reversed batch.

    Returns the images and the paired image's weight [N, 1], which is None if both operations are disabled.
    """
    if not (augmentation.mixup or augmentation.cutmix):
        return images, None
    fraction, choice = random_values["mix"][:, 2:3], random_values["mix"][:, 3, None, None, None]
    use_cutmix = choice < (augmentation.cutmix / (augmentation.cutmix + augmentation.mixup))
    square_mask = _make_square_mask(images, random_values["mix"], tf.sqrt(fraction))
    mask = tf.where(use_cutmix, square_mask, fraction[:, :, None, None])
    return images + (images[::-1] - images) * mask, tf.reduce_mean(mask, [1, 2])
