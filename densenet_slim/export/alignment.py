"""Pads feature maps with zero channels, so that runtimes can use their blocked kernels."""

from dataclasses import replace

import numpy as np

from densenet_slim.export.quantization import integer_nodes
from densenet_slim.graph import nodes


def align_channels(graph: nodes.Graph, multiple: int) -> nodes.Graph:
    """Returns an equivalent `graph` in which all convolutions but the classifiers output a `multiple` of channels."""
    result: list[nodes.Node] = []
    masks: dict[str, np.ndarray] = {}  # for each tensor, which of its padded channels are the original ones
    pooled_names = {node.name for node in graph if isinstance(node, nodes.GlobalPool)}
    convs = [node for node in graph if isinstance(node, nodes.Conv | integer_nodes.Conv)]
    classifier_names = {node.name for node in convs if node is convs[-1] or node.inputs[0] in pooled_names}
    for node in graph:
        count = node.shape[2]
        input_names = node.inputs if isinstance(node, nodes.Concat) else node.inputs[:1]
        mask = np.concatenate([masks[name] for name in input_names] or [np.ones(count, bool)])
        is_depthwise = isinstance(node, integer_nodes.Conv) and node.depthwise
        if isinstance(node, nodes.Conv | integer_nodes.Conv) and not is_depthwise:
            node = replace(node, kernel=_expand(node.kernel, mask, axis=2))
            mask = np.arange(count if node.name in classifier_names else count + -count % multiple) < count
        masks[node.name] = mask
        result.append(replace(_expand_outputs(node, mask), shape=(*node.shape[:2], len(mask))))
    return result


def _expand_outputs(node: nodes.Node, mask: np.ndarray) -> nodes.Node:
    match node:
        case nodes.Affine():
            return replace(node, scale=_expand(node.scale, mask, fill=1), shift=_expand(node.shift, mask))
        case nodes.Conv():
            return replace(node, kernel=_expand(node.kernel, mask), bias=_expand(node.bias, mask))
        case integer_nodes.Conv():
            multiplier = _expand(node.multiplier, mask, fill=1)
            return replace(
                node, kernel=_expand(node.kernel, mask), bias=_expand(node.bias, mask), multiplier=multiplier
            )
        case integer_nodes.Threshold():
            return replace(node, levels=_expand(node.levels, mask))
    return node


def _expand(values: np.ndarray, mask: np.ndarray, axis: int = -1, fill: int = 0) -> np.ndarray:
    """Places `values` along `axis` at the true entries of `mask`, and `fill` at the others."""
    if mask.all():
        return values
    expanded = np.full((len(mask), *np.delete(values.shape, axis)), fill, values.dtype)
    expanded[mask] = np.moveaxis(values, axis, 0)
    return np.moveaxis(expanded, 0, axis)
