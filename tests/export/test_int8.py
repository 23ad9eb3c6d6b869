"""int8 exports, in their runtimes, on images that they were not calibrated on."""

import dataclasses
import os
import pathlib

import numpy as np
import pytest

from densenet_slim.export import samples, verification
from densenet_slim.export.options import ExportOptions
from densenet_slim.export.quantization import integer_nodes, quantizer
from densenet_slim.graph import folding, nodes
from densenet_slim.inference import runtimes
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import isolated_directories, make_data, save_checkpoint  # noqa: F401
from tests.helpers.export import (
    NAMES,
    VARIANTS,
    compute_reference_logits,
    get_reference,
    make_images,
    make_model,
    require_format,
    run_export,
)


def measure_int8_error(model, tmp_path, format, pixels, expected):
    """Returns the error against the logits `expected`, relative to how much they vary from image to image."""
    require_format(format)
    writer = pytest.importorskip(f"densenet_slim.export.formats.{format}_file")
    writer.write_model(
        tmp_path / "int8",
        quantizer.quantize_graph(
            folding.fold_checkpoint(model), make_images(model.card, 64, first=100), writer.MAX_INT8_WEIGHT
        ),
        model.card,
        None,
    )
    return (runtimes.load_export("int8", format).compute_logits(pixels) - expected).std() / expected.std(0).mean()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("format", ["tflite", "onnx"])
@pytest.mark.slow
def test_every_network_variant(tmp_path, format, variant):
    model, pixels, expected = get_reference(variant)
    assert 0 < measure_int8_error(model, tmp_path, format, pixels, expected) < 0.05


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_concatenated_features_of_very_different_range(tmp_path, format):
    model = make_model()
    model.weights["net/block1/layer1/x2/Conv/weights"] *= 1000
    for consumer in ("block1/layer2/x1", "transition1"):
        model.weights[f"net/{consumer}/BatchNorm/moving_mean"][9:14] *= 1000
        model.weights[f"net/{consumer}/BatchNorm/moving_variance"][9:14] *= 1000**2
    pixels = make_images(model.card, 40)
    assert measure_int8_error(model, tmp_path, format, pixels, compute_reference_logits(model, pixels)) < 0.05


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_export_measures_its_agreement(tmp_path, multi_label):
    data, _ = make_data(tmp_path, {"train": 40, "test": 30}, NAMES)
    checkpoint = save_checkpoint(make_model(multi_label=multi_label, temperature=1.5), "run")
    _, summary = run_export(checkpoint, "tflite", int8=True, dataset_dir=data)
    assert "on 30 test images, after calibration on 40 others" in summary


def test_agreement_below_the_limit_is_refused(tmp_path, monkeypatch):
    data, _ = make_data(tmp_path, {"train": 30}, NAMES)
    checkpoint, quantize = save_checkpoint(make_model(), "run"), quantizer.quantize_graph

    def quantize_with_negated_logits(*arguments):
        *body, classifier = quantize(*arguments)
        return [*body, dataclasses.replace(classifier, kernel=-classifier.kernel, bias=-classifier.bias)]

    monkeypatch.setattr(quantizer, "quantize_graph", quantize_with_negated_logits)
    with pytest.raises(UserError, match="on 0.0% of 15 decisions, under the limit of 95.0%"):
        run_export(checkpoint, "tflite", int8=True, dataset_dir=data)
    assert not [name for name in os.listdir() if "model" in name or "staging" in name]


def test_absent_classes_do_not_count_as_agreement():
    card = make_model(multi_label=True).card
    expected = np.full((10, 5), -9, np.float32)
    expected[:, 0] = 9

    def predict_no_class(pixels):
        return np.full((len(pixels), 5), -50, np.float32), np.zeros((len(pixels), 5), np.float32)

    with pytest.raises(UserError, match="0.0% of 10 decisions"):
        verification.check_agreement(
            runtimes.ExportedModel(card, "none", None, predict_no_class), make_images(card, 10), expected, 0.5
        )


