"""Reads a DenseNet's operations from the TensorFlow graph that `nets.densenet` builds. `topology` caches the result."""

from typing import Any

import tensorflow as tf

from densenet_slim.nets import functional
from densenet_slim.nets.specs import DenseNetSpec

_TRANSPARENT_OPS = ("Identity", "Squeeze")
_PAD_OPS = ("Pad", "PadV2")


class _UnsupportedOpError(Exception):
    """The graph has an op, or an attribute, that no `topology.Operation` represents."""


def trace_densenet(spec: DenseNetSpec, input_name: str) -> tuple[list[dict[str, Any]], dict[str, tuple[int, ...]]]:
    """Returns the fields of each `topology.Operation`, and the variables' shapes for three channels and one class.

    The operations are in order of execution. There are none if the network has an op that they cannot represent.
    """
    shapes: dict[str, tuple[int, ...]] = {}
    names: dict[tf.Operation, str] = {}

    def get_variable(getter: Any, name: str, shape: Any, **kwargs: Any) -> tf.Tensor:
        placeholder = tf.compat.v1.placeholder(tf.float32, shape)
        shapes[name], names[placeholder.op] = tuple(map(int, shape)), name
        return placeholder

    side = max(spec.default_image_size, spec.min_image_size)
    with tf.Graph().as_default() as graph:
        images = tf.compat.v1.placeholder(tf.float32, [1, side, side, 3], input_name)
        pending = [
            _skip_transparent_ops(functional.build_network(spec, 1, images, functional.Mode(), get_variable).logits)
        ]
    operations = {}
    try:
        while pending:
            if (op := pending.pop().op) is not images.op and op not in operations:
                kind, inputs, variables, fields = _describe_op(op)
                pending += (inputs := list(map(_skip_transparent_ops, inputs)))
                operations[op] = fields | {"kind": kind, "name": op.name, "inputs": [each.op.name for each in inputs]}
                operations[op]["variables"] = [names[_skip_transparent_ops(each).op] for each in variables]
    except (_UnsupportedOpError, KeyError):  # a KeyError is a weight that is not a variable
        return [], shapes
    return [operations[op] for op in graph.get_operations() if op in operations], shapes


def _skip_transparent_ops(tensor: tf.Tensor) -> tf.Tensor:
    return _skip_transparent_ops(tensor.op.inputs[0]) if tensor.op.type in _TRANSPARENT_OPS else tensor


def _describe_op(op: tf.Operation) -> tuple[str, list[tf.Tensor], list[tf.Tensor], dict[str, Any]]:
    """Returns the kind, the inputs, the variables and the other fields of the operation that ends with `op`."""
    x, *others = op.inputs or [None]
    if op.type == "Relu" and x.op.type == "FusedBatchNormV3":
        return "batch_norm_relu", [x.op.inputs[0]], x.op.inputs[1:], {"epsilon": x.op.get_attr("epsilon")}
    if op.type == "BiasAdd" and x.op.type == "Conv2D":
        kind, inputs, variables, fields = _describe_op(x.op)
        return kind, inputs, variables + others, fields
    if op.type == "Conv2D" and set(op.get_attr("dilations")) == {1} and others[0].shape[0] == others[0].shape[1]:
        x, is_same = _remove_padding(op, others[0].shape[0])
        return "conv", [x], others, {"stride": op.get_attr("strides")[1], "same_padding": is_same}
    if op.type == "MaxPool" and (op.get_attr("ksize"), op.get_attr("strides")) == ([1, 3, 3, 1], [1, 2, 2, 1]):
        x, is_same = _remove_padding(op, 3)
        return "max_pool", [x], [], {"same_padding": is_same}
    if (
        op.type == "AvgPool"
        and op.get_attr("ksize") == op.get_attr("strides") == [1, 2, 2, 1]
        and op.get_attr("padding") == b"VALID"
    ):
        return "average_pool", [x], [], {}
    if op.type == "ConcatV2" and tf.get_static_value(others[-1]) in (3, -1):
        return "concat", [x, *others[:-1]], [], {}
    if op.type == "Mean" and tf.get_static_value(others[0]).tolist() == [1, 2]:
        return "global_pool", [x], [], {}
    raise _UnsupportedOpError(op.type)


def _remove_padding(op: tf.Operation, side: int) -> tuple[tf.Tensor, bool]:
    """Returns the unpadded input of a window of `side`, and whether its padding is SAME instead of symmetric."""
    x, pads = op.inputs[0], [side // 2] * 2
    if op.get_attr("padding") == b"SAME":
        return x, op.get_attr("strides")[1] > 1  # with stride 1, the two are equal
    if side == 1:
        return x, False
    if x.op.type in _PAD_OPS and tf.get_static_value(x.op.inputs[1]).tolist() == [[0, 0], pads, pads, [0, 0]]:
        return x.op.inputs[0], False
    raise _UnsupportedOpError(op.type)
