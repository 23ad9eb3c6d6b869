"""An ONNX file, built with onnx's own helpers. It takes NHWC like the other formats, and is NCHW inside.

An int8 graph is in QDQ form: each op is a float op between DequantizeLinear and QuantizeLinear, which runtimes fuse.
"""

import math
import pathlib
from typing import Any

import numpy as np

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.export import alignment, segmentation
from densenet_slim.export.quantization import integer_nodes
from densenet_slim.graph import nodes
from densenet_slim.inference import runtimes

onnx = runtimes.import_extra("onnx")

_OPSET, _IR_VERSION = 14, 7  # low versions, which older runtimes also support
# Without VNNI, x86 adds two products of a level and a weight in 16 bits, and 2 * 255 * 64 is the most that fits.
MAX_INT8_WEIGHT = 64
# ONNX Runtime's direct convolutions need these multiples of channels. Others take a slower path through im2col.
_FLOAT_ALIGNMENT, _INT8_ALIGNMENT = 4, 8
# On smaller feature maps, the additional operators cost as much time as the shorter concatenations save.
_MIN_SEGMENT_PIXELS, _MIN_SEGMENT_CHANNELS = 32 * 32, 64
_CHANNEL_BLOCK = 8  # of ONNX Runtime's blocked float layout with AVX2


class GraphBuilder:
    """Collects nodes and constants, whose generated names start with `prefix`."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add_op(self, op: str, *inputs: Any, name: str | None = None, **attributes: Any) -> str:
        """Adds a node, and returns its output's name. `inputs` are tensor names or values; a float is float32."""
        name = name or f"{self._prefix}{op}_{len(self.nodes)}"
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(onnx.helper.make_node(op, names, [name], name, **attributes))
        return name

    def add_quantize(self, x: str) -> str:
        """Rounds `x` to levels 0..255."""
        return self.add_op("QuantizeLinear", x, np.float32(1), np.uint8(0))

    def add_dequantize(self, x: str | np.ndarray, zero_point: int = 0) -> str:
        """Casts the levels `x` to float32, less `zero_point`."""
        return self.add_op("DequantizeLinear", x, np.float32(1), np.uint8(zero_point))

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if type(value) is float else None)
        self.constants.append(onnx.numpy_helper.from_array(array, f"{self._prefix}constant_{len(self.constants)}"))
        return self.constants[-1].name


def write_model(path: pathlib.Path, graph: nodes.Graph, card: ModelCard, batch_size: int | None) -> None:
    """Writes `graph` and its `card` to `path`. With `batch_size=None`, the batch size is dynamic."""
    builder, graph = GraphBuilder(), _optimize_layout(graph)
    tensors = {nodes.INPUT: builder.add_op("Transpose", nodes.INPUT, perm=[0, 3, 1, 2])}
    quantized_names = set()
    for node in graph[1:]:
        is_integer = node.inputs[0] in quantized_names
        add_node = _add_integer_node if is_integer else _add_node
        tensors[node.name] = add_node(builder, node, *(tensors[name] for name in node.inputs))
        if isinstance(node, integer_nodes.Quantize) or (is_integer and not isinstance(node, integer_nodes.Dequantize)):
            quantized_names.add(node.name)
    logits = builder.add_op("Flatten", tensors[graph[-1].name], name=nodes.LOGITS)
    scale, shift = card.task.output_affine
    logits = builder.add_op("Mul", logits, scale[None]) if (scale != 1).any() else logits
    logits = builder.add_op("Add", logits, shift[None]) if shift.any() else logits
    builder.add_op((card.task.activation or "identity").title(), logits, name=nodes.PREDICTIONS)

    def declare_tensor(name: str, *shape: int) -> Any:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch_size or "N", *shape])

    inputs = [declare_tensor(nodes.INPUT, *graph[0].shape)]
    outputs = [declare_tensor(name, card.num_classes) for name in (nodes.LOGITS, nodes.PREDICTIONS)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(builder.nodes, card.spec.name, inputs, outputs, builder.constants),
        ir_version=_IR_VERSION,
        producer_name="densenet-slim",
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
    )
    onnx.helper.set_model_props(model, {runtimes.CARD_KEY: card.to_json()})
    path.write_bytes(model.SerializeToString())


def _optimize_layout(graph: nodes.Graph) -> nodes.Graph:
    """Returns an equivalent graph that is faster in ONNX Runtime. int8 is not segmented: partial sums would round."""

    def is_full(shape: nodes.Shape) -> bool:
        is_large = math.prod(shape[:2]) >= _MIN_SEGMENT_PIXELS and shape[2] >= _MIN_SEGMENT_CHANNELS
        return is_large and shape[2] % _CHANNEL_BLOCK == 0

    if any(isinstance(node, integer_nodes.Quantize) for node in graph):
        return alignment.align_channels(graph, _INT8_ALIGNMENT)
    return segmentation.split_features(alignment.align_channels(graph, _FLOAT_ALIGNMENT), is_full)


