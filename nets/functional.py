"""A network as a pure function of named tensors, for callers that keep the weights themselves."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
import tf_slim as slim

from . import layers, nets_factory
from .backend import Backend, BatchNorm, FeatureBuffer, Features, Moments
from .specs import DenseNetSpec, NetworkSpec

tf1 = tf.compat.v1


@dataclass(frozen=True)
class Mode:
    """How to run the network.

    Attributes:
        is_training: Whether to use the batch's statistics, and dropout.
        backend: Computes a DenseNet's normalizations and convolutions. It does not change the result.
        keep_prob: For a DenseNet's dropout.
        is_frozen: Given a normalization's scope, whether it uses its moving statistics even in training.
    """

    is_training: bool = False
    backend: Backend = Backend()
    keep_prob: float = 1.0
    is_frozen: Callable[[str], bool] | None = None


@dataclass(frozen=True)
class Outputs:
    """The result of a forward pass. `moments` and `input_shapes` are keyed by the scope of a normalization."""

    logits: tf.Tensor
    end_points: dict[str, tf.Tensor]
    moments: dict[str, Moments]  # the batch's mean and unbiased variance, where the batch's were used
    input_shapes: dict[str, tf.TensorShape]


def apply(
    spec: NetworkSpec,
    weights: Mapping[str, Any],
    images: tf.Tensor,
    mode: Mode,
    seed: tf.Tensor | None = None,
    num_classes: int | None = None,
) -> Outputs:
    """Builds the forward pass in the graph that is being traced.

    Args:
        spec: The network.
        weights: A tensor or an array for each variable name.
        images: Normalized images, [N, height, width, channels]. Their dtype is the computation's.
        mode: Training or inference, and the backend.
        seed: int64 [2], which determines a DenseNet's dropout masks.
        num_classes: The number of logits. A DenseNet's weights imply it.
    """

    def get_variable(getter: Any, name: str, dtype: tf.DType = tf.float32, **kwargs: Any) -> tf.Tensor:
        value = tf.convert_to_tensor(weights[name])
        return value if value.dtype == dtype else tf.cast(value, dtype)

    if isinstance(spec, DenseNetSpec):
        num_classes = weights[f"{spec.name}/logits/biases"].shape[0]
    return build_network(spec, num_classes, images, mode, get_variable, seed)


def describe_network(
    spec: NetworkSpec, num_classes: int, size: int | tuple[int, int], channels: int
) -> tuple[dict[str, tuple[int, ...]], Outputs]:
    """Returns the shape of every variable, in order of use, and symbolic outputs that have one image's shapes.

    `size` is the image's side, or its height and width.
    """
    shapes, backend = {}, _ShapeBackend()

    def get_variable(getter: Any, name: str, shape: Any, **kwargs: Any) -> tf.Tensor:
        if shape is None:  # the initializer is the initial value
            shape = tf.convert_to_tensor(kwargs["initializer"]).shape
        shapes[name] = tuple(int(side) for side in shape)
        return backend.get_placeholder(shapes[name])

    with tf.Graph().as_default():
        images = tf1.placeholder(tf.float32, [1, *(size if isinstance(size, tuple) else (size, size)), channels])
        mode = Mode(backend=backend) if isinstance(spec, DenseNetSpec) else Mode()
        return shapes, build_network(spec, num_classes, images, mode, get_variable)


@dataclass(frozen=True)
class _ShapeBackend(Backend):
    """Computes shapes only. It adds one placeholder for each distinct shape to the graph, and no other op."""

    get_placeholder: Callable[[tuple[int, ...]], tf.Tensor] = field(
        default_factory=lambda: functools.cache(functools.partial(tf1.placeholder, tf.float32))
    )

    def create_buffer(self, first: Features, reserved_channels: int = 0) -> FeatureBuffer:
        return _ShapeBuffer(first.shape, self)


class _ShapeBuffer(FeatureBuffer):
    def __init__(self, shape: Any, backend: _ShapeBackend) -> None:
        self.shape, self.dtype, self._backend = tf.TensorShape(shape), tf.float32, backend

    def append(self, new: Features) -> None:
        self.shape = self.shape[:3] + [self.shape[3] + new.shape[3]]

    def to_tensor(self) -> tf.Tensor:
        return self._backend.get_placeholder(tuple(self.shape))

    def normalize(self, norm: BatchNorm) -> tf.Tensor:
        return self.to_tensor()

    def convolve(self, norm: BatchNorm, kernel: tf.Tensor, pool: bool = False) -> Features:
        batch_size, height, width, _ = self.shape
        return _ShapeBuffer([batch_size, height >> pool, width >> pool, kernel.shape[3]], self._backend)


def build_network(
    spec: NetworkSpec,
    num_classes: int | None,
    images: tf.Tensor,
    mode: Mode,
    get_variable: Callable[..., Any],
    seed: tf.Tensor | None = None,
) -> Outputs:
    """Builds the forward pass on the tensors that `get_variable`, a `variable_scope` custom getter, returns.

    Replicas are traced on threads that wait for each other, so their caller must hold `nets_factory.TRACE_LOCK`.
    """
    forward_pass = layers.ForwardPass(get_variable, seed, mode.is_frozen)
    network_fn = nets_factory.get_network_fn(spec, num_classes, is_training=mode.is_training)
    options = {"dropout_keep_prob": mode.keep_prob} if isinstance(spec, DenseNetSpec) else {}
    is_replica = tf.distribute.get_strategy().num_replicas_in_sync > 1
    with (
        contextlib.nullcontext() if is_replica else nets_factory.TRACE_LOCK,
        tf1.variable_scope(forward_pass.create_variable_scope(), auxiliary_name_scope=False),
        slim.arg_scope([layers.create_buffer], backend=mode.backend),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", r"`layer\.(apply|updates)`")  # tf-slim's own use of deprecated methods
        logits, end_points = network_fn(images, **options)
    return Outputs(tf.cast(logits, tf.float32), end_points, forward_pass.moments, forward_pass.input_shapes)
