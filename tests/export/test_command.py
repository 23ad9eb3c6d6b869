"""The export command: slim's weightless graph, bad input, and what a failure leaves behind."""

import dataclasses
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.tools import freeze_graph

from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.export.exporter import export_model
from densenet_slim.export.options import ExportOptions
from densenet_slim.graph import folding
from densenet_slim.inference.options import PredictOptions
from densenet_slim.inference.predictor import open_predictor
from densenet_slim.nets import functional
from densenet_slim.nets.specs import get_spec
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import (
    ROOT,
    compute_unfolded_logits,
    make_card,
    make_data,
    make_random_values,
    save_checkpoint,
)  # noqa: F401
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.export import FILES, NAMES, make_model, require_format, run_export, run_forked

SMALL = "densenet_bc_10_4"


def run_command(*flags):
    return subprocess.run([sys.executable, ROOT / "export_inference_graph.py", *flags], capture_output=True, text=True)


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in pathlib.Path().rglob("*")}


@pytest.mark.slow
def test_freeze_graph_takes_slims_command_line_and_our_checkpoint():
    shapes, _ = functional.describe_network(get_spec(SMALL), 10, 32, 3)
    weights = {name: make_random_values(name, shape, np.random.default_rng(0)) for name, shape in shapes.items()}
    model = LoadedCheckpoint(make_card(get_spec(SMALL), Transform(32), tuple("0123456789")), weights, "synthetic")
    process = run_forked(
        "export_inference_graph.py",
        "--alsologtostderr",
        f"--model_name={SMALL}",
        "--dataset_name=cifar10",
        "--output_file=graph.pb",
    )
    output = f"{SMALL}/predictions/Reshape_1"
    assert output in process.stdout, process.stderr
    checkpoint = save_checkpoint(model, "run")
    with tf.Graph().as_default():
        frozen = freeze_graph.freeze_graph("graph.pb", "", True, checkpoint, output, "", "", "out.pb", True, "")
    inputs = np.random.default_rng(1).standard_normal((2, 32, 32, 3), np.float32)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(frozen, name="")
        actual = session.run(f"{output}:0", {"input:0": inputs})
    np.testing.assert_allclose(actual, tf.nn.softmax(compute_unfolded_logits(model, inputs)), atol=1e-5)
    with pytest.raises(UserError, match="has no model card"):
        open_predictor(PredictOptions("out.pb"))


def test_slims_flags_shape_the_weightless_graph():
    load = {"model_name": SMALL, "image_size": 20, "use_grayscale": True}
    export_model(
        ExportOptions(
            output_file="a/g.pbtxt",
            **load,
            batch_size=3,
            labels_offset=1,
            is_training=True,
            write_text_graphdef=True,
        )
    )
    graph = text_format.Parse(pathlib.Path("a/g.pbtxt").read_text(), tf.compat.v1.GraphDef())
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(graph, name="")
    graph = imported.as_graph_def()  # with the default attributes
    nodes = {node.name: node for node in graph.node}
    assert tf.TensorShape(nodes["input"].attr["shape"].shape) == [3, 20, 20, 1]
    assert tf.TensorShape(nodes[f"{SMALL}/logits/biases"].attr["shape"].shape) == [1000]
    assert {node.attr["is_training"].b for node in graph.node if node.op == "FusedBatchNormV3"} == {True}


