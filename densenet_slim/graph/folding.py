"""Converts a checkpoint to a graph of its traced operations, and folds the normalizations into the convolutions."""

from dataclasses import replace

import numpy as np

from densenet_slim.checkpoints import topology
from densenet_slim.checkpoints.model_card import LoadedCheckpoint, Weights
from densenet_slim.graph import nodes
from densenet_slim.graph.nodes import Affine, Conv, Graph, Node
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.transforms.transform import Transform

_FLOAT32_EPSILON = 2.0**-24  # a term this much smaller than a float32 sum does not change it
_DEAD_DEVIATIONS = 1000  # standard deviations: a ReLU whose threshold is this far above the mean always outputs zero
_MAX_SHIFT = 1e4  # well within float16, which GPUs and phones compute in


def fold_checkpoint(checkpoint: LoadedCheckpoint) -> Graph:
    """Returns a graph from raw pixels to the checkpoint's logits, equal to float32 rounding.

    A network that is not `topology.is_foldable` is left unfolded.
    """
    if not isinstance(spec := checkpoint.card.spec, DenseNetSpec) or not topology.is_foldable(spec):
        return build_unfolded_graph(checkpoint)
    graph = {node.name: node for node in _build_input_nodes(checkpoint.card.transform)}
    operations, weights = topology.list_operations(spec), checkpoint.weights
    for operation in operations:
        graph[operation.name] = _create_node(operation, [graph[name] for name in operation.inputs], weights)
    norms = [operation for operation in operations if operation.kind == "batch_norm_relu"]
    consumers = nodes.map_consumers([*graph.values()])
    for norm in norms:
        if len(consumers[norm.inputs[0]]) == 1:
            _fold_into_producer(graph, norm.name)
    consumers = nodes.map_consumers([*graph.values()])
    for norm in norms:
        if conv := nodes.find_consumer_conv(consumers, norm.name):
            _fold_into_consumer(graph, norm.name, conv.name, *(weights[name] for name in norm.variables[:2]))
    return tuple(graph.values())


def build_unfolded_graph(checkpoint: LoadedCheckpoint) -> Graph:
    """Returns a graph that runs the checkpoint's network as it was trained, on raw pixels."""
    import tensorflow as tf

    from densenet_slim.nets import functional

    card = checkpoint.card

    def apply(pixels: tf.Tensor) -> functional.Outputs:
        images = tf.cast(card.transform.normalize(pixels), pixels.dtype)
        return functional.apply(card.spec, checkpoint.weights, images, functional.Mode(), None, card.num_classes)

    network = nodes.UnfoldedNetwork("network", (nodes.INPUT,), (1, 1, card.num_classes), apply)
    return _build_input_nodes(card.transform)[0], network


def _build_input_nodes(transform: Transform) -> list[Node]:
    shape = (*transform.shape, transform.network_channels)
    input_nodes: list[Node] = [nodes.Input(nodes.INPUT, (), transform.input_shape)]
    if transform.per_image:
        return [*input_nodes, nodes.Standardize(topology.IMAGES, (nodes.INPUT,), shape, 1 / float(np.prod(shape)))]
    if transform.channels < shape[2]:
        input_nodes.append(nodes.Concat("gray_to_rgb", (nodes.INPUT,) * shape[2], shape))
    mean, std = (np.broadcast_to(np.array(part, np.float32), shape[2]) for part in (transform.mean, transform.std))
    return [*input_nodes, Affine(topology.IMAGES, (input_nodes[-1].name,), shape, 1 / std, -mean / std, relu=False)]


