"""The commands, end to end on a GPU."""

import csv
import json

import numpy as np
import pytest

import densenet_slim
from tests.helpers.evaluation import load_imagenet_sample, load_pretrained
from tests.helpers.training import make_images, read_metrics, read_tensors

pytestmark = pytest.mark.slow
WEIGHTS = "hf:timm/densenet121.tv_in1k"
SMALL_RUN = {"model_name": "densenet_bc_16_8", "batch_size": 16, "validation_fraction": 0.2}


def test_quickstart(run_on_gpu, tmp_path):
    assert "; GPU, " in run_on_gpu("scripts/quickstart.sh", tmp_path)
    assert json.loads((tmp_path / "eval" / "metrics.json").read_text())["accuracy"] > 0.85


def test_fine_tune_and_evaluate(run_on_gpu, tmp_path):
    load_pretrained("tv_in1k")
    paths = {"dataset_dir": make_images(tmp_path / "images", (40, 40, 40), side=None)}
    scopes = "block4/layer1[0-6],last_batch_norm_relu,logits"
    flags = {"checkpoint_path": WEIGHTS, "trainable_scopes": scopes, "train_image_size": 96}
    assert "; GPU, " in run_on_gpu("train_image_classifier.py", train_dir=tmp_path / "run", **flags, **paths)
    run_on_gpu("eval_image_classifier.py", checkpoint_path=tmp_path / "run", eval_dir=tmp_path / "eval", **paths)
    assert json.loads((tmp_path / "eval" / "metrics.json").read_text())["accuracy"] > 0.9


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("float16", 0.02)])
def test_predictions_on_photos_are_the_cpus(run_on_gpu, tmp_path, precision, tolerance):
    (paths, _), _ = load_imagenet_sample(), load_pretrained("tv_in1k")
    flags = {"precision": precision, "backend": "cuda" if precision == "float16" else "auto"}
    run_on_gpu("classify_images.py", *paths, checkpoint_path=WEIGHTS, output_file=tmp_path / "out.csv", **flags)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    expected = densenet_slim.load_model(WEIGHTS, backend="tensorflow").predict(paths)
    assert [int(row["class_id"]) for row in rows] == list(expected.class_ids)
    np.testing.assert_allclose(
        [float(row["probability"]) for row in rows], expected.probabilities.max(1), atol=tolerance
    )


@pytest.mark.parametrize("format", ["frozen", "saved_model", "onnx", "tflite"])
def test_an_export_passes_its_check(run_on_gpu, tmp_path, format):
    load_pretrained("tv_in1k")
    output = run_on_gpu(
        "export_inference_graph.py", checkpoint_path=WEIGHTS, output_file=tmp_path / "model", format=format
    )
    assert "largest" in output and (tmp_path / "model").exists()


@pytest.mark.parametrize(
    "flags",
    [
        {"backend": "cuda", "precision": "float16", "accumulation_steps": 2},
        {"backend": "xla", "memory_efficient": True, "mixup": True},
        {"backend": "tensorflow"},
        {"dropout_keep_prob": 0.9},
    ],
    ids=lambda flags: ",".join(map(str, flags.values())),
)
def test_a_run_learns(run_on_gpu, color_records, tmp_path, flags):
    run_on_gpu(
        "train_image_classifier.py",
        dataset_dir=color_records,
        train_dir=tmp_path,
        max_number_of_steps=60,
        **SMALL_RUN,
        **flags,
    )
    assert read_metrics(tmp_path)[-1]["validation_accuracy"] == 1


def test_a_paused_run_resumes(run_on_gpu, color_records, tmp_path):
    flags = {"dataset_dir": color_records, "train_dir": tmp_path, "num_epochs": 24, "backend": "cuda", **SMALL_RUN}
    run_on_gpu("train_image_classifier.py", max_number_of_steps=20, **flags)
    assert "Resuming" in run_on_gpu("train_image_classifier.py", **flags)
    rows = read_metrics(tmp_path)
    assert read_tensors(tmp_path)["global_step"] == rows[-1]["step"] > 40
    assert rows[-1]["validation_accuracy"] == 1 and rows[-1]["loss"] < rows[0]["loss"]