def test_one_split_is_divided(tmp_path):
    data, _ = make_data(tmp_path, {"train": 25}, NAMES)
    calibration, other, _ = samples.load_int8_samples(
        ExportOptions(output_file="m", dataset_dir=data), make_model().card
    )
    assert (len(calibration), len(other)) == (12, 13)
    assert len({image.tobytes() for image in (*calibration, *other)}) == 25


def test_too_few_images(tmp_path):
    data, _ = make_data(tmp_path, {"train": 10}, NAMES)
    with pytest.raises(UserError, match="needs 10 images to check on"):
        run_export(save_checkpoint(make_model(), "run"), "onnx", int8=True, dataset_dir=data)


def export_int8(tmp_path, format, variant="imagenet"):
    data, _ = make_data(tmp_path, {"train": 24}, NAMES)
    checkpoint = save_checkpoint(make_model(variant, temperature=1.5), "run")
    return run_export(checkpoint, format, int8=True, dataset_dir=data, min_agreement=0)[0]


def test_onnx_is_in_qdq_form_with_weights_that_cannot_saturate(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.load(export_int8(tmp_path, "onnx"))
    onnx.checker.check_model(model, full_check=True)
    producers = {node.output[0]: node.op_type for node in model.graph.node}
    readers = {node.op_type for node in model.graph.node if "QuantizeLinear" in map(producers.get, node.input)}
    assert readers == {"DequantizeLinear"}
    constants = map(onnx.numpy_helper.to_array, model.graph.initializer)
    largest_weight = max(np.abs(value.astype(int)).max() for value in constants if value.dtype == np.int8)
    assert 0 < 2 * 255 * largest_weight <= np.iinfo(np.int16).max  # AVX2 adds two products in 16 bits


@pytest.mark.slow
def test_onnx_runtime_runs_the_blocks_in_int8_without_transposes(tmp_path):
    path, onnxruntime = export_int8(tmp_path, "onnx"), pytest.importorskip("onnxruntime")
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = "optimized.onnx", 3
    onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    ops = [node.op_type for node in pytest.importorskip("onnx").load("optimized.onnx").graph.node]
    first, last = ops.index("QLinearConv"), max(index for index, op in enumerate(ops) if op == "QLinearConcat")
    assert not {"Transpose", "DequantizeLinear"} & set(ops[first:last])


def test_litert_operators_have_the_converters_versions(tmp_path):
    path = export_int8(tmp_path, "tflite")
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    model = schema.ModelT.InitFromPackedBuf(pathlib.Path(path).read_bytes())
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    versions = {True: set(), False: set()}
    for operator in model.subgraphs[0].operators:
        code = model.operatorCodes[operator.opcodeIndex]
        is_int8 = model.subgraphs[0].tensors[operator.inputs[0]].type == schema.TensorType.INT8
        versions[is_int8].add((names[code.builtinCode], code.version))
    expected = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "ADD": 2, "CONCATENATION": 2, "DEQUANTIZE": 2}
    assert versions[True] == set(expected.items())
    assert {version for _, version in versions[False]} == {1}


def test_the_largest_onnx_weights_and_levels_give_the_exact_sum(tmp_path):
    require_format("onnx")
    writer, shape = pytest.importorskip("densenet_slim.export.formats.onnx_file"), (1, 1, len(NAMES))
    kernel = np.full((4, 4, 16, len(NAMES)), writer.MAX_INT8_WEIGHT, np.int8)
    multiplier = np.full(len(NAMES), 200 / (255 * kernel[..., 0].sum()), np.float32)
    graph = [
        nodes.Input(nodes.INPUT, (), (4, 4, 16)),
        integer_nodes.Quantize("levels", (nodes.INPUT,), (4, 4, 16)),
        integer_nodes.Conv(
            "sum", ("levels",), shape, kernel, np.zeros(len(NAMES), np.int32), multiplier, 1, nodes.NO_PADS, False
        ),
        integer_nodes.Dequantize("output", ("sum",), shape),
    ]
    writer.write_model(tmp_path / "int8", graph, make_model().card, None)
    assert (runtimes.load_export("int8", "onnx").compute_logits(np.full((1, 4, 4, 16), 255)) == 200).all()
