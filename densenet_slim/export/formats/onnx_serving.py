"""The serving form of an ONNX file: from one decoded image of any size to the task's decisions.

Every geometry is a product with one matrix for each axis, which the graph computes from the image's size. Unlike
ONNX's Resize, that has the same filters as training in every runtime.
"""

import json
import pathlib

import numpy as np

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.data.images import decoding
from densenet_slim.export.formats.onnx_file import GraphBuilder, onnx
from densenet_slim.graph import nodes
from densenet_slim.inference import runtimes
from densenet_slim.transforms.array_resizing import resize_array
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError

IMAGE, SAMPLES, CLASS_NAMES_KEY = "image", "samples", "class_names"
_FLOAT, _DOUBLE, _INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.INT64
_GRAY_WEIGHTS = np.array([0.2989, 0.5870, 0.1140], np.float32).reshape(3, 1, 1)
_MAX_PIXEL_ERROR = 2  # in levels: each of the two passes can round a tie differently


def describe_input(card: ModelCard) -> str:
    if card.intensity_range:
        return f"{SAMPLES}, float32 [height, width, 1 or 3], of which {card.intensity_range} is black to white"
    return f"{IMAGE}, uint8 [height, width, 1, 3 or 4]"


def convert_file(path: pathlib.Path, card: ModelCard) -> list[str]:
    """Converts the export at `path`, whose batch size is 1, and returns the names of the outputs that it gains."""
    model = onnx.load_from_string(path.read_bytes())
    before, after, graph = GraphBuilder("resize/"), GraphBuilder("decide/"), model.graph
    name, dtype = (SAMPLES, _FLOAT) if card.intensity_range else (IMAGE, onnx.TensorProto.UINT8)
    planes = _add_resizing(before, card.transform, _add_planes(before, name, card))
    pixels = before.add_op(
        "Reshape", before.add_op("Transpose", planes, perm=[1, 2, 0]), [1, *card.transform.input_shape]
    )
    before.add_op("Identity", before.add_op("Identity", pixels, name=nodes.PIXELS), name=nodes.INPUT)
    decisions = card.task.build_onnx_decisions(after.add_op, nodes.LOGITS, nodes.PREDICTIONS)
    for output_name, (tensor, element_type, shape) in decisions.items():
        after.add_op("Identity", tensor, name=output_name)
        onnx_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(element_type))
        graph.output.append(onnx.helper.make_tensor_value_info(output_name, onnx_type, shape))
    graph.output.append(onnx.helper.make_tensor_value_info(nodes.PIXELS, _FLOAT, [1, *card.transform.input_shape]))
    graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info(name, dtype, ["height", "width", "channels"]))
    for index, node in enumerate(before.nodes):
        graph.node.insert(index, node)
    graph.node.extend(after.nodes)
    graph.initializer.extend([*before.constants, *after.constants])
    model.metadata_props.add(key=CLASS_NAMES_KEY, value=json.dumps(card.class_names))
    path.write_bytes(model.SerializeToString())
    return [*decisions, nodes.PIXELS]


def check_file(path: pathlib.Path, card: ModelCard, exported: runtimes.ExportedModel, pixels: np.ndarray) -> None:
    """Runs the whole file on `pixels` at other sizes. Raises UserError if it differs from classify on `exported`."""
    session = runtimes.create_onnx_session(str(path))
    for image, (row_scale, column_scale) in zip(pixels[[0, -1, 0]], [(1.7, 2.3), (3.1, 0.8), (0.6, 1)], strict=True):
        shape = round(image.shape[0] * row_scale), round(image.shape[1] * column_scale)
        image = resize_array(Transform(shape, geometry="stretch", crop_fraction=1), image)
        if card.intensity_range:
            image = np.interp(image, (0, 255), card.intensity_range).astype(np.float32)
        values = session.run(None, {session.get_inputs()[0].name: image})
        outputs = {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}
        resized = resize_array(card.transform, decoding.wrap_array(image).convert_to_uint8(card.intensity_range))
        if not (error := np.abs(outputs[nodes.PIXELS] - resized).max()) <= _MAX_PIXEL_ERROR:
            raise UserError(f"in ONNX Runtime, a resized {shape} image differs from classify's by {error:.0f} levels")
        logits = exported.compute_logits(outputs[nodes.PIXELS])
        expected = card.task.describe_predictions(outputs[nodes.LOGITS])
        is_consistent = np.allclose(outputs[nodes.LOGITS], logits, 1e-3, 1e-3) and all(
            np.array_equal(outputs[name], expected[field])
            for name, field in (("label", "labels"), ("class_id", "class_ids"), ("present", "present"))
            if name in outputs
        )
        if not is_consistent:
            raise UserError(f"in ONNX Runtime, the outputs for a {shape} image are inconsistent with its pixels")


def _add_rounding(builder: GraphBuilder, x: str) -> str:
    return builder.add_op("Clip", builder.add_op("Floor", builder.add_op("Add", x, 0.5)), 0.0, 255.0)


