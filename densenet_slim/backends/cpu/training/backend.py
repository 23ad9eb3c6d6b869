"""The CPU's training backend: one buffer for a dense block's feature maps, and one for their gradient.

The kernels write in place into these buffers, which no other op reads. This works in a traced graph of static shapes
that is differentiated once; it cannot be compiled by XLA or exported. Each normalization must follow one `append`.
"""

import dataclasses
from typing import Any

import numba
import tensorflow as tf

from densenet_slim.backends import conv_gradient
from densenet_slim.backends.conv_gradient import RecomputeFn, attach_gradient
from densenet_slim.backends.cpu.simd import LANES
from densenet_slim.backends.cpu.training import batch_norm, convolution, max_pool, stem
from densenet_slim.backends.cpu.training.numba_op import OutputSpec, call_kernel
from densenet_slim.nets.backend import Backend, BatchNorm, FeatureBuffer, Features

_MAX_MATMUL_PIXELS = 8192


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    """Numba kernels for x86 Linux.

    Attributes:
        fuse_convolutions: Whether the kernels also do the convolutions, in float32, and store no normalized values.
            Otherwise oneDNN does them.
        recompute_activations: Whether the backward pass recomputes normalized values and bottleneck maps.
    """

    fuse_convolutions: bool = False
    recompute_activations: bool = False

    def create_buffer(self, first: Features, reserved_channels: int = 0) -> FeatureBuffer:
        return _CpuBuffer(first, reserved_channels, self)

    def convolve_images(self, images: tf.Tensor, kernel: tf.Tensor, stride: int, padding: str) -> tf.Tensor:
        output = super().convolve_images(images, kernel, stride, padding)
        if not self.fuse_convolutions or padding != "VALID" or kernel.shape[-1] % LANES:
            return output
        shard_count = min(numba.get_num_threads(), output.shape[0] * output.shape[1])
        settings = kernel.shape[0], stride, *images.shape[1:3], shard_count

        def compute_gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
            return [
                tf.compat.v1.nn.conv2d_backprop_input(images.shape, kernel, upstream, [1, stride, stride, 1], padding),
                *call_kernel(stem.compute_kernel_gradient, [images, upstream], [OutputSpec(kernel.shape)], *settings),
            ]

        return attach_gradient(output, compute_gradients, images, kernel)


