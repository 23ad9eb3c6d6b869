"""The layers that tf-slim lacks on current TensorFlow, as arg-scope functions."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
import tf_slim as slim

from .backend import Backend, BatchNorm, FeatureBuffer, Features, Moments, to_tensor

tf1 = tf.compat.v1
_CONV_VARIABLE_OPTIONS = {"weights_initializer": "initializer", "weights_regularizer": "regularizer"}


@dataclass
class ForwardPass:
    """The state of one `functional.apply`, which its layers find through their variable scope.

    Slim's arg scopes cannot hold this state, because the threads that trace replicas share them.
    """

    get_variable: Callable[..., tf.Tensor]  # a custom getter, as `variable_scope` takes
    seed: tf.Tensor | None = None
    is_frozen: Callable[[str], bool] | None = None
    moments: dict[str, Moments] = field(default_factory=dict)  # by the scope of their normalization
    input_shapes: dict[str, tf.TensorShape] = field(default_factory=dict)  # likewise

    def create_variable_scope(self) -> Any:
        """Returns a root scope whose variables come from `get_variable`.

        Nested scopes inherit `caching_device` unchanged, and nothing else reads it, since no variable is created.
        """
        return tf1.VariableScope(False, caching_device=self, custom_getter=self.get_variable)


def _get_forward_pass() -> ForwardPass | None:
    value = tf1.get_variable_scope().caching_device
    return value if isinstance(value, ForwardPass) else None


def _get_model_variable(name: str, shape: list[int], dtype: tf.DType = tf.float32, **options: Any) -> tf.Tensor:
    """`slim.model_variable`. Where that would only call the forward pass's getter, skips its slow introspection."""
    scope, forward_pass = tf1.get_variable_scope(), _get_forward_pass()
    if forward_pass and scope.name and scope.custom_getter is forward_pass.get_variable:
        return forward_pass.get_variable(None, f"{scope.name}/{name}", shape=shape, dtype=dtype)
    return slim.model_variable(name, shape, dtype, **options)


@slim.add_arg_scope
def create_buffer(first: Features, reserved_channels: int = 0, backend: Backend | None = None) -> FeatureBuffer:
    """Returns the active backend's buffer for `first`, which will grow by `reserved_channels`."""
    if isinstance(first, FeatureBuffer) and not reserved_channels:
        return first
    return (backend or Backend()).create_buffer(first, reserved_channels)


@slim.add_arg_scope
def create_batch_norm(
    shape: tf.TensorShape,
    is_training: bool = False,
    decay: float = 0.9,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    trainable: bool = True,
    updates_collections: str | None = tf1.GraphKeys.UPDATE_OPS,
    scope: Any = "BatchNorm",
) -> BatchNorm:
    """Creates the variables of a batch normalization of inputs of `shape`, under slim's names.

    In training, the moving statistics' updates go to `updates_collections`. Under `functional.apply` the batch's
    statistics go to its result instead, and a frozen layer uses its moving statistics.
    """
    forward_pass, channel_count = _get_forward_pass(), int(shape[-1])
    with tf1.variable_scope(scope) as variable_scope:

        def create_variable(name: str, value: float, **options: Any) -> tf.Tensor:
            return _get_model_variable(name, [channel_count], initializer=tf1.constant_initializer(value), **options)

        gamma = create_variable("gamma", 1, trainable=trainable) if scale else tf.ones([channel_count])
        beta = create_variable("beta", 0, trainable=trainable) if center else tf.zeros([channel_count])
        per_replica = {
            "trainable": False,
            "synchronization": tf.VariableSynchronization.ON_READ,
            "aggregation": tf.VariableAggregation.MEAN,
        }
        moving = create_variable("moving_mean", 0, **per_replica), create_variable("moving_variance", 1, **per_replica)
    if forward_pass:
        forward_pass.input_shapes[variable_scope.name] = shape
        is_training = is_training and not (forward_pass.is_frozen and forward_pass.is_frozen(variable_scope.name))

    def record_moments(moments: Moments) -> None:
        if forward_pass:
            forward_pass.moments[variable_scope.name] = moments
            return
        for average, value in zip(moving, moments, strict=True):
            update = average.assign_sub((average - value) * (1 - decay), read_value=False)
            tf1.add_to_collection(updates_collections or tf1.GraphKeys.UPDATE_OPS, update)

    gamma, beta = tf.convert_to_tensor(gamma), tf.convert_to_tensor(beta)
    return BatchNorm(gamma, beta, epsilon, None if is_training else moving, record_moments)


