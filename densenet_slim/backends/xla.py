"""The backend for XLA: elementary ops that it fuses, with the statistics of each feature map computed once."""

import dataclasses

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from densenet_slim.backends import conv_gradient
from densenet_slim.backends.conv_gradient import RecomputeFn
from densenet_slim.nets.backend import Backend, BatchNorm, FeatureBuffer, Features, Moments


@dataclasses.dataclass(frozen=True)
class XlaBackend(Backend):
    """Also runs without compilation, as synchronized statistics must.

    Attributes:
        synchronize_statistics: Whether the statistics are those of the global batch.
        recompute_activations: Whether the backward pass recomputes normalized values from the feature maps.
        is_compiled: Whether XLA compiles the graph, and so must be kept from undoing the recomputation.
    """

    synchronize_statistics: bool = False
    recompute_activations: bool = False
    is_compiled: bool = True

    def create_buffer(self, first: Features, reserved_channels: int = 0) -> FeatureBuffer:
        return _XlaBuffer(first, self)


class _XlaBuffer(FeatureBuffer):
    def __init__(self, first: Features, backend: XlaBackend) -> None:
        super().__init__(first)
        self._backend = backend
        self._map_moments: list[tf.Tensor] = []

    def normalize(self, norm: BatchNorm) -> tf.Tensor:
        return self._normalize(norm)[0]

    def convolve(self, norm: BatchNorm, kernel: tf.Tensor, pool: bool = False) -> Features:
        if pool or not self._backend.recompute_activations:
            return super().convolve(norm, kernel, pool)
        value, recompute = self._normalize(norm)
        return conv_gradient.convolve(value, kernel, recompute)

    def _normalize(self, norm: BatchNorm) -> tuple[tf.Tensor, RecomputeFn | None]:
        mean, variance = norm.fixed_moments or self._compute_moments()
        if not norm.fixed_moments:
            count = tf.cast(tf.size(self.maps[0]) // self.maps[0].shape[-1], tf.float32)
            if self._backend.synchronize_statistics:
                count *= tf.distribute.get_replica_context().num_replicas_in_sync
            norm.record_moments((mean, variance * count / tf.maximum(count - 1, 1)))
        scale = norm.gamma * tf.math.rsqrt(variance + norm.epsilon)
        inputs = [scale, norm.beta - mean * scale, *self.maps]
        if not self._backend.recompute_activations:
            return _apply_affine_relu(*inputs), None

        def compute_gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
            copies = self._delay_until(upstream, inputs)
            return tf.gradients(_apply_affine_relu(*copies), copies, upstream, stop_gradients=copies)

        value = conv_gradient.attach_gradient(_apply_affine_relu(*inputs), compute_gradients, *inputs)
        return value, lambda dependency: _apply_affine_relu(*self._delay_until(dependency, inputs))

    def _compute_moments(self) -> Moments:
        for feature_map in self.maps[len(self._map_moments) :]:
            values = tf.cast(feature_map, tf.float32)
            mean = self._compute_mean(values)
            self._map_moments.append(tf.stack([mean, self._compute_mean(tf.square(values - tf.stop_gradient(mean)))]))
        mean, variance = tf.unstack(tf.concat(self._map_moments, 1))
        return mean, variance

    def _compute_mean(self, values: tf.Tensor) -> tf.Tensor:
        mean, context = tf.reduce_mean(values, [0, 1, 2]), tf.distribute.get_replica_context()
        return context.all_reduce("MEAN", mean) if self._backend.synchronize_statistics else mean

    def _delay_until(self, dependency: tf.Tensor, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        if self._backend.is_compiled:
            return xla.optimization_barrier(dependency, *tensors)[1:]
        with tf.control_dependencies([dependency]):
            return tf.identity_n(tensors)


def _apply_affine_relu(scale: tf.Tensor, shift: tf.Tensor, *maps: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.nn.relu(tf.cast(tf.concat(maps, 3), tf.float32) * scale + shift), maps[0].dtype)