def _create_node(operation: topology.Operation, inputs: list[Node], weights: Weights) -> Node:
    (height, width, channels), values = inputs[0].shape, [weights[name] for name in operation.variables]
    names = operation.name, operation.inputs

    def compute_window(side: int, stride: int) -> tuple[nodes.Pads, int, int]:
        """Returns the padding of a sliding window, and its output's height and width."""
        same_pads = nodes.compute_same_padding((height, width), side, stride)
        pads = same_pads if operation.same_padding else nodes.compute_symmetric_padding(side)
        return pads, (height + sum(pads[0]) - side) // stride + 1, (width + sum(pads[1]) - side) // stride + 1

    match operation.kind:
        case "conv":
            kernel, bias = values if len(values) > 1 else (values[0], np.zeros_like(values[0][0, 0, 0]))
            pads, rows, columns = compute_window(len(kernel), operation.stride)
            return Conv(*names, (rows, columns, len(bias)), kernel, bias, operation.stride, pads)
        case "batch_norm_relu":
            gamma, beta, mean, variance = values
            scale = gamma / np.sqrt(variance.astype(np.float64) + np.float32(operation.epsilon))
            return Affine(*names, inputs[0].shape, _to_float32(scale), _to_float32(beta - mean * scale), relu=True)
        case "concat":
            return nodes.Concat(*names, (height, width, sum(node.shape[2] for node in inputs)))
        case "max_pool":
            pads, rows, columns = compute_window(3, 2)
            return nodes.MaxPool(*names, (rows, columns, channels), pads, after_relu=isinstance(inputs[0], Affine))
        case "average_pool":
            return nodes.AveragePool(*names, (height // 2, width // 2, channels))
        case "global_pool":
            return nodes.GlobalPool(*names, (1, 1, channels))


def _fold_into_producer(graph: dict[str, Node], name: str) -> None:
    """Replaces the normalization `name` and the preceding convolution by one node."""
    affine, conv = graph[name], graph[graph[name].inputs[0]]
    if isinstance(affine, Affine) and isinstance(conv, Conv):
        kernel, bias = _to_float32(conv.kernel * affine.scale), conv.bias * affine.scale + affine.shift
        graph[name] = replace(conv, name=name, kernel=kernel, bias=bias, relu=True)
        del graph[conv.name]


def _fold_into_consumer(graph: dict[str, Node], name: str, conv_name: str, gamma: np.ndarray, beta: np.ndarray) -> None:
    """Moves the scale of the normalization `name` into the next convolution: relu(g x + b) = g relu(x + b / g).

    A dead channel, whose contribution is below the rounding error of the convolution's sums, gets zero weights.
    """
    affine, conv = graph[name], graph[conv_name]
    if not (isinstance(affine, Affine) and isinstance(conv, Conv)):  # it may have been merged into its producer
        return
    effect = np.abs(conv.kernel * gamma[:, None])
    squared_norms = np.sort(np.einsum("hwio,hwio->o", effect, effect).clip(max=np.finfo(np.float32).max))
    output_norm = np.sqrt(squared_norms[(len(squared_norms) - 1) // 2])  # `np.median` is slow to import
    dead = (effect.max((0, 1, 3)) <= _FLOAT32_EPSILON * output_norm) | (beta <= -_DEAD_DEVIATIONS * np.abs(gamma))
    if conv.side > 1:  # at the padded border, a constant channel is more than a bias
        dead &= beta <= 0
    bias = conv.bias + (dead * np.maximum(beta, 0)) @ conv.kernel[0, 0]
    factor = np.maximum(np.maximum(np.abs(affine.scale), np.abs(affine.shift) / _MAX_SHIFT), np.float32(1e-30))
    scale, shift = np.where(dead, 1, affine.scale / factor), np.where(dead, 0, affine.shift / factor)
    graph[name] = replace(affine, scale=_to_float32(scale), shift=_to_float32(shift))
    kernel = conv.kernel * (factor * ~dead)[:, None]
    graph[conv.name] = replace(conv, kernel=_to_float32(kernel), bias=_to_float32(bias))


def _to_float32(values: np.ndarray) -> np.ndarray:
    """Casts a temporary array to float32, and zeroes values whose products would be denormal, and so slow."""
    values = values.astype(np.float32, copy=False)
    values[np.abs(values) < 1e-25] = 0
    return values
