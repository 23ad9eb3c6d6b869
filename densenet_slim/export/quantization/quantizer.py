"""Converts the folded graph to int8, node by node, on calibration images.

Every channel gets its own range, which is folded into the weights on either side. Each convolution is fitted to the
actual outputs of the preceding int8 nodes, so that their errors are corrected and do not accumulate. The stem, whose
errors all later layers amplify, and the classifier stay in float32.
"""

import dataclasses

import numpy as np
import tensorflow as tf

from densenet_slim.export.quantization import integer_nodes
from densenet_slim.export.quantization.integer_nodes import MAX_LEVEL
from densenet_slim.export.quantization.weight_rounding import compute_channel_means, compute_weight_scale, fit_kernel
from densenet_slim.graph import nodes, tf_executor

_RANGE_MARGIN = 1.3  # other images exceed the calibration images' extremes
_TAIL_QUANTILE = 0.9

_Range = tuple[np.ndarray, np.ndarray]  # each channel's unit and origin


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """One tensor on the calibration images: in float32, and in int8, where it equals levels * unit + origin."""

    reference: tf.Tensor
    levels: tf.Tensor  # integers, as float32
    unit: np.ndarray
    origin: np.ndarray


def quantize_graph(graph: nodes.Graph, pixels: np.ndarray, max_weight: int) -> nodes.Graph:
    """Returns the int8 form of a folded `graph`, calibrated on uint8 `pixels` [N, height, width, channels].

    No integer weight's magnitude exceeds `max_weight`.
    """
    first = next(index for index, node in enumerate(graph) if isinstance(node, nodes.Affine) and node.relu)
    *stem, start = graph[:first]
    *body, last_affine, pool, classifier = graph[first:]
    reference = tf_executor.run_graph(graph[:first], tf.cast(pixels, tf.float32))[start.name]
    unit, origin = _compute_range(reference, relu=False)
    result = [
        dataclasses.replace(start, name="stem"),
        nodes.Affine("stem/units", ("stem",), start.shape, 1 / unit, -origin / unit, relu=False),
        integer_nodes.Quantize(start.name, ("stem/units",), start.shape),
    ]
    tensors = {start.name: _Tensor(reference, _to_levels((reference - origin) / unit), unit, origin)}
    last_use = {name: node for node in body for name in node.inputs}
    for node in body:
        integer, tensors[node.name] = _quantize_node(graph, node, [tensors[name] for name in node.inputs], max_weight)
        result.append(integer)
        tensors = {name: tensor for name, tensor in tensors.items() if last_use.get(name) is not node}
    assert isinstance(last_affine, nodes.Affine)
    features = tensors[last_affine.inputs[0]]
    levels = integer_nodes.Dequantize("dequantize", last_affine.inputs, last_affine.shape)
    scale, shift = last_affine.scale * features.unit, last_affine.scale * features.origin + last_affine.shift
    last_affine = dataclasses.replace(last_affine, inputs=(levels.name,), scale=scale, shift=shift)
    return (*stem, *result, levels, last_affine, pool, classifier)


def _quantize_node(
    graph: nodes.Graph, node: nodes.Node, inputs: list[_Tensor], max_weight: int
) -> tuple[nodes.Node, _Tensor]:
    x = inputs[0]
    if isinstance(node, nodes.Conv):
        return _quantize_conv(node, x, max_weight)
    reference = tf_executor.run_node(node, *(tensor.reference for tensor in inputs))
    if isinstance(node, nodes.Concat):
        unit, origin = np.concatenate([(part.unit, part.origin) for part in inputs], 1)
        return node, _Tensor(reference, tf.concat([part.levels for part in inputs], 3), unit, origin)
    if isinstance(node, nodes.AveragePool):
        output_range = _compute_range(reference, relu=not x.origin.any())
        return _quantize_depthwise(node, x, reference, output_range, x.unit / 4, x.origin, max_weight)
    assert isinstance(node, nodes.Affine)
    consumer = nodes.find_consumer_conv(nodes.map_consumers(graph), node.name)
    if not consumer or consumer.side > 1 or node.scales:
        scale, shift = node.scale * x.unit, node.scale * x.origin + node.shift
        span = np.maximum(shift + np.maximum(scale * MAX_LEVEL, 0), np.abs(scale) + 1e-9)  # the largest output
        return _quantize_depthwise(node, x, reference, (span / MAX_LEVEL, 0 * span), scale, shift, max_weight)
    unrounded = -(node.shift + x.origin) / x.unit
    threshold = np.clip(np.round(unrounded), 0, MAX_LEVEL)
    origin = np.maximum(-unrounded, 0) * x.unit  # nonzero for a channel that the ReLU never clips
    tensor = _Tensor(reference, tf.nn.relu(x.levels - threshold), x.unit * (unrounded < MAX_LEVEL), origin)
    return integer_nodes.Threshold(node.name, node.inputs, node.shape, threshold.astype(np.uint8)), tensor


