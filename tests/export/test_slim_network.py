"""A registered network that is not a DenseNet, against its own slim graph with variables."""

import os
import pathlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.tools import freeze_graph

from densenet_slim import load_model
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.evaluation.evaluator import evaluate_model
from densenet_slim.evaluation.options import EvalOptions
from densenet_slim.export.exporter import export_model
from densenet_slim.export.options import ExportOptions
from densenet_slim.inference.classification import classify_images
from densenet_slim.inference.options import ClassifyOptions
from densenet_slim.nets import nets_factory
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError
from tests.helpers import networks
from tests.helpers.evaluation import (
    NAMES,
    make_card,
    make_data,
    make_image,
    make_random_values,
    read_csv,
    save_checkpoint,
)
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.export import FILES, require_format

TRANSFORM = Transform(16, crop_fraction=1)
PIXELS = np.array([make_image(seed) for seed in range(7)])
INPUTS = ((PIXELS - TRANSFORM.mean) / TRANSFORM.std).astype(np.float32)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A checkpoint's prefix, and the end points of the network for PIXELS."""
    random = np.random.default_rng(0)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        _, end_points = nets_factory.get_network_fn(networks.NAME, len(NAMES))(tf.constant(INPUTS))
        variables = tf.compat.v1.global_variables()
        weights = {v.op.name: make_random_values(v.op.name, tuple(v.shape), random) for v in variables}
        session.run([variable.assign(weights[variable.op.name]) for variable in variables])
        outputs = session.run(end_points)
    checkpoint = LoadedCheckpoint(make_card(nets_factory.get_spec(networks.NAME), TRANSFORM, NAMES), weights, "test")
    return save_checkpoint(checkpoint, tmp_path_factory.mktemp("run")), outputs


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_predict_and_embed(reference, precision, tolerance):
    prefix, outputs = reference
    model = load_model(prefix, precision=precision)
    np.testing.assert_allclose(model.predict(PIXELS).logits, outputs["Logits"], atol=tolerance)
    np.testing.assert_allclose(model.embed(PIXELS), outputs["PreLogits"], atol=tolerance)


def test_embed_needs_a_feature_end_point(reference, monkeypatch):
    monkeypatch.setitem(nets_factory.networks_map, networks.NAME, lambda x, **kw: (networks.convnet(x, **kw)[0], {}))
    with pytest.raises(UserError, match="embed needs one of the end points .*PreLogits"):
        load_model(reference[0]).embed(PIXELS)


@pytest.mark.slow
def test_evaluate_and_classify(reference, tmp_path):
    prefix, outputs = reference
    result = evaluate_model(
        EvalOptions(checkpoint_path=prefix, dataset_dir=make_data(tmp_path, {"test": 7})[0], eval_dir="out")
    )
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(np.arange(7), outputs["Logits"])
    assert (result.count, result.loss) == (7, pytest.approx(np.mean(losses), abs=1e-5))
    assert "convnet on" in pathlib.Path(result.eval_dir, "report.html").read_text("utf-8")
    classify_images(ClassifyOptions(prefix, output_file="out.csv"), ["images"])
    assert [int(row["class_id"]) for row in read_csv("out.csv")] == outputs["Logits"].argmax(1).tolist()
    with pytest.raises(UserError, match="Grad-CAM needs the checkpoint of a DenseNet.* convnet"):
        classify_images(ClassifyOptions(prefix, grad_cam_dir="heat"), ["images"])


@pytest.mark.parametrize("format", ["frozen", "saved_model"])
def test_an_export_runs_without_the_registry_entry(reference, format, monkeypatch):
    prefix, outputs = reference
    result = export_model(ExportOptions(output_file=FILES[format], checkpoint_path=prefix, format=format))
    assert result.max_logit_error < 1e-5 and result.latency_seconds > 0 and os.path.isfile(result.labels_file)
    monkeypatch.delitem(nets_factory.networks_map, networks.NAME)
    monkeypatch.delitem(nets_factory.arg_scopes_map, networks.NAME)
    model = load_model(result.output_file, model_name=networks.NAME)
    np.testing.assert_allclose(model.predict(PIXELS).logits, outputs["Logits"], atol=1e-5)


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_other_formats_are_refused_by_name(reference, format):
    require_format(format)
    with pytest.raises(UserError, match=f"--format={format} supports only DenseNets; export convnet as"):
        export_model(ExportOptions(output_file=FILES[format], checkpoint_path=reference[0]))
    assert set(os.listdir()) <= {"cache"}  # XDG_CACHE_HOME


def test_the_weightless_graph_freezes_with_the_checkpoint(reference):
    prefix, outputs = reference
    options = ExportOptions(output_file="graph.pb", model_name=networks.NAME, dataset_name="cifar10", labels_offset=3)
    output_name = export_model(options).summary.rpartition(", ")[2].partition(";")[0]
    with tf.Graph().as_default():
        frozen = freeze_graph.freeze_graph("graph.pb", "", True, prefix, output_name, "", "", "out.pb", True, "")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(frozen, name="")
        predictions = session.run(f"{output_name}:0", {"input:0": INPUTS})
    np.testing.assert_allclose(predictions, tf.nn.softmax(outputs["Logits"]), atol=1e-5)