def _add_planes(builder: GraphBuilder, name: str, card: ModelCard) -> str:
    """Returns levels 0..255, float32 [channels, height, width], as `decoding.read_image` and `resize_array` do."""
    add_op = builder.add_op
    x = add_op("Transpose", name, perm=[2, 0, 1])
    if card.intensity_range:
        low, high = map(float, card.intensity_range)
        x = _add_rounding(builder, add_op("Mul", add_op("Sub", x, low), 255 / ((high - low) or 1)))
    else:
        channel_count = add_op("Gather", add_op("Shape", x), 0)  # above 4, as in channels-first input, the lookup fails
        opaque = add_op("Gather", np.full(5, 255, np.uint8), channel_count, name="image_has_at_most_4_channels")
        alpha = add_op("Slice", add_op("Pad", x, [0, 0, 0, 3, 0, 0], opaque), [3], [4], [0])
        colors, alpha = (add_op("Cast", each, to=_FLOAT) for each in (add_op("Slice", x, [0], [3], [0]), alpha))
        x = add_op("Add", add_op("Mul", add_op("Sub", colors, 255.0), add_op("Div", alpha, 255.0)), 255.5)
        x = add_op("Floor", x)  # composited onto white
    x = add_op("Expand", x, [3, 1, 1])  # fails for two channels
    if card.transform.channels == 1:
        x = add_op("ReduceSum", add_op("Mul", add_op("Mul", x, 1 / 255), _GRAY_WEIGHTS), [0])
        return add_op("Floor", add_op("Mul", x, 255.5))
    return x


def _add_resizing(builder: GraphBuilder, transform: Transform, planes: str) -> str:
    """Returns `planes` at `transform.shape`. Sides, margins and shifts have an entry for each axis."""
    add_op, shape = builder.add_op, np.array(transform.shape, np.int64)
    full_sides = add_op("Slice", add_op("Shape", planes), [1], [3])
    sides, divisors, margins = full_sides, add_op("Unsqueeze", full_sides, [1]), add_op("Identity", 0 * shape)
    if transform.geometry == "stretch":
        fraction = np.float64((1 - transform.crop_fraction) / 2)
        margins = add_op("Cast", add_op("Mul", add_op("Cast", sides, to=_DOUBLE), fraction), to=_INT64)
        sides, scaled_sides = add_op("Sub", sides, add_op("Mul", margins, 2)), add_op("Identity", shape)
    elif transform.geometry == "resize_crop":
        candidates = add_op("Div", add_op("Mul", sides, transform.list_min_scaled_sides(transform.shape)), divisors)
        scaled_sides = add_op("ReduceMax", candidates, axes=[0], keepdims=0)
    elif transform.geometry == "pad":
        doubled = add_op("Add", add_op("Mul", sides, 2 * shape[:, None]), divisors)
        candidates = add_op("Div", doubled, add_op("Mul", divisors, 2))
        scaled_sides = add_op("Max", add_op("ReduceMin", candidates, axes=[0], keepdims=0), 1)
    else:
        scaled_sides = sides
    shifts = add_op("Mul", add_op("Cast", add_op("Sub", scaled_sides, shape), to=_FLOAT), 0.5)
    is_legacy = transform.interpolation == "legacy"
    rounds_to_even = transform.geometry == "resize_crop" and not is_legacy
    shifts = add_op("Round", shifts) if rounds_to_even else add_op("Cast", shifts, to=_INT64)
    vectors = [add_op("Cast", each, to=_FLOAT) for each in (full_sides, margins, sides, scaled_sides, shifts)]
    rows, columns = (
        _add_matrix(builder, transform.interpolation, shape[axis], *(add_op("Gather", x, axis) for x in vectors))
        for axis in (0, 1)
    )
    x = add_op("MatMul", planes, add_op("Transpose", columns))
    return _add_rounding(builder, add_op("MatMul", rows, x if is_legacy else _add_rounding(builder, x)))


def _add_matrix(
    builder: GraphBuilder,
    interpolation: str,
    size: int,
    full_side: str,
    margin: str,
    side: str,
    scaled_side: str,
    shift: str,
) -> str:
    """Returns [size, full_side], which scales `side` pixels from `margin` on, and crops `size` from `shift` on."""
    add_op = builder.add_op

    def add_mask(indices: str, count: str) -> str:
        is_inside = add_op("And", add_op("Greater", indices, -1.0), add_op("Less", indices, count))
        return add_op("Cast", is_inside, to=_FLOAT)

    sources = add_op("Sub", add_op("Range", 0.0, full_side, 1.0), margin)
    targets = add_op("Add", np.arange(size, dtype=np.float32)[:, None], shift)
    step = add_op("Div", side, scaled_side)
    if interpolation == "legacy":
        x = add_op("Sub", sources, add_op("Min", add_op("Mul", targets, step), add_op("Sub", side, 1.0)))
    else:
        centers = add_op("Mul", add_op("Add", targets, 0.5), step)
        x = add_op("Div", add_op("Sub", add_op("Add", sources, 0.5), centers), add_op("Max", step, 1.0))
    x = add_op("Abs", x)
    weights = add_op("Sub", 1.0, x)
    if interpolation == "bicubic":  # (1 - x) (1 + x - 1.5 x^2) up to 1, and then (1 - x) (2 - x)^2 / 2 up to 2
        inner = add_op("Add", add_op("Mul", x, add_op("Sub", 1.0, add_op("Mul", x, 1.5))), 1.0)
        outer = add_op("Relu", add_op("Sub", 2.0, x))
        outer = add_op("Mul", add_op("Mul", outer, outer), 0.5)
        weights = add_op("Mul", weights, add_op("Where", add_op("Less", x, 1.0), inner, outer))
    else:
        weights = add_op("Relu", weights)
    weights = add_op("Mul", add_op("Mul", weights, add_mask(sources, side)), add_mask(targets, scaled_side))
    return add_op("Div", weights, add_op("Max", add_op("ReduceSum", weights, [1]), 1e-6))
