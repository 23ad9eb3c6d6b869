"""The configuration of training augmentation, and its random inputs."""

import dataclasses
from typing import Literal

import tensorflow as tf

CROP_ATTEMPTS = 10
_CROP_VALUE_COUNTS = {"corner": 2, "area": CROP_ATTEMPTS, "aspect": CROP_ATTEMPTS}
_VALUE_COUNTS = {"flip": 1, **_CROP_VALUE_COUNTS, "color": 3, "lighting": 6, "erase": 3, "mix": 4, "policy": 4}
# Each table is drawn from a seed of its own. A change to a table would change the images of a resumed run.
_VALUE_TABLES = (_VALUE_COUNTS, {"rotation": 1, "vertical_flip": 1})

RandomValues = dict[str, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The defaults disable every operation. A color value s scales by a factor between 1 - s and 1 + s."""

    flip: bool = False
    vertical_flip: bool = False
    rotation_degrees: float = 0  # the maximum, in either direction
    shift: float = 0  # the maximum translation, as a fraction of the side
    fill: Literal["reflect", "mean", "black"] = "reflect"  # the padding exposed by a shift
    min_area: float = 1  # of a random crop, which also varies in aspect from 3/4 to 4/3, except with the `pad` geometry
    short_sides: tuple[int, int] | None = None  # as in VGG: scale the short side into this range, then crop
    brightness: float = 0
    brightness_shift: float = 0  # in pixel values
    contrast: float = 0
    saturation: float = 0
    lighting: float = 0  # AlexNet's PCA color noise
    erase: float = 0  # the side of an erased square, as a fraction of the image's
    mixup: bool = False
    cutmix: bool = False
    rand_augment: float = 0  # RandAugment's magnitude, 0 to 10

    @property
    def needs_host(self) -> bool:
        """Whether an operation runs on each image in the input pipeline, since XLA cannot compile it."""
        return bool(self.rand_augment or self.rotation_degrees)


def sample_random_values(count: int, seed: tf.Tensor | None = None) -> RandomValues:
    """Returns uniform values [count, n] for each operation. Augmentation is a pure function of them.

    `seed` is a stateless seed of shape [2]. If it is None, TensorFlow's global generator is used.
    """
    random_values: RandomValues = {}
    for index, table in enumerate(_VALUE_TABLES):
        shape, offset = [count, sum(table.values())], [index << 40, 0]
        values = (
            tf.random.uniform(shape)
            if seed is None
            else tf.random.stateless_uniform(shape, tf.cast(seed, tf.int64) + offset)
        )
        random_values.update(zip(table, tf.split(values, list(table.values()), 1), strict=True))
    return random_values
