"""Each float format in its own runtime, against the unfolded network."""

import dataclasses
import io
import pathlib
import re

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from densenet_slim.checkpoints import storage
from densenet_slim.export.exporter import export_model
from densenet_slim.export.options import ExportOptions
from densenet_slim.inference import runtimes
from densenet_slim.inference.options import PredictOptions
from densenet_slim.inference.predictor import open_predictor
from tests.helpers.evaluation import (  # noqa: F401
    ROOT,
    isolated_directories,
    make_image,
    make_run_fields,
    save_checkpoint,
    save_image,
)
from tests.helpers.export import (
    FILES,
    NAMES,
    VARIANTS,
    compute_reference_logits,
    get_reference,
    make_images,
    make_model,
    run_export,
)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("format", ["frozen", "tflite", "onnx"])
@pytest.mark.slow
def test_every_network_variant(copy_export, format, variant):
    model, pixels, expected = get_reference(variant)
    exported = open_predictor(PredictOptions(copy_export(format, variant)))
    np.testing.assert_allclose(exported.compute_logits(pixels[:5]), expected[:5], atol=1e-4)
    assert exported.card == model.card


@pytest.mark.parametrize(("averaged", "multi_label"), [(True, False), (False, True)])
@pytest.mark.parametrize("format", FILES)
@pytest.mark.slow
def test_averages_tasks_and_temperature(format, averaged, multi_label):
    raw, average = make_model(multi_label=multi_label, run=make_run_fields(), temperature=1.7), make_model(seed=1)
    save_checkpoint(raw, "run", extra={name + storage.EMA_SUFFIX: value for name, value in average.weights.items()})
    path, summary = run_export("run", format, moving_average_decay=None if averaged else 0)
    pixels, exported = make_images(raw.card, 5), runtimes.load_export(path, format)
    expected = compute_reference_logits(average if averaged else raw, pixels)
    powers = np.exp(expected / 1.7)
    for count in (1, 5):
        logits, predictions = exported.run_batch(pixels[:count].astype(np.float32))
        np.testing.assert_allclose(logits, expected[:count], atol=1e-4)
        total = 1 + powers if multi_label else powers.sum(1, keepdims=True)
        np.testing.assert_allclose(predictions, (powers / total)[:count], atol=1e-4)
    assert ("EMA" in summary) == averaged
    assert all(word in summary for word in ("MB", "input", "logits, predictions", "largest error", "ms at batch 1"))
    assert exported.card == dataclasses.replace(raw.card, run=None)
    labels = pathlib.Path(path + ".labels.txt").read_text("utf-8")
    assert labels.splitlines() == [f"{index}:{name}" for index, name in enumerate(NAMES)]


@pytest.mark.parametrize("format", FILES)
def test_fixed_batch_size_image_size_override_and_renamed_file(format):
    model = make_model()
    path, _ = run_export(save_checkpoint(model, "run"), format, batch_size=3, image_size=14)
    pathlib.Path(path).rename("renamed")
    exported = open_predictor(PredictOptions("renamed"))
    pixels = make_images(exported.card, 4)
    assert pixels.shape[1] == 14 and runtimes.load_export("renamed", format).batch_size == 3
    np.testing.assert_allclose(exported.compute_logits(pixels), compute_reference_logits(model, pixels), atol=1e-4)


def test_a_saved_model_takes_encoded_images(copy_export):
    model, path = make_model("imagenet"), copy_export("saved_model")
    encoded, expected = [], []
    for format, side in (("JPEG", 90), ("PNG", 50)):
        file = io.BytesIO()
        Image.fromarray(make_image(side, side)).save(file, format)
        encoded.append(file.getvalue())
        expected.append(np.asarray(Image.open(file).resize((41, 41), Image.Resampling.BICUBIC))[2:38, 2:38])
    predictions = tf.saved_model.load(path).signatures["image_bytes"](image_bytes=tf.constant(encoded))
    logits = compute_reference_logits(model, np.array(expected))
    np.testing.assert_allclose(predictions["logits"], logits, atol=2e-3)
    assert [label.decode() for label in predictions["label"].numpy()] == [NAMES[best] for best in logits.argmax(1)]


def import_opencv(format):
    cv2 = pytest.importorskip("cv2")
    if format == "frozen" and not cv2.__version__.startswith("4."):
        pytest.skip("OpenCV 5.1 dropped its TensorFlow importer; install opencv-python-headless<5")
    return cv2


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("format", ["frozen", "onnx"])
def test_opencv_agrees(copy_export, format, variant):
    if (format, variant) == ("frozen", "per_image"):
        pytest.skip("OpenCV's TensorFlow importer has no square root")
    cv2 = import_opencv(format)
    pixels, expected = (values[:2] for values in get_reference(variant)[1:])
    net = cv2.dnn.readNet(copy_export(format, variant))
    net.setInput(np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) if format == "frozen" else pixels, np.float32))
    np.testing.assert_allclose(net.forward("predictions"), tf.nn.softmax(expected), atol=1e-4)


def test_opencv_applies_a_frozen_graphs_temperature():
    cv2, (_, pixels, logits) = import_opencv("frozen"), get_reference("gray_into_rgb")
    net = cv2.dnn.readNet(run_export(save_checkpoint(make_model("gray_into_rgb", temperature=0.4), "run"), "frozen")[0])
    net.setInput(np.ascontiguousarray(pixels[:2].transpose(0, 3, 1, 2), np.float32))
    np.testing.assert_allclose(net.forward("predictions"), tf.nn.softmax(logits[:2] / 0.4), atol=1e-4)


def test_the_files_are_plain_and_valid(copy_export):
    graph = tf.compat.v1.GraphDef.FromString(pathlib.Path(copy_export("frozen")).read_bytes())
    assert not [node.op for node in graph.node if re.search("BatchNorm|Switch|Merge|If|Var|Call", node.op)]
    path = copy_export("onnx")
    pytest.importorskip("onnx").checker.check_model(path, full_check=True)


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_graph_def_has_no_attribute_that_tensorflow_1_lacks(copy_export, has_weights):
    if has_weights:
        copy_export("frozen")
    else:
        export_model(ExportOptions(output_file="model.pb", model_name="densenet_bc_10_4"))
    graph = tf.compat.v1.GraphDef.FromString(pathlib.Path("model.pb").read_bytes())
    attributes = {(node.op, name) for node in graph.node for name in node.attr}
    assert ("MaxPool" if has_weights else "FusedBatchNormV3") in {node.op for node in graph.node}
    assert not attributes & {("MaxPool", "explicit_paddings"), ("FusedBatchNormV3", "exponential_avg_factor")}