def batch_norm_relu(inputs: Features, scope: str = "BatchNorm") -> tf.Tensor:
    """Batch normalization and ReLU on the active backend. `create_batch_norm`'s arg scope holds the settings."""
    return create_buffer(inputs).normalize(create_batch_norm(inputs.shape, scope=scope))


@slim.add_arg_scope
def batch_norm(
    inputs: tf.Tensor,
    decay: float = 0.999,
    center: bool = True,
    scale: bool = False,
    epsilon: float = 0.001,
    activation_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
    updates_collections: str | None = tf1.GraphKeys.UPDATE_OPS,
    is_training: bool = True,
    reuse: bool | None = None,
    trainable: bool = True,
    fused: bool | None = None,
    scope: str | None = None,
) -> tf.Tensor:
    """Replaces `slim.batch_norm`, which fails on current TensorFlow, with its arguments, defaults and variable names.

    It normalizes the last axis of `inputs`, in float32. `fused` has no effect. With `updates_collections=None`, the
    output depends on the updates of the moving statistics.
    """
    with tf1.variable_scope(scope, "BatchNorm", reuse=reuse) as variable_scope:
        collection = updates_collections or tf1.get_default_graph().unique_name("batch_norm_updates")
        options = is_training, decay, epsilon, center, scale, trainable, collection
        norm = create_batch_norm(inputs.shape, *options, scope=variable_scope)
        values, axes = tf.cast(inputs, tf.float32), list(range(inputs.shape.rank - 1))
        mean, variance = norm.fixed_moments or tf.nn.moments(values, axes)
        if not norm.fixed_moments:
            count = tf.cast(tf.size(values) // inputs.shape[-1], tf.float32)
            norm.record_moments((mean, variance * count / tf.maximum(count - 1, 1)))
        with tf.control_dependencies([] if updates_collections else tf1.get_collection(collection)):
            outputs = tf.nn.batch_normalization(values, mean, variance, norm.beta, norm.gamma, epsilon)
        outputs = tf.cast(outputs, inputs.dtype)
        return activation_fn(outputs) if activation_fn else outputs


def create_kernel(inputs: Features, num_outputs: int, kernel_size: Any, scope: str = "Conv") -> tf.Tensor:
    """Creates the kernel that `slim.conv2d` would, with its arg scope's initializer, regularizer and `trainable`."""
    settings = _get_arg_scope(slim.conv2d)
    options = {option: settings.get(name) for name, option in _CONV_VARIABLE_OPTIONS.items()}
    shape = [*([kernel_size] * 2 if isinstance(kernel_size, int) else kernel_size), inputs.shape[-1], num_outputs]
    with tf1.variable_scope(scope):
        kernel = _get_model_variable(
            "weights", shape, inputs.dtype, trainable=settings.get("trainable", True), **options
        )
    return tf.convert_to_tensor(kernel)


@slim.add_arg_scope
def dropout(inputs: Features, keep_prob: float = 1.0, is_training: bool = False) -> Features:
    """Returns `inputs` itself when off. Under `functional.apply`, the mask depends on the seed and the scope alone."""
    if not is_training or keep_prob == 1:
        return inputs
    inputs, forward_pass = to_tensor(inputs), _get_forward_pass()
    if forward_pass is None or forward_pass.seed is None:
        return slim.dropout(inputs, keep_prob, is_training=True)
    seed = tf.bitwise.bitwise_xor(forward_pass.seed, [zlib.crc32(tf1.get_variable_scope().name.encode()), 0])
    return tf.nn.experimental.stateless_dropout(inputs, 1 - keep_prob, seed)


def is_dropout_enabled() -> bool:
    """Whether `dropout` changes its input under the current arg scope."""
    settings = _get_arg_scope(dropout)
    return settings.get("is_training", False) and settings.get("keep_prob", 1) < 1


def get_backend() -> Backend | None:
    """Returns the backend that `create_buffer`'s arg scope sets, if any."""
    return _get_arg_scope(create_buffer).get("backend")


def _get_arg_scope(function: Callable[..., Any]) -> dict[str, Any]:
    return slim.current_arg_scope().get(slim.arg_scope_func_key(function), {})


def pad_images(inputs: tf.Tensor, amount: int, value: float = 0) -> tf.Tensor:
    """Adds `amount` rows and columns of `value` on every side."""
    return tf.pad(inputs, [[0, 0], [amount, amount], [amount, amount], [0, 0]], constant_values=value)