class _CpuBuffer(FeatureBuffer):
    def __init__(
        self, first: Features, reserved_channels: int, backend: CpuBackend, recompute_first: RecomputeFn | None = None
    ) -> None:
        """With `recompute_first`, the map `first` is not kept for the backward pass."""
        super().__init__(first)
        self._backend, self._is_block = backend, reserved_channels > 0
        self._recompute_first = recompute_first if backend.recompute_activations else None
        capacity = _pad_channels(self.shape[-1] + reserved_channels) if self._is_block else self.shape[-1]
        # A 1x1 convolution computes its output's statistics, and applies the last step of their gradient.
        self._producer_statistics: list[tf.Tensor] = []
        self._correction: tuple[tf.Tensor, tf.Tensor, float] | None = None  # features, statistics and epsilon
        # Each of these is an OutputSpec until a kernel has allocated it.
        self._features = self._make_spec(capacity) if self._is_block else self.maps[0]
        self._statistics: Any = OutputSpec([4, capacity])
        self._gradient = self._make_spec(capacity)

    def normalize(self, norm: BatchNorm) -> tf.Tensor:
        return self._normalize(norm)[0]

    def max_pool(self, norm: BatchNorm) -> tf.Tensor:
        if self._is_block:
            return super().max_pool(norm)
        (batch_size, height, width, channel_count), settings = self.shape, (norm.epsilon, *self.shape[1:3])
        self._compute_statistics(norm)
        spec = OutputSpec([batch_size, (height + 1) // 2, (width + 1) // 2, channel_count], self.dtype)
        output, indices = call_kernel(max_pool.compute_max_pool, self._list_inputs(norm), [spec, spec], *settings)

        def compute_gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
            inputs = [*self._list_inputs(norm, upstream), indices, upstream]
            outputs = [self._gradient, OutputSpec([2, channel_count])]
            self._gradient, sums = call_kernel(max_pool.compute_max_pool_gradient, inputs, outputs, *settings)
            return self._finalize_gradients(norm, sums, channel_count)

        return attach_gradient(output, compute_gradients, self.maps[0], norm.gamma, norm.beta)

    def convolve(self, norm: BatchNorm, kernel: tf.Tensor, pool: bool = False) -> Features:
        if self._backend.fuse_convolutions:
            return self._convolve_fused(norm, kernel, pool)
        if pool:
            return super().convolve(norm, kernel, pool)
        value, recompute = self._normalize(norm)
        recompute_value = recompute if self._backend.recompute_activations else None
        output = conv_gradient.convolve(value, kernel, recompute_value, _compute_kernel_gradient)
        if kernel.shape[2] > 2 * kernel.shape[3]:  # recomputing would cost much time for little memory
            return output
        return _CpuBuffer(output, 0, self._backend, lambda after: tf.nn.conv2d(recompute(after), kernel, 1, "SAME"))

    def _normalize(self, norm: BatchNorm) -> tuple[tf.Tensor, RecomputeFn]:
        channel_count, newest = self.shape[-1], self.maps[-1]
        self._compute_statistics(norm)

        def compute_output(after: tf.Tensor | None = None) -> tf.Tensor:
            inputs, outputs = self._list_inputs(norm, after), [self._make_spec(channel_count)]
            return call_kernel(batch_norm.apply_batch_norm_relu, inputs, outputs, norm.epsilon, after=after)[0]

        def compute_gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
            inputs = [*self._list_inputs(norm, upstream), upstream]
            outputs = [self._gradient, OutputSpec([2, channel_count])]
            settings = norm.epsilon, self._has_gradient()
            self._gradient, sums = call_kernel(batch_norm.accumulate_input_gradient, inputs, outputs, *settings)
            return self._finalize_gradients(norm, sums, newest.shape[-1])

        return attach_gradient(compute_output(), compute_gradients, newest, norm.gamma, norm.beta), compute_output

    def _convolve_fused(self, norm: BatchNorm, kernel: tf.Tensor, pool: bool) -> Features:
        (batch_size, height, width, _), newest = self.shape, self.maps[-1]
        kind = convolution.POOLED if pool else {1: convolution.POINTWISE, 3: convolution.WINOGRAD}[kernel.shape[0]]
        settings = norm.epsilon, kind, height, width, numba.get_num_threads()
        self._compute_statistics(norm)

        def compute_outputs(after: tf.Tensor | None = None) -> list[tf.Tensor]:
            inputs, count = [*self._list_inputs(norm), kernel], kernel.shape[-1]
            shapes = [batch_size, height >> pool, width >> pool, count], [4, count], [count], [count]
            outputs: list[Any] = [OutputSpec(shape) for shape in shapes]
            return call_kernel(convolution.compute_convolution, inputs, outputs, *settings, after=after)

        def compute_gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
            *correction, epsilon = buffer._correction or (upstream, upstream, norm.epsilon)
            inputs = [*self._list_inputs(norm, upstream), kernel, upstream, *correction]
            outputs = [self._gradient, OutputSpec([2, *norm.gamma.shape]), OutputSpec(kernel.shape)]
            flags = self._has_gradient(), buffer._correction is not None
            self._gradient, sums, kernel_gradient = call_kernel(
                convolution.compute_convolution_gradients, inputs, outputs, *settings, *flags, epsilon
            )
            return [*self._finalize_gradients(norm, sums, newest.shape[-1]), kernel_gradient]

        output, *statistics = compute_outputs()
        output = attach_gradient(output, compute_gradients, newest, norm.gamma, norm.beta, kernel)
        buffer = _CpuBuffer(output, 0, self._backend, lambda after: compute_outputs(after)[0])
        buffer._producer_statistics = statistics if kind == convolution.POINTWISE else []
        return buffer

    def _compute_statistics(self, norm: BatchNorm) -> None:
        """Copies the newest map into the buffer, and computes its moments."""
        channel_count = self.shape[-1]
        if norm.fixed_moments and not self._is_block:  # nothing to copy or to compute
            self._statistics = tf.zeros([4, channel_count])
            return
        if self._producer_statistics:
            self._statistics, mean, variance = self._producer_statistics
        else:
            outputs = [self._features, self._statistics, OutputSpec([channel_count]), OutputSpec([channel_count])]
            self._features, self._statistics, mean, variance = call_kernel(
                batch_norm.compute_batch_statistics, self.maps[-1:], outputs
            )
        if not norm.fixed_moments:
            norm.record_moments((mean, variance))

    def _has_gradient(self) -> bool:
        """Whether a layer has written the gradient. The first in the backward pass reads all channels."""
        return not isinstance(self._gradient, OutputSpec)

    def _make_spec(self, channel_count: int) -> Any:
        return OutputSpec([*self.shape[:3], channel_count], self.dtype)

    def _list_inputs(self, norm: BatchNorm, after: tf.Tensor | None = None) -> list[tf.Tensor]:
        """Returns every kernel's first inputs. The backward pass gives the gradient that it has reached as `after`."""
        if after is not None and self._recompute_first:
            self._features, self._recompute_first = self._recompute_first(after), None
        moments = tf.stack(norm.fixed_moments) if norm.fixed_moments else self._statistics
        return [self._features, norm.gamma, norm.beta, moments]

    def _finalize_gradients(self, norm: BatchNorm, sums: tf.Tensor, new_channel_count: int) -> list[tf.Tensor]:
        """Returns the gradients of the map that this layer was first to read, of gamma and of beta."""
        map_gradient = self._make_spec(new_channel_count) if self._is_block else self._gradient
        if self._producer_statistics:
            map_gradient = OutputSpec([0, new_channel_count])
        inputs = [*self._list_inputs(norm), self._gradient, sums]
        outputs = [map_gradient, OutputSpec(norm.gamma.shape), OutputSpec(norm.gamma.shape), self._statistics]
        *gradients, self._statistics = call_kernel(
            batch_norm.finalize_bn_gradient, inputs, outputs, norm.epsilon, not norm.fixed_moments
        )
        if self._producer_statistics:
            self._correction, gradients[0] = (self._features, self._statistics, norm.epsilon), self._gradient
        return gradients


def _pad_channels(count: int) -> int:
    """Returns a buffer's width: whole vectors, and no large power of two, which would map pixels to few cache sets."""
    count += -count % LANES
    return count + LANES * (count % 128 == 0)


def _compute_kernel_gradient(inputs: tf.Tensor, upstream: tf.Tensor, kernel_shape: tf.TensorShape) -> tf.Tensor:
    """Returns a kernel's gradient, by the op that is fastest on oneDNN."""
    side, _, input_channels, output_channels = kernel_shape
    if side == 1 and (inputs.dtype == tf.float32 or inputs.shape[:3].num_elements() <= _MAX_MATMUL_PIXELS):
        rows = tf.reshape(inputs, [-1, input_channels]), tf.reshape(upstream, [-1, output_channels])
        return tf.matmul(*rows, transpose_a=True)[None, None]
    if inputs.dtype == tf.float32:
        return conv_gradient.compute_kernel_gradient(inputs, upstream, kernel_shape)
    # In bfloat16 oneDNN transposes the first argument, so pass the narrower one first and transpose the result.
    swapped = conv_gradient.compute_kernel_gradient(upstream, inputs, [side, side, output_channels, input_channels])
    return tf.transpose(tf.reverse(swapped, [0, 1]), [0, 1, 3, 2])
