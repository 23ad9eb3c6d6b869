"""The named preprocessing configurations, and slim's factory function for them."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from densenet_slim.transforms import batch_augmentation, cropping
from densenet_slim.transforms.augmentation import Augmentation, sample_random_values
from densenet_slim.transforms.preset_names import resolve_preset_name
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.image_size import ImageSize

_VGG = Transform(224, short_side=256, interpolation="legacy", mean=(123.68, 116.78, 103.94), std=(1, 1, 1))
_VGG_CROPS = Augmentation(flip=True, short_sides=(256, 512))

_PRESETS = {  # one for each of `preset_names.NAMES`
    "densenet_paper_cifar": (
        Transform(32, crop_fraction=1, mean=(125.3, 123.0, 113.9), std=(63.0, 62.1, 66.7)),
        Augmentation(flip=True, shift=4 / 32, fill="mean"),
    ),
    "densenet_paper_svhn": (Transform(32, crop_fraction=1, mean=(0, 0, 0), std=(255, 255, 255)), Augmentation()),
    "densenet_paper_imagenet": (
        Transform(224),
        Augmentation(flip=True, min_area=0.08, brightness=0.4, contrast=0.4, saturation=0.4, lighting=0.1),
    ),
    "pudae": (dataclasses.replace(_VGG, std=(1 / 0.017,) * 3), _VGG_CROPS),
    "cifarnet": (
        Transform(32, geometry="crop_or_pad", per_image=True),
        Augmentation(flip=True, shift=4 / 32, fill="black", brightness_shift=63, contrast=0.8),
    ),
    "lenet": (Transform(28, geometry="crop_or_pad", mean=(128,) * 3, std=(128,) * 3), Augmentation()),
    "inception": (
        Transform(224, geometry="stretch", interpolation="legacy", mean=(127.5,) * 3, std=(127.5,) * 3),
        Augmentation(flip=True, min_area=0.1, brightness_shift=32, saturation=0.5),
    ),
    "vgg": (_VGG, _VGG_CROPS),
}


def get_preset(name: str, size: ImageSize | None = None, channels: int = 3) -> tuple[Transform, Augmentation]:
    """Returns the transform and augmentation called `name`, for images of `size` pixels and `channels`.

    A DenseNet's name selects `pudae` for the ImageNet networks, as in slim scripts, and `densenet_paper_cifar` for the
    small ones. Raises UserError for an unknown name.
    """
    transform, augmentation = _PRESETS[resolve_preset_name(name)]
    if channels == 1:
        transform = dataclasses.replace(transform, mean=(sum(transform.mean) / 3,), std=(sum(transform.std) / 3,))
    return dataclasses.replace(transform, size=size or transform.size, channels=channels), augmentation


def get_preprocessing(name: str, is_training: bool = False, use_grayscale: bool = False) -> Callable[..., tf.Tensor]:
    """Returns `fn(image, output_height, output_width, **kwargs)`, which gives one float32 HWC image.

    Keywords replace fields of the `Augmentation`: pass `flip=False` for digits. Raises ValueError for an
    unknown name.
    """
    preset, defaults = get_preset(name, channels=1 if use_grayscale else 3)

    def preprocessing_fn(image: tf.Tensor, output_height: int, output_width: int, **kwargs: object) -> tf.Tensor:
        image, shape = tf.convert_to_tensor(image), (output_height, output_width)
        transform = dataclasses.replace(preset, size=shape)
        if not is_training:
            return transform.normalize(transform.resize_image(image, shape))
        augmentation, random_values = dataclasses.replace(defaults, **kwargs), sample_random_values(1)  # type: ignore[arg-type]
        if augmentation.shift or transform.geometry == "crop_or_pad":
            resized = transform.resize_image(image, shape)[None]
            pixels = cropping.crop_batch(resized, random_values, augmentation, transform, shape)
        else:
            image_values = {key: values[0] for key, values in random_values.items()}
            pixels = tf.cast(cropping.crop_image(image, image_values, augmentation, transform, shape)[None], tf.float32)
        pixels = batch_augmentation.flip_images(pixels, random_values, augmentation)
        return transform.normalize(batch_augmentation.jitter_color(pixels, random_values, augmentation))[0]

    return preprocessing_fn