def _compute_range(values: tf.Tensor, relu: bool) -> _Range:
    """Returns the unit and origin of each channel, from its `values` before any ReLU.

    Few images underestimate a channel's tails, and clipping costs far more than rounding. So each range extends at
    least as many standard deviations from the mean as the _TAIL_QUANTILE of all channels' observed extremes.
    """
    mean, variance = (moment.numpy() for moment in tf.nn.moments(values, [0, 1, 2]))
    deviation = np.sqrt(variance) + 1e-4 * np.abs(mean) + 1e-12  # above the rounding of a constant's mean

    def compute_extent(extreme: tf.Tensor) -> np.ndarray:
        observed = np.abs(extreme - mean)
        return _RANGE_MARGIN * np.maximum(observed, deviation * np.quantile(observed / deviation, _TAIL_QUANTILE))

    low = np.zeros_like(mean) if relu else mean - compute_extent(tf.reduce_min(values, [0, 1, 2]))
    span = mean + compute_extent(tf.reduce_max(values, [0, 1, 2])) - low
    return np.maximum(span, max(1e-3 * float(np.median(span)), 1e-9)) / MAX_LEVEL, low


def _quantize_conv(node: nodes.Conv, x: _Tensor, max_weight: int) -> tuple[nodes.Node, _Tensor]:
    linear = dataclasses.replace(node, relu=False)
    target = tf_executor.run_node(linear, x.reference)
    reference = tf.nn.relu(target) if node.relu else target
    unit, origin = _compute_range(target, node.relu)
    target = (target - origin) / unit
    kernel, multiplier = fit_kernel(node, node.kernel * x.unit[:, None] / unit, x.levels, target, max_weight)
    rounded = dataclasses.replace(linear, kernel=kernel.astype(np.float32), bias=0 * node.bias)
    sums = tf_executor.run_node(rounded, x.levels)
    bias = np.round(compute_channel_means(target) / multiplier - compute_channel_means(sums))  # cancels the mean error
    tensor = _Tensor(reference, _to_levels((sums + bias.astype(np.float32)) * multiplier), unit, origin)
    weights = kernel.astype(np.int8), bias.astype(np.int32), multiplier
    return integer_nodes.Conv(node.name, node.inputs, node.shape, *weights, node.stride, node.pads, False), tensor


def _quantize_depthwise(
    node: nodes.Node,
    x: _Tensor,
    reference: tf.Tensor,
    output: _Range,
    scale: np.ndarray,
    shift: np.ndarray,
    max_weight: int,
) -> tuple[nodes.Node, _Tensor]:
    """Quantizes `scale` times each window's sum of levels, plus `shift`, to the range `output`."""
    (unit, origin), side = output, 2 if isinstance(node, nodes.AveragePool) else 1
    unrounded, offset = np.tile(scale / unit, (side, side, 1, 1)), (shift - origin) / unit
    multiplier = compute_weight_scale(unrounded, offset, max_weight)
    kernel, bias = np.round(unrounded / multiplier), np.round(offset / multiplier)
    sums = x.levels if side == 1 else tf.nn.avg_pool2d(x.levels, side, side, "VALID") * side**2
    tensor = _Tensor(reference, _to_levels((sums * kernel[0, 0, 0] + bias) * multiplier), unit, origin)
    weights = kernel.astype(np.int8), bias.astype(np.int32), multiplier
    return integer_nodes.Conv(node.name, node.inputs, node.shape, *weights, side, nodes.NO_PADS, True), tensor


def _to_levels(x: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(tf.math.rint(x), 0, MAX_LEVEL)
