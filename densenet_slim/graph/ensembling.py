"""Merges the graphs of an ensemble's members into one, which computes `Task.combine_logits`.

Probabilities are averaged as logarithms, because small ones would underflow in float32.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from densenet_slim.graph import nodes
from densenet_slim.tasks.base import Task


def merge_graphs(graphs: Sequence[nodes.Graph], members: Sequence[Task], task: Task) -> nodes.Graph:
    """Returns a graph of the logits for which `task` gives the mean output of the `members`."""
    merged, shape = [graphs[0][0]], graphs[0][-1].shape

    def apply(op: nodes.ElementwiseOp, *inputs: str) -> str:
        merged.append(nodes.Elementwise(f"ensemble/{len(merged)}", inputs, shape, op))
        return merged[-1].name

    def apply_affine(x: str, scale: np.ndarray | float, shift: np.ndarray | float = 0) -> str:
        scales, shifts = (np.full(shape[2], values, np.float32) for values in (scale, shift))
        merged.append(nodes.Affine(f"ensemble/{len(merged)}", (x,), shape, scales, shifts, relu=False))
        return merged[-1].name

    def log_add_exp(x: str, y: str) -> str:
        peak = apply("Max", x, y)
        terms = (apply("Exp", apply("Sub", each, peak)) for each in (x, y))
        return apply("Add", peak, apply("Log", apply("Add", *terms)))

    outputs = []
    for index, (graph, member) in enumerate(zip(graphs, members, strict=True)):
        names = {node.name: f"fold{index}/{node.name}" for node in graph} | {nodes.INPUT: nodes.INPUT}
        for node in graph[1:]:
            merged.append(dataclasses.replace(node, name=names[node.name], inputs=tuple(names[x] for x in node.inputs)))
        outputs.append(apply_affine(merged[-1].name, *member.output_affine))
    if task.activation == "softmax":
        total = functools.reduce(log_add_exp, (apply("LogSoftmax", x) for x in outputs))
        apply_affine(total, 1, -math.log(len(outputs)))
    elif task.activation == "sigmoid":
        negatives = [apply_affine(log_add_exp(x, apply_affine(x, 0)), -1) for x in outputs]  # log(1 - sigmoid(x))
        positives = [apply("Add", *pair) for pair in zip(outputs, negatives, strict=True)]
        apply("Sub", *(functools.reduce(log_add_exp, terms) for terms in (positives, negatives)))
    else:
        total, (scale, shift) = functools.reduce(functools.partial(apply, "Add"), outputs), task.output_affine
        apply_affine(total, 1 / (len(outputs) * scale), -shift / scale)
    return merged
