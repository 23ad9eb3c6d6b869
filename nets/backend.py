"""The backend interface, and its default implementation in plain TensorFlow ops. Tensors are NHWC.

A backend decides how batch normalization, ReLU and convolution are computed on a dense block's feature maps. Every
backend computes the same values, up to rounding. Others subclass `Backend` and `FeatureBuffer`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

Moments = tuple[tf.Tensor, tf.Tensor]  # float32 mean and variance, each [channels]


@dataclass(frozen=True)
class BatchNorm:
    """The parameters of one batch normalization.

    Attributes:
        gamma: The scale, float32 [channels].
        beta: The offset, float32 [channels].
        epsilon: Added to the variance.
        fixed_moments: The moving statistics to normalize with, or None to use the batch's.
        record_moments: Without `fixed_moments`, the backend calls this with the batch's mean and unbiased variance.
    """

    gamma: tf.Tensor
    beta: tf.Tensor
    epsilon: float
    fixed_moments: Moments | None = None
    record_moments: Callable[[Moments], None] = lambda moments: None


class FeatureBuffer:
    """The feature maps that a batch normalization reads: one tensor, or a dense block's growing concatenation."""

    def __init__(self, first: "Features", reserved_channels: int = 0) -> None:
        """Starts the buffer with the map `first`. `reserved_channels` is the number that will be appended."""
        self.maps = [to_tensor(first)]
        self.shape, self.dtype = self.maps[0].shape, self.maps[0].dtype
        self._concatenation = self.maps[0]

    def append(self, new: "Features") -> None:
        """Adds the channels of `new` after the present ones."""
        self.maps.append(to_tensor(new))
        self._concatenation = tf.concat([self._concatenation, self.maps[-1]], 3)
        self.shape = self._concatenation.shape

    def to_tensor(self) -> tf.Tensor:
        """Returns the concatenated maps."""
        return self._concatenation

    def finish_block(self) -> "Features":
        """Returns a block's output: a tensor, unless the backend has work to share with the next normalization."""
        return self._concatenation if type(self) is FeatureBuffer else self

    def normalize(self, norm: BatchNorm) -> tf.Tensor:
        """Returns relu(batch_norm(maps))."""
        mean, variance = norm.fixed_moments or (None, None)
        value, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            self._concatenation, norm.gamma, norm.beta, mean, variance, norm.epsilon, is_training=mean is None
        )
        if not norm.fixed_moments:
            norm.record_moments((mean, variance))
        return tf.nn.relu(value)

    def max_pool(self, norm: BatchNorm) -> tf.Tensor:
        """Returns the 3x3 maximum of `normalize(norm)`, with stride 2 and one pixel of padding on every side."""
        return tf.nn.max_pool2d(tf.pad(self.normalize(norm), [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "VALID")

    def convolve(self, norm: BatchNorm, kernel: tf.Tensor, pool: bool = False) -> "Features":
        """Returns the SAME convolution of `normalize(norm)` with `kernel`, after a 2x2 average if `pool`."""
        value = self.normalize(norm)
        return tf.nn.conv2d(tf.nn.avg_pool2d(value, 2, 2, "VALID") if pool else value, kernel, 1, "SAME")


Features: TypeAlias = tf.Tensor | FeatureBuffer


@dataclass(frozen=True)
class Backend:
    """Creates feature buffers, and convolves the images. It holds settings only, so that replicas can share it."""

    def create_buffer(self, first: Features, reserved_channels: int = 0) -> FeatureBuffer:
        """Returns a buffer that starts with `first`, and will grow by `reserved_channels`."""
        return FeatureBuffer(first, reserved_channels)

    def convolve_images(self, images: tf.Tensor, kernel: tf.Tensor, stride: int, padding: str) -> tf.Tensor:
        """Returns the first convolution, which no normalization precedes."""
        return tf.nn.conv2d(images, kernel, stride, padding)

    def split_weights(self, vector: tf.Tensor, shapes: Sequence[tuple[int, ...]]) -> list[tf.Tensor]:
        """Returns a tensor of each of `shapes` from `vector`, which holds their values one after another."""
        parts = zip(tf.split(vector, list(map(math.prod, shapes))), shapes, strict=True)
        return [part if len(shape) == 1 else tf.reshape(part, shape) for part, shape in parts]


def to_tensor(features: Any) -> tf.Tensor:
    """Returns a buffer's concatenated maps, or a tensor unchanged."""
    return features.to_tensor() if isinstance(features, FeatureBuffer) else features
