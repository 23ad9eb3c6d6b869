"""A LiteRT (TensorFlow Lite) file, built directly from the schema to control every op and scale."""

import pathlib
from typing import Any

import flatbuffers
import numpy as np

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.export.quantization import integer_nodes
from densenet_slim.graph import nodes
from densenet_slim.inference import runtimes

schema = runtimes.import_extra("ai_edge_litert.schema_py_generated")

_TYPES = {"float32": schema.TensorType.FLOAT32, "int8": schema.TensorType.INT8, "int32": schema.TensorType.INT32}
_ZERO_POINT = -128  # levels 0..255 are stored as int8
_ALIGNMENT = 16
MAX_INT8_WEIGHT = 127
# The version that introduced int8 inputs to each operator. Every operator with a float32 input is version 1.
_INT8_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "ADD": 2, "CONCATENATION": 2, "DEQUANTIZE": 2, "PAD": 2}
_OPTION_TABLES = (  # the schema's options table of each operator that has one
    {op: op.title() for op in ("ADD", "SUB", "MUL", "SOFTMAX", "CONCATENATION")}
    | {"CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "MEAN": "Reducer"}
    | {"MAX_POOL_2D": "Pool2D", "AVERAGE_POOL_2D": "Pool2D"}
)


class _Buffer(schema.BufferT):  # type: ignore[name-defined]
    def Pack(self, serializer: flatbuffers.Builder) -> int:
        """Aligns the data, which the schema requires and its generated Python classes omit."""
        serializer.Prep(_ALIGNMENT, 0 if self.data is None else len(self.data))
        return super().Pack(serializer)


class _GraphBuilder:
    """Collects tensors and operators. A tensor is an index into `tensors`, and shapes omit the batch dimension."""

    def __init__(self, batch_size: int | None) -> None:
        self.batch_size = batch_size
        self.buffers = [_Buffer()]
        self.tensors: list[Any] = []
        self.operators: list[Any] = []
        self.codes: list[tuple[int, int]] = []  # builtin code and version

    def add_buffer(self, data: bytes) -> int:
        self.buffers.append(_Buffer(data=np.frombuffer(data, np.uint8)))
        return len(self.buffers) - 1

    def _add_tensor(self, dtype: str, name: str | None = None, **fields: Any) -> int:
        self.tensors.append(schema.TensorT(name=name or f"t{len(self.tensors)}", type=_TYPES[dtype], **fields))
        return len(self.tensors) - 1

    def add_constant(self, value: np.ndarray, quantization: Any = None) -> int:
        buffer = self.add_buffer(value.tobytes())
        return self._add_tensor(value.dtype.name, shape=list(value.shape), buffer=buffer, quantization=quantization)

    def add_activation(self, shape: tuple[int, ...], is_int8: bool = False, name: str | None = None) -> int:
        shapes = {"shape": [self.batch_size or 1, *shape], "shapeSignature": [self.batch_size or -1, *shape]}
        quantization = _make_quantization() if is_int8 else None
        return self._add_tensor("int8" if is_int8 else "float32", name, quantization=quantization, **shapes)

    def add_op(self, op: str, inputs: list[Any], shape: tuple[int, ...], name: str | None = None, **fields: Any) -> int:
        """Adds an operator with the options `fields`, and returns its output. `inputs` are tensors or arrays."""
        inputs = [self.add_constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        reads_int8 = self.tensors[inputs[0]].type == _TYPES["int8"]
        output = self.add_activation(shape, op == "QUANTIZE" or (reads_int8 and op != "DEQUANTIZE"), name)
        code = getattr(schema.BuiltinOperator, op), _INT8_VERSIONS[op] if reads_int8 else 1
        if code not in self.codes:
            self.codes.append(code)
        operator = schema.OperatorT(opcodeIndex=self.codes.index(code), inputs=inputs, outputs=[output])
        if options := _OPTION_TABLES.get(op):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self.operators.append(operator)
        return output

    def add_window_op(
        self, op: str, inputs: list[Any], shape: nodes.Shape, side: int, stride: int, pads: nodes.Pads, **fields: Any
    ) -> int:
        """Adds a convolution or a pool. Zero padding that SAME and VALID cannot express becomes a PAD operator."""
        x, *weights = inputs
        is_same = pads == nodes.compute_same_padding(self.tensors[x].shape[1:3], side, stride)
        x = self.add_padding("PAD", x, pads) if pads != nodes.NO_PADS and not is_same else x
        fields |= {"filterHeight": side, "filterWidth": side} if not weights else {}
        fields |= {"depthMultiplier": 1} if op == "DEPTHWISE_CONV_2D" else {}
        padding = schema.Padding.SAME if is_same else schema.Padding.VALID
        return self.add_op(op, [x, *weights], shape, padding=padding, strideH=stride, strideW=stride, **fields)

    def add_padding(self, op: str, x: int, pads: nodes.Pads, *fill_value: np.ndarray) -> int:
        _, height, width, channels = self.tensors[x].shape
        paddings = np.array([(0, 0), *pads, (0, 0)], "int32")
        return self.add_op(op, [x, paddings, *fill_value], (height + sum(pads[0]), width + sum(pads[1]), channels))


def write_model(path: pathlib.Path, graph: nodes.Graph, card: ModelCard, batch_size: int | None) -> None:
    """Writes a float32 or int8 `graph` and its `card` to `path`. With `batch_size=None`, the batch size is dynamic."""
    builder, shape = _GraphBuilder(batch_size), (card.num_classes,)
    tensors = {nodes.INPUT: builder.add_activation(graph[0].shape, name=nodes.INPUT)}
    for node in graph[1:]:
        tensors[node.name] = _add_node(builder, node, *(tensors[name] for name in node.inputs))
    logits = builder.add_op("RESHAPE", [tensors[graph[-1].name], np.array([-1, *shape], "int32")], shape, nodes.LOGITS)
    scale, shift = card.task.output_affine
    scaled_logits = builder.add_op("MUL", [logits, scale], shape) if (scale != 1).any() else logits
    if card.task.activation:
        op = {"softmax": "SOFTMAX", "sigmoid": "LOGISTIC"}[card.task.activation]
        predictions = builder.add_op(op, [scaled_logits], shape, nodes.PREDICTIONS, beta=1)
    else:
        predictions = builder.add_op("ADD", [scaled_logits, shift], shape, nodes.PREDICTIONS)
    signature = schema.SignatureDefT(
        inputs=[schema.TensorMapT(nodes.INPUT, tensors[nodes.INPUT])],
        outputs=[schema.TensorMapT(nodes.LOGITS, logits), schema.TensorMapT(nodes.PREDICTIONS, predictions)],
        signatureKey=runtimes.PIXELS_SIGNATURE,
    )
    model = schema.ModelT(
        version=3,
        operatorCodes=[
            schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code, version=version)
            for code, version in builder.codes
        ],
        subgraphs=[schema.SubGraphT(builder.tensors, [tensors[nodes.INPUT]], [logits, predictions], builder.operators)],
        description=card.spec.name,
        metadata=[schema.MetadataT(runtimes.CARD_KEY, builder.add_buffer(card.to_json().encode()))],
        buffers=builder.buffers,
        signatureDefs=[signature],
    )
    serializer = flatbuffers.Builder(sum(len(buffer.data) for buffer in builder.buffers[1:]) + (1 << 20))
    serializer.Finish(model.Pack(serializer), file_identifier=b"TFL3")
    path.write_bytes(serializer.Output())


def _make_quantization(scale: Any = (1,), zero_point: int = _ZERO_POINT, axis: int = 0) -> Any:
    zero_points = [zero_point] * len(scale)
    return schema.QuantizationParametersT(scale=list(scale), zeroPoint=zero_points, quantizedDimension=axis)


def _add_node(builder: _GraphBuilder, node: nodes.Node, x: int, *others: int) -> int:
    add_op, add_window_op, shape = builder.add_op, builder.add_window_op, node.shape
    activation = schema.ActivationFunctionType
    relu = {"fusedActivationFunction": activation.RELU if getattr(node, "relu", False) else activation.NONE}
    match node:
        case nodes.Standardize():
            axes, scalar = np.array([1, 2, 3], "int32"), (1, 1, 1)
            x = add_op("SUB", [x, add_op("MEAN", [x, axes], scalar, keepDims=True)], shape)
            variance = add_op("MEAN", [add_op("MUL", [x, x], shape), axes], scalar, keepDims=True)
            variance = add_op("MAXIMUM", [variance, np.full(1, node.min_variance, "float32")], scalar)
            return add_op("MUL", [x, add_op("RSQRT", [variance], scalar)], shape)
        case nodes.Affine(scales=False):
            return add_op("ADD", [x, node.shift], shape, **relu)
        case nodes.Affine():
            inputs = [x, node.scale.reshape(1, 1, 1, -1), node.shift]
            return add_window_op("DEPTHWISE_CONV_2D", inputs, shape, 1, 1, nodes.NO_PADS, **relu)
        case nodes.Conv():
            inputs = [x, node.kernel.transpose(3, 0, 1, 2), node.bias]
            return add_window_op("CONV_2D", inputs, shape, node.side, node.stride, node.pads, **relu)
        case nodes.Concat():
            return add_op("CONCATENATION", [x, *others], shape, axis=3)
        case nodes.MaxPool(pads=pads):
            if not node.after_relu and pads != nodes.compute_same_padding(builder.tensors[x].shape[1:3], 3, 2):
                x, pads = builder.add_padding("PADV2", x, pads, np.full(1, np.finfo("float32").min)), nodes.NO_PADS
            return add_window_op("MAX_POOL_2D", [x], shape, 3, 2, pads)
        case nodes.AveragePool():
            return add_window_op("AVERAGE_POOL_2D", [x], shape, 2, 2, nodes.NO_PADS)
        case nodes.GlobalPool():
            return add_op("MEAN", [x, np.array([1, 2], "int32")], shape, keepDims=True)
        case nodes.Elementwise():
            op = {"Max": "MAXIMUM", "LogSoftmax": "LOG_SOFTMAX"}.get(node.op, node.op.upper())
            return add_op(op, [x, *others], shape)
        case integer_nodes.Quantize():
            return add_op("QUANTIZE", [x], shape)
        case integer_nodes.Dequantize():
            return add_op("DEQUANTIZE", [x], shape)
        case integer_nodes.Threshold():  # the sum saturates at level 0
            negated = (127 - node.levels.astype(int)).astype(np.int8)
            return add_op("ADD", [x, builder.add_constant(negated, _make_quantization(zero_point=127))], shape)
        case integer_nodes.Conv():
            op, order, axis = ("DEPTHWISE_CONV_2D", (2, 0, 1, 3), 3) if node.depthwise else ("CONV_2D", (3, 0, 1, 2), 0)
            kernel = builder.add_constant(node.kernel.transpose(order), _make_quantization(node.multiplier, 0, axis))
            bias = builder.add_constant(node.bias, _make_quantization(node.multiplier, 0))
            return add_window_op(op, [x, kernel, bias], shape, len(node.kernel), node.stride, node.pads)
    raise TypeError(f"no LiteRT implementation of {type(node).__name__}")
