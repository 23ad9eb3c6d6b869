"""The CUDA backend. A buffer records a block's layers, and runs them all when the block's output is normalized.

So a block is one differentiable op, whose weights are packed into two vectors. It must be compiled by XLA, with
static shapes. It has no dropout or dilation, since a convolution's output never exists as a tensor.
"""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from densenet_slim.backends.conv_gradient import attach_gradient
from densenet_slim.backends.cuda.backward_pass import build_backward_program
from densenet_slim.backends.cuda.block import Block, Layer, pad_channels
from densenet_slim.backends.cuda.custom_call import call_program
from densenet_slim.backends.cuda.forward_pass import build_forward_program
from densenet_slim.backends.cuda.program import Program
from densenet_slim.backends.cuda.tiling import TunedTilings
from densenet_slim.nets.backend import Backend, BatchNorm, FeatureBuffer, Features, to_tensor

_NO_POOL, _AVERAGE_POOL, _MAX_POOL = 1, 2, 3  # the sides of their windows


@dataclasses.dataclass(frozen=True)
class CudaBackend(Backend):
    """Fused Triton kernels for NVIDIA GPUs, from Ampere on.

    Attributes:
        capability: The compute capability to compile for, such as 90.
        call_program: Adds a program to the graph.
        tuned_tilings: Replace the default tile sizes.
    """

    capability: int
    call_program: Callable[[Program, Mapping[str, tf.Tensor], int], dict[str, tf.Tensor]] = call_program
    tuned_tilings: TunedTilings = ()

    def create_buffer(self, first: Features, reserved_channels: int = 0) -> FeatureBuffer:
        return _BlockBuffer(to_tensor(first), self)


class _PendingMap(FeatureBuffer):
    """The output of a block's latest layer, which is either appended to the block or is a bottleneck."""

    def __init__(self, block: "_BlockBuffer", channel_count: int) -> None:
        self._block, self.shape, self.dtype = block, block.shape[:3] + [channel_count], block.dtype

    def to_tensor(self) -> tf.Tensor:
        raise NotImplementedError("the CUDA backend has no dropout or dilation; use the XLA backend")

    def convolve(self, norm: BatchNorm, kernel: tf.Tensor, pool: bool = False) -> Features:
        self._block.layers[-1] = self._block.layers[-1]._replace(is_bottleneck=True)
        return self._block.convolve(norm, kernel)


class _BlockBuffer(FeatureBuffer):
    def __init__(self, first: tf.Tensor, backend: CudaBackend) -> None:
        self._images, self._backend, self.shape, self.dtype = first, backend, first.shape, first.dtype
        self.layers: list[Layer] = []
        self._norms: list[BatchNorm] = []
        self._kernels: list[tf.Tensor] = []
        self._features: tf.Tensor | None = None

    def append(self, new: Features) -> None:
        self.shape = self.shape[:3] + [self.shape[3] + new.shape[3]]

    def to_tensor(self) -> tf.Tensor:
        if self._features is None:
            raise NotImplementedError("the CUDA backend computes a block only with the normalization that follows it")
        return tf.raw_ops.PreventGradient(input=self._features, message="a block's end point on the CUDA backend")

    def normalize(self, norm: BatchNorm) -> tf.Tensor:
        return self._run_block(norm, _NO_POOL)

    def max_pool(self, norm: BatchNorm) -> tf.Tensor:
        return self._run_block(norm, _MAX_POOL)

    def convolve(self, norm: BatchNorm, kernel: tf.Tensor, pool: bool = False) -> Features:
        if pool:
            return tf.nn.conv2d(self._run_block(norm, _AVERAGE_POOL), kernel, 1, "SAME")
        self._add_layer(norm, kernel.shape[0], kernel.shape[3])
        self._kernels.append(tf.reshape(kernel, [-1]))
        return _PendingMap(self, kernel.shape[3])

    def _add_layer(self, norm: BatchNorm, side: int, output_count: int = 0) -> None:
        self.layers.append(Layer(norm.gamma.shape[0], bool(norm.fixed_moments), norm.epsilon, side, output_count))
        self._norms.append(norm)

    def _run_block(self, last_norm: BatchNorm, window: int) -> tf.Tensor:
        self._add_layer(last_norm, window)
        *image_shape, input_channels = self._images.shape
        block = Block(
            tuple(image_shape),
            input_channels,
            tuple(self.layers),
            self.dtype.name,
            self._backend.capability,
            self._backend.tuned_tilings,
        )
        affine = tf.concat([part for norm in self._norms for part in (norm.gamma, norm.beta)], 0)
        kernels = tf.concat(self._kernels or [tf.zeros([1], self.dtype)], 0)
        moments = [part for norm in self._norms for part in norm.fixed_moments or [tf.zeros_like(norm.gamma)] * 2]
        results = _apply_block(
            block, self._backend, tf.reshape(self._images, [-1]), kernels, affine, tf.concat(moments, 0)
        )
        sizes = [layer.channel_count for layer in block.layers for _ in range(2)]
        corrections = np.repeat([1, block.pixel_count / max(block.pixel_count - 1, 1)] * len(block.layers), sizes)
        moments = tf.split(tf.stop_gradient(results["moments"]) * corrections.astype(np.float32), sizes)
        for index, norm in enumerate(self._norms):
            if not norm.fixed_moments:
                norm.record_moments((moments[2 * index], moments[2 * index + 1]))
        stride = pad_channels(block.channel_count)
        features = tf.reshape(results.get("features", self._images), [*image_shape, stride])
        self._features = features[..., : block.channel_count]
        return tf.reshape(results["output"], [*block.output_shape, stride])[..., : block.channel_count]


def _apply_block(
    block: Block, backend: CudaBackend, images: tf.Tensor, kernels: tf.Tensor, affine: tf.Tensor, moments: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Returns the forward program's buffers. `output` is differentiable, with respect to all but `moments`."""
    forward = build_forward_program(block)
    zeros = tf.zeros(forward.buffers["statistics"][1])
    inputs = {"images": images, "kernels": kernels, "affine": affine, "moments": moments, "statistics": zeros}
    inputs["coefficients"] = _compute_fixed_coefficients(block, affine, moments)
    inputs = {name: tf.stop_gradient(tensor) for name, tensor in inputs.items()}
    results = inputs | backend.call_program(forward, inputs, block.capability)

    def compute_gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
        backward, saved = build_backward_program(block), results | {"output": upstream, "corrections": zeros}
        gradients = backend.call_program(backward, saved, block.capability)
        return [gradients[name] for name in backward.outputs]

    return results | {"output": attach_gradient(results["output"], compute_gradients, images, kernels, affine)}


def _compute_fixed_coefficients(block: Block, affine: tf.Tensor, moments: tf.Tensor) -> tf.Tensor:
    """Returns every layer's scale and shift from `moments`, in one fusion. The kernels replace the other layers'."""
    if not any(layer.is_fixed for layer in block.layers):
        return tf.zeros_like(affine)
    sizes = np.diff(block.norm_offsets)
    counts, epsilons = np.repeat(sizes // 2, sizes), np.repeat([layer.epsilon for layer in block.layers], sizes)
    is_shift = np.concatenate([np.arange(size) >= size // 2 for size in sizes])
    first = np.arange(len(counts)) - is_shift * counts  # the index of each channel's gamma, and of its mean
    scale = tf.gather(affine, first) * tf.math.rsqrt(tf.gather(moments, first + counts) + epsilons)
    return tf.where(is_shift, affine - tf.gather(moments, first) * scale, scale)