def _get_window_attributes(kernel_size: int, stride: int, pads: nodes.Pads = nodes.NO_PADS) -> dict[str, Any]:
    (top, bottom), (left, right) = pads
    return {"kernel_shape": [kernel_size] * 2, "strides": [stride] * 2, "pads": [top, left, bottom, right]}


def _add_mean(builder: GraphBuilder, x: str) -> str:
    return builder.add_op("ReduceMean", builder.add_op("GlobalAveragePool", x), axes=[1])


def _add_node(builder: GraphBuilder, node: nodes.Node, x: str, *others: str) -> str:
    add_op = builder.add_op
    match node:
        case nodes.Standardize():
            x = add_op("Sub", x, _add_mean(builder, x))
            variance = _add_mean(builder, add_op("Mul", x, x))
            return add_op("Div", x, add_op("Sqrt", add_op("Max", variance, np.float32(node.min_variance))))
        case nodes.Affine(relu=False, shape=(_, _, 1 | 3)):
            return add_op("Add", add_op("Mul", x, node.scale.reshape(1, -1, 1, 1)), node.shift.reshape(1, -1, 1, 1))
        case nodes.Affine():  # as a depthwise convolution, it takes one pass and keeps the runtime's blocked layout
            kernel = node.scale.reshape(-1, 1, 1, 1)
            x = add_op("Conv", x, kernel, node.shift, group=len(kernel), **_get_window_attributes(1, 1))
            return add_op("Relu", x) if node.relu else x
        case nodes.Conv():
            kernel = node.kernel.transpose(3, 2, 0, 1)
            x = add_op("Conv", x, kernel, node.bias, **_get_window_attributes(node.side, node.stride, node.pads))
            return add_op("Relu", x) if node.relu else x
        case nodes.Concat():
            return add_op("Concat", x, *others, axis=1)
        case segmentation.Sum():
            x = add_op("Add", x, *others)
            return add_op("Relu", x) if node.relu else x
        case nodes.MaxPool():
            return add_op("MaxPool", x, **_get_window_attributes(3, 2, node.pads))
        case nodes.AveragePool():
            return add_op("AveragePool", x, **_get_window_attributes(2, 2))
        case nodes.GlobalPool():
            return add_op("GlobalAveragePool", x)
        case nodes.Elementwise():
            return add_op(node.op, x, axis=1) if node.op == "LogSoftmax" else add_op(node.op, x, *others)
        case integer_nodes.Quantize():
            # ONNX Runtime keeps a block in NHWC only if a convolution writes its input. If not, each layer transposes.
            return _add_integer_node(builder, _make_identity_conv(node), builder.add_quantize(x))
    raise TypeError(f"no ONNX implementation of {type(node).__name__}")


def _make_identity_conv(node: nodes.Node) -> integer_nodes.Conv:
    count = node.shape[2]
    weights = np.ones((1, 1, 1, count), np.int8), np.zeros(count, np.int32), np.ones(count, np.float32)
    return integer_nodes.Conv(node.name, node.inputs, node.shape, *weights, 1, nodes.NO_PADS, True)


def _add_integer_node(builder: GraphBuilder, node: nodes.Node, *levels: str) -> str:
    add_op, (x, *others) = builder.add_op, map(builder.add_dequantize, levels)
    match node:
        case integer_nodes.Dequantize():
            return x
        case nodes.Concat():
            return builder.add_quantize(add_op("Concat", x, *others, axis=1))
        case integer_nodes.Threshold():  # the sum saturates at level 0
            stored = integer_nodes.MAX_LEVEL - node.levels.reshape(1, -1, 1, 1)
            return builder.add_quantize(add_op("Add", x, builder.add_dequantize(stored, integer_nodes.MAX_LEVEL)))
        case integer_nodes.Conv():
            kernel, bias = (
                add_op("DequantizeLinear", values, node.multiplier, np.zeros(len(values), values.dtype), axis=0)
                for values in (node.kernel.transpose(3, 2, 0, 1), node.bias)
            )
            window = _get_window_attributes(len(node.kernel), node.stride, node.pads)
            group_count = len(node.bias) if node.depthwise else 1
            return builder.add_quantize(add_op("Conv", x, kernel, bias, group=group_count, **window))
    raise TypeError(f"no int8 ONNX implementation of {type(node).__name__}")
