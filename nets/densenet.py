"""DenseNet (Huang, Liu, van der Maaten and Weinberger, 2017) as a TF-Slim model. Tensors are NHWC."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tf_slim as slim

from .backend import Features, to_tensor
from .layers import (
    batch_norm_relu,
    create_batch_norm,
    create_buffer,
    create_kernel,
    dropout,
    get_backend,
    is_dropout_enabled,
    pad_images,
)
from .specs import DENSENET121, DenseNetSpec

variable_scope = tf.compat.v1.variable_scope
default_image_size = DENSENET121.default_image_size

# He's initialization, as in the authors' code.
_KERNEL_INITIALIZER = tf.compat.v1.variance_scaling_initializer(2.0, "fan_out", "untruncated_normal")
_LOGITS_INITIALIZER = tf.compat.v1.variance_scaling_initializer(1 / 3, "fan_in", "uniform")


def bn_act_conv_drp(
    current: Features, num_outputs: int, kernel_size: Any, scope: str = "block", rate: int = 1, pool: bool = False
) -> Features:
    """Batch normalization, ReLU, convolution and dropout. The default backend returns a tensor.

    `rate` dilates the convolution. With `pool`, a 2x2 average precedes it.
    """
    with variable_scope(scope):
        buffer, norm = create_buffer(current), create_batch_norm(current.shape)
        kernel = create_kernel(current, num_outputs, kernel_size)
        if rate > 1:
            return dropout(tf.nn.convolution(buffer.normalize(norm), kernel, padding="SAME", dilations=rate))
        return dropout(buffer.convolve(norm, kernel, pool))


def block(
    net: Features, layers: int, growth: int, scope: str = "block", bottleneck: bool = True, rate: int = 1
) -> Features:
    """A dense block: each of `layers` reads all the feature maps before it, and adds `growth` more."""
    with variable_scope(scope):
        buffer = create_buffer(net, reserved_channels=layers * growth)
        for layer in range(1, layers + 1):
            with variable_scope(f"layer{layer}"):
                current = bn_act_conv_drp(buffer, 4 * growth, [1, 1], "x1") if bottleneck else buffer
                buffer.append(bn_act_conv_drp(current, growth, [3, 3], "x2", rate))
        return buffer.finish_block()


def transition(net: Features, num_outputs: int, scope: str = "transition", stride: int = 2, rate: int = 1) -> Features:
    """Batch normalization, ReLU, 1x1 convolution and a 2x2 average pool with that `stride` and dilation `rate`."""
    if stride == 1 or is_dropout_enabled():
        return _apply_average_pool(bn_act_conv_drp(net, num_outputs, [1, 1], scope), stride, rate)
    return bn_act_conv_drp(net, num_outputs, [1, 1], scope, pool=True)  # the same result for a quarter of the work


def _apply_average_pool(net: Features, stride: int, rate: int) -> tf.Tensor:
    net = to_tensor(net)
    if stride == 2:
        return slim.avg_pool2d(net, 2)
    net = tf.pad(net, [[0, 0], [0, rate], [0, rate], [0, 0]], "SYMMETRIC")
    rows = net[:, :-rate] + net[:, rate:]
    return (rows[:, :, :-rate] + rows[:, :, rate:]) / 4


def _build_stem(images: tf.Tensor, spec: DenseNetSpec) -> Iterator[tuple[str, tf.Tensor]]:
    options = {"activation_fn": None, "normalizer_fn": None, "biases_initializer": None, "scope": "conv1"}
    if spec.stem == "small":
        yield "conv1", slim.conv2d(images, spec.stem_channels, [3, 3], **options)
        return
    padding = "SAME" if spec.same_padding else "VALID"
    net = images if spec.same_padding else pad_images(images, 3)
    if backend := get_backend():
        net = backend.convolve_images(net, create_kernel(net, spec.stem_channels, 7, scope="conv1"), 2, padding)
    else:
        net = slim.conv2d(net, spec.stem_channels, [7, 7], stride=2, padding=padding, **options)
    yield "conv1", net
    if spec.stem == "imagenet" and not spec.same_padding:
        yield "pool1", create_buffer(net).max_pool(create_batch_norm(net.shape, scope="conv1/BatchNorm"))
        return
    if spec.stem == "imagenet":
        net = batch_norm_relu(net, scope="conv1/BatchNorm")
    if not spec.same_padding:
        net = pad_images(net, 1, net.dtype.min)  # never the maximum
    yield "pool1", slim.max_pool2d(net, 3, stride=2, padding=padding, scope="pool1")


def _build_backbone(images: tf.Tensor, spec: DenseNetSpec, output_stride: int | None) -> Iterator[tuple[str, Features]]:
    """Yields each end point up to the last normalization, and builds the next only when it is asked for."""
    for name, net in _build_stem(images, spec):
        yield name, net
    total_stride = 1 if spec.stem == "small" else 4

    def advance_stride() -> tuple[int, int]:
        """Returns the stride and the dilation rate of the next pool."""
        nonlocal total_stride
        total_stride *= 2
        return (1, total_stride // 2 // output_stride) if output_stride and total_stride > output_stride else (2, 1)

    for stage, layers in enumerate(spec.blocks, start=1):
        rate = max(total_stride // (output_stride or total_stride), 1)
        net = block(net, layers, spec.growth, f"block{stage}", spec.bottleneck, rate)
        yield f"block{stage}", net
        if stage < len(spec.blocks):
            net = transition(net, int(net.shape[-1] * spec.compression), f"transition{stage}", *advance_stride())
            if spec.extra_pool and stage == 1:
                net = _apply_average_pool(net, *advance_stride())
            yield f"transition{stage}", net
    yield "last_batch_norm_relu", batch_norm_relu(net, scope="last_batch_norm_relu")


def densenet(
    images: tf.Tensor,
    num_classes: int | None = 1001,
    is_training: bool = False,
    dropout_keep_prob: float = 0.8,
    scope: str = "densenet",
    spec: DenseNetSpec = DENSENET121,
    reuse: bool | None = None,
    final_endpoint: str | None = None,
    global_pool: bool = True,
    spatial_squeeze: bool = True,
    output_stride: int | None = None,
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """Builds the DenseNet that `spec` describes.

    Args:
        images: Normalized images, [N, height, width, channels].
        num_classes: The number of logits. With 0 or None, the features before the classifier are returned.
        is_training: Whether to use the batch's statistics, and dropout.
        dropout_keep_prob: For the dropout after each convolution but the first. 1 disables it.
        scope: The variable scope.
        spec: The topology.
        reuse: Whether to reuse the scope's variables.
        final_endpoint: Stop at this end point, up to `last_batch_norm_relu`, and return its tensor.
        global_pool: Whether to average over the pixels. If not, the logits are [N, rows, columns, num_classes].
        spatial_squeeze: Whether pooled logits are [N, num_classes] instead of [N, 1, 1, num_classes].
        output_stride: Stop downsampling at this stride, and dilate the later layers instead.

    Returns:
        The logits or features, and the end points by name.

    Raises:
        ValueError: If the images are too small, or `final_endpoint` or `output_stride` is not one of the network's.
    """
    if any(side is not None and side < spec.min_image_size for side in images.shape[1:3]):
        raise ValueError(f"{spec.name} needs images of at least {spec.min_image_size} pixels a side")
    if output_stride not in (None, *spec.output_strides):
        raise ValueError(f"output_stride={output_stride}, but {spec.name} has the strides {spec.output_strides}")
    end_points: dict[str, Any] = {}
    with (
        variable_scope(scope, reuse=reuse),
        slim.arg_scope(bn_drp_scope(is_training, dropout_keep_prob)),
        slim.arg_scope([create_batch_norm], epsilon=spec.epsilon),
    ):
        for name, net in _build_backbone(images, spec, output_stride):
            end_points[name] = net
            if name == final_endpoint:
                break
        end_points = {name: to_tensor(features) for name, features in end_points.items()}
        if final_endpoint:
            if final_endpoint not in end_points:
                raise ValueError(f"final_endpoint={final_endpoint!r} is not one of {', '.join(end_points)}")
            return end_points[final_endpoint], end_points
        net = tf.cast(net, tf.float32)
        if global_pool:
            net = end_points["global_pool"] = tf.reduce_mean(net, [1, 2], keepdims=True)
        if not num_classes:
            return net, end_points
        options = {"activation_fn": None, "normalizer_fn": None, "weights_initializer": _LOGITS_INITIALIZER}
        net = end_points["logits"] = slim.conv2d(net, num_classes, [1, 1], scope="logits", **options)
        if global_pool and spatial_squeeze:
            net = tf.squeeze(net, [1, 2], name="SpatialSqueeze")
        end_points["Logits"] = net
        end_points["predictions"] = end_points["Predictions"] = slim.softmax(net, scope="predictions")
    return net, end_points


densenet.default_image_size = default_image_size  # type: ignore[attr-defined]


def bn_drp_scope(is_training: bool = False, keep_prob: float = 0.8) -> dict[str, Any]:
    """Returns the arg scope that switches batch normalization and dropout between training and inference."""
    with (
        slim.arg_scope([create_batch_norm, dropout], is_training=is_training),
        slim.arg_scope([dropout], keep_prob=keep_prob) as scope,
    ):
        return scope


def densenet_arg_scope(weight_decay: float = 1e-4, batch_norm_decay: float = 0.9) -> dict[str, Any]:
    """Returns the paper's initialization and weight decay. The network has the same variables without it."""
    regularizer = slim.l2_regularizer(weight_decay) if weight_decay else None
    with (
        slim.arg_scope([slim.conv2d], weights_initializer=_KERNEL_INITIALIZER, weights_regularizer=regularizer),
        slim.arg_scope([create_batch_norm], decay=batch_norm_decay) as scope,
    ):
        return scope
