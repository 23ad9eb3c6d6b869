"""Eval and classify take an exported file in place of a checkpoint."""

import importlib.util
import os

import pytest

from densenet_slim.evaluation.evaluator import evaluate_model
from densenet_slim.evaluation.options import EvalOptions
from densenet_slim.export.exporter import export_model
from densenet_slim.export.options import ExportOptions
from densenet_slim.inference.classification import classify_images
from densenet_slim.inference.options import ClassifyOptions
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.evaluation import make_data, make_model, read_csv, save_checkpoint

RUNTIMES = {"frozen": "tensorflow", "saved_model": "tensorflow", "tflite": "ai_edge_litert", "onnx": "onnxruntime"}
FILES = {"frozen": "m.pb", "saved_model": "m", "tflite": "m.tflite", "onnx": "m.onnx"}


@pytest.mark.parametrize("format", RUNTIMES)
@pytest.mark.slow
def test_an_export_scores_and_classifies_like_its_checkpoint(format, tmp_path):
    if not importlib.util.find_spec(RUNTIMES[format]):
        pytest.skip(f"needs {RUNTIMES[format]}")
    data, _ = make_data(tmp_path, {"test": 9})
    save_checkpoint(make_model(), tmp_path / "run")
    path = FILES[format]
    export_model(ExportOptions(output_file=path, checkpoint_path="run", format=format))
    expected = evaluate_model(EvalOptions(checkpoint_path="run", dataset_dir=data, report=False))
    actual = evaluate_model(
        EvalOptions(checkpoint_path=path, dataset_dir=data, batch_size=4, report=format == "frozen")
    )
    assert (actual.accuracy, actual.loss) == pytest.approx((expected.accuracy, expected.loss), abs=1e-4)
    classify_images(ClassifyOptions(path, output_file="out.csv"), [str(tmp_path / "images")])
    predictions = {os.path.basename(row["path"]): row["label"] for row in read_csv("out.csv")}
    assert predictions == {
        os.path.basename(row["path"]): row["label"] for row in read_csv(f"eval_test_{path}/scores.csv")
    }
    with pytest.raises(UserError, match="Grad-CAM needs the checkpoint"):
        classify_images(ClassifyOptions(path, grad_cam_dir="heat"), ["images"])