@pytest.mark.parametrize(("flag", "instead"), [("--quantize", "--int8"), ("--is_video_model", "frames as a batch")])
def test_slims_other_flags_are_refused(flag, instead):
    process = run_command(flag, "--output_file=graph.pb")
    assert process.returncode and instead in process.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_file": ""}, "--output_file is required"),
        ({"output_file": "m.onnx", "format": "tflite"}, "named like"),
        ({"output_file": "run"}, "is a directory"),
        ({"output_file": "run", "format": "saved_model"}, "export did not write it"),
        ({"output_file": "run/checkpoint/m.pb"}, "cannot write"),
        ({"output_file": "run/model.ckpt-10.index"}, "export did not write it"),
        ({"checkpoint_path": "nowhere"}, "no checkpoint"),
        ({"checkpoint_path": None, "output_file": "m.onnx"}, "needs --checkpoint_path"),
        ({"checkpoint_path": None, "model_name": "resnet"}, "unknown model"),
        ({"batch_size": 0}, "at least 1"),
        ({"is_training": True}, "without weights"),
        ({"int8": True}, "needs --format"),
        ({"int8": True, "format": "onnx"}, "needs --dataset_dir"),
        ({"dataset_name": "cifar10"}, "5 classes, but the data set has 10"),
    ],
)
def test_bad_input(options, message):
    save_checkpoint(make_model(), "run")
    before = read_tree()
    with pytest.raises(UserError, match=message):
        export_model(ExportOptions(**{"output_file": "new/m", "checkpoint_path": "run"} | options))
    assert read_tree() == before


@pytest.mark.parametrize("format", FILES)
@pytest.mark.slow
def test_a_failed_check_leaves_the_older_export_and_a_good_one_replaces_it(copy_export, format, monkeypatch):
    newer = save_checkpoint(make_model("gray_into_rgb"), "newer")
    copy_export(format)
    before, fold = read_tree(), folding.fold_checkpoint

    def fold_with_bias_error(model):
        *body, classifier = fold(model)
        return [*body, dataclasses.replace(classifier, bias=classifier.bias + 0.002)]

    with monkeypatch.context() as patch, pytest.raises(UserError, match="differ from the checkpoint's by 0.002"):
        patch.setattr(folding, "fold_checkpoint", fold_with_bias_error)
        run_export(newer, format)
    assert read_tree() == before
    run_export(newer, format)
    assert read_tree() != before and read_tree().keys() == before.keys()


def test_a_data_set_supplies_the_images_to_check_on(tmp_path):
    data, _ = make_data(tmp_path, {"train": 5}, NAMES)
    assert "on 5 train images" in run_export(save_checkpoint(make_model(), "run"), "frozen", dataset_dir=data)[1]


@pytest.mark.parametrize("format", FILES)
def test_a_corrupt_export(copy_export, format):
    path = copy_export(format)
    file = os.path.join(path, "saved_model.pb") if format == "saved_model" else path
    os.truncate(file, os.path.getsize(file) // 2)
    with pytest.raises(UserError, match="is corrupt"):
        open_predictor(PredictOptions(path))


def test_an_export_cannot_be_changed_or_exported(copy_export):
    path = copy_export("frozen")
    with pytest.raises(UserError, match="the image size cannot change it"):
        open_predictor(PredictOptions(path, image_size=20))
    with pytest.raises(UserError, match="--precision cannot change it"):
        open_predictor(PredictOptions(path, precision="bfloat16"))
    with pytest.raises(UserError, match="is an export"):
        run_export(path, "saved_model")


@pytest.mark.parametrize(("format", "module"), [("onnx", "onnxruntime"), ("tflite", "ai_edge_litert.interpreter")])
def test_a_missing_extra_is_named(format, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"densenet-slim\[{format}\]"):
        export_model(
            ExportOptions(output_file="m", checkpoint_path=save_checkpoint(make_model(), "run"), format=format)
        )


@pytest.mark.slow
def test_onnx_runtime_sends_no_telemetry(tmp_path):
    require_format("onnx")
    (home := tmp_path / "home").mkdir()
    flags = [f"--checkpoint_path={save_checkpoint(make_model(), 'run')}", "--output_file=m.onnx"]
    environment = {"HOME": str(home), "PATH": os.environ["PATH"]}  # without CI, which also disables the telemetry
    subprocess.run([sys.executable, ROOT / "export_inference_graph.py", *flags], env=environment, check=True)
    assert not list(home.rglob("*onnxruntime*"))  # its device id and its queue of events
