"""A stride-1 SAME convolution whose backward pass can recompute its input, or use another kernel gradient."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

RecomputeFn = Callable[[tf.Tensor], tf.Tensor]  # recomputes a tensor, no sooner than its argument is available
_OPTIONS = {"strides": [1, 1, 1, 1], "padding": "SAME"}


def compute_kernel_gradient(inputs: tf.Tensor, upstream: tf.Tensor, kernel_shape: Any) -> tf.Tensor:
    """Returns the gradient of the kernel, given the convolution's `inputs` and the gradient of its output."""
    return tf.compat.v1.nn.conv2d_backprop_filter(inputs, kernel_shape, upstream, **_OPTIONS)


def convolve(
    inputs: tf.Tensor,
    kernel: tf.Tensor,
    recompute_inputs: RecomputeFn | None,
    kernel_gradient_fn: Callable[[tf.Tensor, tf.Tensor, Any], tf.Tensor] = compute_kernel_gradient,
) -> tf.Tensor:
    """Returns the convolution. With `recompute_inputs`, `inputs` is not kept for the backward pass."""

    def compute_gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
        values = recompute_inputs(upstream) if recompute_inputs else inputs
        kernel_gradient = kernel_gradient_fn(values, upstream, kernel.shape)
        with tf.control_dependencies([kernel_gradient]):  # frees the input before its gradient is allocated
            return [tf.compat.v1.nn.conv2d_backprop_input(inputs.shape, kernel, upstream, **_OPTIONS), kernel_gradient]

    return attach_gradient(tf.nn.conv2d(inputs, kernel, **_OPTIONS), compute_gradients, inputs, kernel)


def attach_gradient(value: tf.Tensor, gradient_fn: Callable[..., list[tf.Tensor]], *inputs: tf.Tensor) -> tf.Tensor:
    """Returns `value`, with `gradient_fn(upstream)` as its gradients with respect to `inputs`."""
    return tf.custom_gradient(lambda *_: (tf.stop_gradient(value), gradient_fn))(*inputs)
