"""The backend for XLA: elementary ops with explicit gradients, arranged so that a layer compiles to few kernels.

Each feature map `x` is standardized once, to `z = (x - mean) / deviation`, and a normalization computes
`relu(gamma * z + beta)`. The gradient of `x` needs the pixel sums of `dz` and of `dz * z`. Those equal gamma times the
gradients of beta and of gamma, added over the map's readers, so the backward pass takes one reduction for each layer.

`benchmarks/gpu/compile_counts.py` counts the kernels. Each optimization barrier here prevents a rewrite that adds some.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from densenet_slim.backends import conv_gradient
from densenet_slim.backends.conv_gradient import RecomputeFn, attach_gradient
from densenet_slim.nets.backend import Backend, BatchNorm, FeatureBuffer, Features

_PIXEL_AXES = [0, 1, 2]
_MAX_PIECES = 16  # that a reader concatenates: more take longer to compile, and fewer take more kernels
_MAX_FUSED_ROWS = 31  # XLA treats a sum of up to this many rows as an elementwise op
_VECTORS_PER_CHUNK = 128  # XLA fuses a slice into a broadcast only if the sliced tensor fits in the L1 cache


@dataclasses.dataclass(frozen=True)
class XlaBackend(Backend):
    """Also runs without compilation, as synchronized statistics must.

    Attributes:
        synchronize_statistics: Whether the statistics are those of the global batch.
        recompute_activations: Whether the backward pass recomputes normalized values from the feature maps.
        is_compiled: Whether XLA compiles the graph, so that XLA's own ops are available.
    """

    synchronize_statistics: bool = False
    recompute_activations: bool = False
    is_compiled: bool = True

    def create_buffer(self, first: Features, reserved_channels: int = 0) -> FeatureBuffer:
        return _XlaBuffer(first, reserved_channels, self)

    def split_weights(self, vector: tf.Tensor, shapes: Sequence[tuple[int, ...]]) -> list[tf.Tensor]:
        if not self.is_compiled:
            return super().split_weights(vector, shapes)
        if all(len(shape) == 4 for shape in shapes):
            kernels = super().split_weights(tf.stop_gradient(vector), shapes)
            return tf.custom_gradient(lambda _: (kernels, _join_kernel_gradients))(vector)
        chunks = [shapes[start : start + _VECTORS_PER_CHUNK] for start in range(0, len(shapes), _VECTORS_PER_CHUNK)]
        pieces = tf.split(vector, [sum(map(math.prod, chunk)) for chunk in chunks])
        pieces = [attach_gradient(_materialize(piece), lambda gradient: [gradient], piece) for piece in pieces]
        return [part for pair in zip(pieces, chunks, strict=True) for part in Backend.split_weights(self, *pair)]


class _XlaBuffer(FeatureBuffer):
    """Its normalizations with batch statistics must all have the same epsilon.

    Attributes:
        _pieces: Tensors whose concatenation is every standardized map. They have no gradient.
        _carriers: Three concatenations whose values are unused. Their gradients accumulate `dz` and its two sums.
        _moments: The mean and the unbiased variance of every standardized map.
    """

    def __init__(self, first: Features, reserved_channels: int, backend: XlaBackend) -> None:
        super().__init__(first)
        self._backend, self._capacity, self._standardized_count = backend, self.shape[3] + reserved_channels, 0
        self._pieces: list[tf.Tensor] = []
        self._carriers: list[tf.Tensor] = []
        self._moments: list[tf.Tensor] = []

    def normalize(self, norm: BatchNorm) -> tf.Tensor:
        return self._normalize(norm)[0]

    def convolve(self, norm: BatchNorm, kernel: tf.Tensor, pool: bool = False) -> Features:
        activations, recompute = self._normalize(norm)
        if pool:
            return tf.nn.conv2d(_apply_average_pool(activations), kernel, 1, "SAME")
        if self._backend.recompute_activations:
            return conv_gradient.convolve(activations, kernel, recompute)
        return tf.nn.conv2d(activations, kernel, 1, "SAME")

    def max_pool(self, norm: BatchNorm) -> tf.Tensor:
        return _apply_max_pool(self.normalize(norm))

    def _normalize(self, norm: BatchNorm) -> tuple[tf.Tensor, RecomputeFn]:
        """Returns the activations, and a function that computes them again."""
        if norm.fixed_moments:
            mean, variance = norm.fixed_moments
            scale = norm.gamma * tf.math.rsqrt(variance + norm.epsilon)
            shift, carriers = norm.beta - mean * scale, [self.to_tensor()]
        else:
            for feature_map in self.maps[self._standardized_count :]:
                self._append_standardized(feature_map, norm.epsilon)
            norm.record_moments((self._moments[0], self._moments[1]))
            scale, shift, carriers = norm.gamma, norm.beta, self._carriers
        channel_count = self.shape[3]

        def read_inputs(dependency: tf.Tensor | None) -> tf.Tensor:
            """The backward pass calls this on the finished buffer, so that no earlier concatenation is stored."""
            values = self.to_tensor() if norm.fixed_moments else tf.concat(self._pieces, 3)
            return tf.cast(self._delay_until(dependency, values)[..., :channel_count], tf.float32)

        def compute_activations(dependency: tf.Tensor | None) -> tf.Tensor:
            return tf.cast(tf.nn.relu(read_inputs(dependency) * scale + shift), self.dtype)

        def compute_gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
            inputs = read_inputs(upstream)
            outputs = inputs * scale + shift if self._backend.recompute_activations else activations
            masked = tf.where(outputs > 0, tf.cast(upstream, tf.float32), 0.0)
            sums = self._sum_pixels(masked, masked * inputs)
            carried = [tf.cast(masked * scale, self.dtype), *(total * scale for total in sums)]
            return [*sums, *carried[: len(carriers)]]

        activations = compute_activations(None)
        return attach_gradient(activations, compute_gradients, shift, scale, *carriers), compute_activations

    def _append_standardized(self, feature_map: tf.Tensor, epsilon: float) -> None:
        offset = sum(piece.shape[3] for piece in self._pieces)
        carriers, moments = self._standardize_map(feature_map, epsilon, offset)
        self._pieces.append(tf.stop_gradient(carriers[0]))
        if offset:
            carriers = [tf.concat(pair, -1) for pair in zip(self._carriers, carriers, strict=True)]
            moments = [tf.concat(pair, -1) for pair in zip(self._moments, moments, strict=True)]
            materialize = _materialize if self._backend.is_compiled else tf.identity
            carriers[0] = attach_gradient(carriers[0], lambda gradient: [materialize(gradient)], carriers[0])
            if len(self._pieces) > _MAX_PIECES or carriers[0].shape[3] == self._capacity:
                self._pieces = [materialize(tf.concat(self._pieces, 3))]
        self._carriers, self._moments = carriers, moments
        self._standardized_count += 1

    def _standardize_map(
        self, feature_map: tf.Tensor, epsilon: float, offset: int
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns the carriers, of which the first is `z`, and the moments. `z` will start at channel `offset`."""
        x = tf.cast(tf.stop_gradient(feature_map), tf.float32)
        count = tf.cast(tf.size(x) // x.shape[3], tf.float32)
        if self._backend.synchronize_statistics:
            count *= tf.distribute.get_replica_context().num_replicas_in_sync
        mean, mean_square = (self._add_replicas(total) / count for total in self._sum_moments(x))
        if self.dtype.size > 2:
            variance = self._add_replicas(tf.reduce_sum(tf.square(x - mean), _PIXEL_AXES)) / count
        else:  # One pass suffices, since float32 sums have over twice the digits of half-precision values.
            variance = tf.nn.relu(mean_square - mean * mean)
        scale = tf.math.rsqrt(variance + epsilon)

        def compute_gradients(gradient: tf.Tensor, *sums: tf.Tensor) -> tf.Tensor:
            bias, slope = (self._add_replicas(total) / count for total in sums)
            z = tf.cast(tf.concat(self._pieces, 3)[..., offset : offset + x.shape[3]], tf.float32)
            return tf.cast((tf.cast(gradient, tf.float32) - bias - z * slope) * scale, self.dtype)

        results = [tf.cast((x - mean) * scale, self.dtype), tf.zeros_like(mean), tf.zeros_like(mean)]
        carriers = tf.custom_gradient(lambda _: (results, compute_gradients))(feature_map)
        return carriers, [mean, variance * (count / tf.maximum(count - 1, 1))]

    def _sum_pixels(self, first: tf.Tensor, second: tf.Tensor) -> Sequence[tf.Tensor]:
        if not self._backend.is_compiled:
            return tf.reduce_sum(first, _PIXEL_AXES), tf.reduce_sum(second, _PIXEL_AXES)
        return xla.variadic_reduce([first, second], [0.0, 0.0], _PIXEL_AXES, _add_pairs.get_concrete_function())

    def _sum_moments(self, x: tf.Tensor) -> Sequence[tf.Tensor]:
        """Returns the sums of `x` and of its square, in two stages, so that XLA fuses the second with the rsqrt."""
        if not self._backend.is_compiled:
            return self._sum_pixels(x, x * x)
        pixel_count = x.shape[:3].num_elements()
        group_count = max(count for count in range(1, _MAX_FUSED_ROWS + 1) if pixel_count % count == 0)
        groups = tf.reshape(x, [group_count, -1, x.shape[3]])
        partial_sums = xla.optimization_barrier(tf.reduce_sum(groups, 1), tf.reduce_sum(groups * groups, 1))
        return [tf.reduce_sum(each, 0) for each in partial_sums]

    def _add_replicas(self, total: tf.Tensor) -> tf.Tensor:
        is_global = self._backend.synchronize_statistics
        return tf.distribute.get_replica_context().all_reduce("SUM", total) if is_global else total

    def _delay_until(self, dependency: tf.Tensor | None, values: tf.Tensor) -> tf.Tensor:
        """Keeps a recomputation from `values` from being merged with the forward pass, or run before `dependency`."""
        if dependency is None or not self._backend.recompute_activations:
            return values
        if self._backend.is_compiled:
            return xla.optimization_barrier(dependency, values)[1]
        with tf.control_dependencies([dependency]):
            return tf.identity(values)


def _materialize(tensor: tf.Tensor) -> tf.Tensor:
    """Makes XLA store `tensor`, instead of fusing its computation into each of its readers."""
    return xla.optimization_barrier(tensor)[0]


@tf.function(input_signature=[tf.TensorSpec([])] * 4, autograph=False)
def _add_pairs(a: tf.Tensor, b: tf.Tensor, c: tf.Tensor, d: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return a + c, b + d


def _join_kernel_gradients(*gradients: tf.Tensor) -> tf.Tensor:
    """Returns the flat concatenation of `gradients`.

    cuDNN writes each with its output channel first. This transposes all with the same output count in one kernel.
    """
    indices_by_outputs, parts = collections.defaultdict(list), dict[int, tf.Tensor]()
    for index, gradient in enumerate(gradients):
        indices_by_outputs[gradient.shape[3]].append(index)
    for output_count, indices in indices_by_outputs.items():
        flat = [tf.reshape(tf.transpose(gradients[index], [3, 0, 1, 2]), [-1]) for index in indices]
        joined = tf.concat([tf.reshape(_materialize(x), [output_count, -1]) for x in flat], 1)
        joined = tf.transpose(tf.reshape(_materialize(tf.reshape(joined, [-1])), joined.shape))
        pieces = tf.split(_materialize(tf.reshape(joined, [-1])), [x.shape[0] for x in flat])
        parts.update(zip(indices, pieces, strict=True))
    return tf.concat([parts[index] for index in sorted(parts)], 0)


def _apply_average_pool(values: tf.Tensor) -> tf.Tensor:
    """Returns the 2x2 averages. Their gradient is a broadcast, which XLA fuses into its reader."""
    _, height, width, channels = values.shape
    windows = tf.reshape(values[:, : height // 2 * 2, : width // 2 * 2], [-1, height // 2, 2, width // 2, 2, channels])
    return tf.cast(tf.reduce_mean(tf.cast(windows, tf.float32), [2, 4]), values.dtype)


def _apply_max_pool(values: tf.Tensor) -> tf.Tensor:
    """Returns the padded 3x3 maxima of non-negative `values`, with stride 2. TensorFlow's gradient is a scatter."""
    _, height, width, channels = values.shape
    padded = tf.pad(tf.stop_gradient(values), [[0, 0], [1, 1], [1, 1], [0, 0]])
    taps = [padded[:, y : y + height : 2, x : x + width : 2] for y in range(3) for x in range(3)]
    maximum, best_tap = functools.reduce(tf.maximum, taps), tf.constant(8, values.dtype)
    for index in reversed(range(8)):
        best_tap = tf.where(taps[index] == maximum, tf.constant(index, values.dtype), best_tap)

    def compute_gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
        def read_tap(y: int, x: int) -> tf.Tensor:
            """Returns the gradient through tap (`y`, `x`). Tap 0 reads the odd pixel of the previous 2x2 cell."""
            part = tf.where(best_tap == 3 * y + x, upstream, tf.zeros_like(upstream))
            return tf.pad(part[:, int(y == 0) :, int(x == 0) :], [[0, 0], [0, int(y == 0)], [0, int(x == 0)], [0, 0]])

        by_parity = [1], [0, 2]  # the taps that read an even row or column, and an odd one
        rows = [tf.stack([sum(read_tap(y, x) for y in ys for x in xs) for xs in by_parity], 3) for ys in by_parity]
        shape = [-1, 2 * maximum.shape[1], 2 * maximum.shape[2], channels]
        return [tf.reshape(tf.stack(rows, 2), shape)[:, :height, :width]]

    return attach_gradient(maximum, compute_gradients, values)
