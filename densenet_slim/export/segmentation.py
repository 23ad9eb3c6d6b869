"""Splits a dense block's features into segments, so that a layer's concatenation copies only the last segment.

Per-channel nodes run on each segment, and a convolution becomes a chain of partial sums, one for each segment. In a
runtime that accumulates a convolution into an existing tensor, those sums cost no extra pass over memory.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from densenet_slim.graph import nodes


@dataclass(frozen=True, eq=False)
class Sum(nodes.Node):
    """The sum of two tensors, and then ReLU if `relu`."""

    relu: bool


def split_features(graph: nodes.Graph, is_full: Callable[[nodes.Shape], bool]) -> nodes.Graph:
    """Returns an equivalent float `graph` in which nothing is appended to a segment whose shape `is_full`."""
    result: list[nodes.Node] = []
    segments: dict[str, list[nodes.Node]] = {}  # the nodes whose concatenation equals each original node's output
    for node in graph:
        inputs = [segment for name in node.inputs for segment in segments[name]]
        if isinstance(node, nodes.Concat) and len(node.inputs) == 2:
            *complete, last, new = inputs
            added: list[nodes.Node] = [] if is_full(last.shape) else [_concatenate(node.name, [last, new])]
            segments[node.name] = [*complete, *(added or (last, new))]
        elif len(inputs) == len(node.inputs):
            segments[node.name] = added = [replace(node, inputs=tuple(segment.name for segment in inputs))]
        elif isinstance(node, nodes.Conv):
            added = _split_conv(node, inputs)
            segments[node.name] = added[-1:]
        else:
            segments[node.name] = added = _split_per_channel_node(node, inputs)
            if isinstance(node, nodes.GlobalPool):
                segments[node.name] = [_concatenate(node.name, added)]
                added = [*added, *segments[node.name]]
        result += added
    return result


def _concatenate(name: str, parts: list[nodes.Node]) -> nodes.Concat:
    shape = (*parts[0].shape[:2], sum(part.shape[2] for part in parts))
    return nodes.Concat(name, tuple(part.name for part in parts), shape)


def _get_channel_slices(segments: list[nodes.Node]) -> list[slice]:
    ends = np.cumsum([segment.shape[2] for segment in segments])
    return [slice(end - segment.shape[2], end) for segment, end in zip(segments, ends, strict=True)]


def _split_per_channel_node(node: nodes.Node, segments: list[nodes.Node]) -> list[nodes.Node]:
    parts = []
    for index, (segment, channels) in enumerate(zip(segments, _get_channel_slices(segments), strict=True)):
        part = replace(
            node, name=f"{node.name}/{index}", inputs=(segment.name,), shape=(*node.shape[:2], segment.shape[2])
        )
        if isinstance(part, nodes.Affine):
            part = replace(part, scale=part.scale[channels], shift=part.shift[channels])
        parts.append(part)
    return parts


def _split_conv(conv: nodes.Conv, segments: list[nodes.Node]) -> list[nodes.Node]:
    """Returns the partial convolutions and their sums, in execution order. The last node replaces `conv`.

    The newest segment comes first, so that a runtime cannot start later layers early and keep their sums in memory.
    """
    chain: list[nodes.Node] = []
    for index, (segment, channels) in enumerate([*zip(segments, _get_channel_slices(segments), strict=True)][::-1]):
        kernel, bias = conv.kernel[:, :, channels], conv.bias * (index == 0)
        part = replace(conv, name=f"{conv.name}/{index}", inputs=(segment.name,), kernel=kernel, bias=bias, relu=False)
        if chain:
            relu = conv.relu and index == len(segments) - 1
            chain += [part, Sum(f"{part.name}/sum", (part.name, chain[-1].name), conv.shape, relu)]
        else:
            chain.append(part)
    return chain
