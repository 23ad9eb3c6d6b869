"""The evaluation transform. It is stored in the model card, so that training, evaluation and export agree.

Only the functions on tensors import TensorFlow. `array_resizing` resizes NumPy arrays.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Literal

from densenet_slim.utils.image_size import ImageSize, Shape, normalize_image_size, to_shape

if TYPE_CHECKING:
    import tensorflow as tf

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


@dataclasses.dataclass(frozen=True)
class Transform:
    """`resize_image` gives pixels of 0..255 at `size`; `normalize` is the model's first step.

    Geometries: `resize_crop` scales the image until it covers size / crop_fraction (or a square of `short_side`) and
    crops the center; `stretch` scales the central crop_fraction of each side; `pad` scales the whole image to fit, and
    centers it on black; `crop_or_pad` never scales.
    Interpolation is antialiased, as Pillow's is, except `legacy`, which is TensorFlow 1's bilinear.
    """

    size: ImageSize  # one integer if square
    channels: int = 3
    geometry: Literal["resize_crop", "stretch", "pad", "crop_or_pad"] = "resize_crop"
    crop_fraction: float = 0.875
    short_side: int | None = None
    interpolation: Literal["bicubic", "bilinear", "legacy"] = "bicubic"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    per_image: bool = False  # each image's mean and standard deviation instead of `mean` and `std`

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", normalize_image_size(self.size))

    @property
    def shape(self) -> Shape:
        """The input's height and width."""
        return to_shape(self.size)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The input's height, width and channels."""
        return *self.shape, self.channels

    @property
    def pixel_count(self) -> int:
        """The input's height times its width."""
        return self.shape[0] * self.shape[1]

    @property
    def network_channels(self) -> int:
        """The network's input channels: 3 for gray input to RGB weights, which `normalize` broadcasts."""
        return self.channels if self.per_image else max(self.channels, len(self.mean))

    def list_min_scaled_sides(self, shape: Shape) -> list[list[int]]:
        """Returns [2, 1], the height and the width that `resize_crop` must cover before it crops `shape`."""
        return [[max(self.short_side or int(side / self.crop_fraction), side)] for side in shape]

    def decode(self, encoded: tf.Tensor) -> tf.Tensor:
        """Decodes one JPEG or PNG to uint8 of `input_shape`."""
        return self.resize_image(decode_image(encoded))

    def resize_image(self, image: tf.Tensor, shape: Shape | None = None) -> tf.Tensor:
        """Resizes one uint8 [H, W, 1 or 3] image to uint8 of `input_shape`, or to [*shape, channels]."""
        import tensorflow as tf

        from densenet_slim.transforms.resizing import compute_fitted_shape

        shape = shape or self.shape
        image = self.convert_channels(image)
        if self.geometry == "crop_or_pad":
            image = tf.image.resize_with_crop_or_pad(image, *shape)
        elif self.geometry == "pad":
            fitted_shape = compute_fitted_shape(tf.shape(image)[:2], shape)
            image = tf.image.resize_with_crop_or_pad(self._resize_and_crop(image, fitted_shape, fitted_shape), *shape)
        elif self.geometry == "stretch":
            image_shape = tf.shape(image)[:2]
            margin = tf.cast(tf.cast(image_shape, tf.float64) * (1 - self.crop_fraction) / 2, tf.int32)
            end = image_shape - margin
            image = self._resize_and_crop(image[margin[0] : end[0], margin[1] : end[1]], tf.constant(shape), shape)
        else:
            image_shape = tf.shape(image, tf.int64)[:2]
            min_sides = self.list_min_scaled_sides(shape)
            scaled_shape = tf.cast(tf.reduce_max(image_shape * min_sides // image_shape[:, None], 0), tf.int32)
            image = self._resize_and_crop(image, scaled_shape, shape)
        return tf.ensure_shape(image, [*shape, self.channels])

    def convert_channels(self, image: tf.Tensor) -> tf.Tensor:
        """Converts [..., 1 or 3] to [..., channels]."""
        import tensorflow as tf

        if image.shape[-1] == self.channels:
            return image
        rgb = tf.broadcast_to(image, tf.concat([tf.shape(image)[:-1], [3]], 0))
        return rgb if self.channels == 3 else tf.image.rgb_to_grayscale(rgb)

    def _resize_and_crop(self, image: tf.Tensor, scaled_shape: tf.Tensor, shape: tf.Tensor | Shape) -> tf.Tensor:
        """Scales `image` to `scaled_shape`, and returns the central crop of `shape` as uint8."""
        import tensorflow as tf

        from densenet_slim.transforms.resizing import resize_antialiased, resize_bilinear, round_to_uint8

        if self.interpolation != "legacy":
            return resize_antialiased(image, scaled_shape, shape, bicubic=self.interpolation == "bicubic")
        scaled = resize_bilinear(image, scaled_shape, legacy=True)
        return round_to_uint8(tf.image.resize_with_crop_or_pad(scaled, shape[0], shape[1]))

    def normalize(self, pixels: tf.Tensor) -> tf.Tensor:
        """Maps pixels 0..255, [..., height, width, channels], to float32 with `network_channels`."""
        import tensorflow as tf

        pixels = tf.cast(pixels, tf.float32)
        if not self.per_image:
            return (pixels - list(self.mean)) * [1 / std for std in self.std]
        centered = pixels - tf.reduce_mean(pixels, [-3, -2, -1], keepdims=True)
        variance = tf.reduce_mean(centered * centered, [-3, -2, -1], keepdims=True)
        return centered / tf.sqrt(tf.maximum(variance, 1 / pixels.shape[-3:].num_elements()))


def decode_image(encoded: tf.Tensor) -> tf.Tensor:
    """Decodes a JPEG or PNG, detected from its contents, to uint8 [H, W, 3] with the same pixels as Pillow."""
    import tensorflow as tf

    return tf.io.decode_jpeg(encoded, 3, dct_method="INTEGER_ACCURATE")
