"""Runs a graph with basic TensorFlow ops, which other GraphDef importers also support."""

import tensorflow as tf

from densenet_slim.graph import nodes
from densenet_slim.utils.errors import UserError

_FEATURE_END_POINTS = ("PreLogitsFlatten", "PreLogits", "global_pool")  # the names that slim's networks use
_ELEMENTWISE_OPS = {"Add": tf.add, "Sub": tf.subtract, "Max": tf.maximum, "Exp": tf.exp, "Log": tf.math.log}
_ELEMENTWISE_OPS["LogSoftmax"] = tf.nn.log_softmax


def run_graph(graph: nodes.Graph, pixels: tf.Tensor, dtype: tf.DType = tf.float32) -> dict[str, tf.Tensor]:
    """Returns every node's output by name, for float32 `pixels` [N, height, width, channels].

    The network runs in `dtype`. A folded graph's input normalization and classifier run in float32.
    """
    tensors = {nodes.INPUT: pixels}
    current_dtype = tf.float32
    for node in graph[1:]:
        if isinstance(node, nodes.GlobalPool):
            current_dtype = dtype = tf.float32
        elif isinstance(node, nodes.Conv | nodes.UnfoldedNetwork):
            current_dtype = dtype
        with tf.name_scope(node.name):
            tensors[node.name] = run_node(node, *(tf.cast(tensors[name], current_dtype) for name in node.inputs))
    return tensors


def compute_logits(graph: nodes.Graph, pixels: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Maps float32 `pixels` [N, height, width, channels] to logits [N, classes], computing in `dtype`."""
    return tf.squeeze(run_graph(graph, pixels, dtype)[graph[-1].name], [1, 2], name=nodes.LOGITS)


def compute_features(graph: nodes.Graph, pixels: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Returns the feature maps before the classifier, [N, height, width, channels].

    Raises:
        UserError: If an unfolded network has no feature end point.
    """
    if not isinstance(network := graph[-1], nodes.UnfoldedNetwork):
        return run_graph(graph, pixels, dtype)[nodes.get_feature_map_name(graph)]
    end_points = network.apply(tf.cast(pixels, dtype)).end_points
    for features in (end_points[name] for name in _FEATURE_END_POINTS if name in end_points):
        return features[:, None, None] if features.shape.rank == 2 else features
    raise UserError(f"embed needs one of the end points {_FEATURE_END_POINTS}, but the network has {list(end_points)}")


def run_node(node: nodes.Node, x: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
    """Returns the output of `node` for the inputs `x` and `others`, in their dtype."""
    match node:
        case nodes.Standardize():
            x = x - tf.reduce_mean(x, [1, 2, 3], keepdims=True)
            return x * tf.math.rsqrt(tf.maximum(tf.reduce_mean(x * x, [1, 2, 3], keepdims=True), node.min_variance))
        case nodes.Affine():  # OpenCV needs the product even where it is by ones, which TensorFlow optimises away
            x = x * tf.constant(node.scale, x.dtype) + tf.constant(node.shift, x.dtype)
            return tf.nn.relu(x) if node.relu else x
        case nodes.Conv():
            padding = _get_padding(x, node.pads, node.side, node.stride)
            x = tf.nn.conv2d(x, tf.constant(node.kernel, x.dtype), node.stride, padding)
            x = tf.nn.bias_add(x, tf.constant(node.bias, x.dtype)) if node.bias.any() else x
            return tf.nn.relu(x) if node.relu else x
        case nodes.Concat():
            return tf.concat([x, *others], 3)
        case nodes.MaxPool():
            return _run_max_pool(node, x)
        case nodes.AveragePool():
            return tf.nn.avg_pool2d(x, 2, 2, "VALID")
        case nodes.GlobalPool():
            return tf.reduce_mean(x, [1, 2], keepdims=True)
        case nodes.Elementwise():
            return _ELEMENTWISE_OPS[node.op](x, *others)
        case nodes.UnfoldedNetwork():
            return node.apply(x).logits[:, None, None]
    raise TypeError(f"no TensorFlow implementation of {type(node).__name__}")


def _run_max_pool(node: nodes.MaxPool, x: tf.Tensor) -> tf.Tensor:
    """Avoids explicit pool padding, which XLA lacks, and nonzero padding, which OpenCV lacks."""
    padding = _get_padding(x, node.pads, 3, 2)
    if padding == "SAME":
        return tf.nn.max_pool2d(x, 3, 2, padding)
    if node.after_relu:
        return tf.nn.max_pool2d(tf.pad(x, padding), 3, 2, "VALID")
    return tf.nn.max_pool2d(tf.nn.max_pool2d(x, 3, 1, "SAME"), 1, 2, "VALID")


def _get_padding(x: tf.Tensor, pads: nodes.Pads, kernel_size: int, stride: int) -> str | list[tuple[int, int]]:
    same_pads = nodes.compute_same_padding(x.shape[1:3], kernel_size, stride)
    return "SAME" if pads == same_pads else [(0, 0), *pads, (0, 0)]
