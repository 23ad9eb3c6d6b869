"""What release 0.2.0 stored opens, resumes and predicts the same in this version."""

import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf

import densenet_slim

FIXTURE = pathlib.Path(__file__).parent.parent / "fixtures" / "main-job-v1"
PHOTOS = sorted(FIXTURE.glob("photos/*.png"))
TRAIN_FLAGS = {"model_name": "densenet_bc_10_4", "batch_size": 8, "precision": "float32", "num_epochs": 4}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "stored")


def assert_logits_match_release(path, key):
    model = densenet_slim.load_model(path)
    assert list(model.class_names) == ["blue", "green", "red"]
    with np.load(FIXTURE / "logits.npz") as expected:
        np.testing.assert_allclose(model.predict(PHOTOS).logits, expected[key], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["run", "exports/model.pb", "exports/saved_model", "exports/model.tflite", "exports/model.onnx"]
)
def test_stored_model_predicts_as_in_the_release(stored, name):
    assert_logits_match_release(stored / name, name.removeprefix("exports/"))


@pytest.mark.parametrize(("split", "count"), [("train", 24), ("validation", 6)])
def test_stored_records_are_evaluated_whole(stored, split, count):
    result = densenet_slim.evaluate_model(
        checkpoint_path=stored / "run", dataset_dir=stored / "records", dataset_split_name=split, report=False
    )
    assert result.count == count


@pytest.mark.slow
def test_paused_run_resumes_as_in_the_release(stored):
    result = densenet_slim.train_model(dataset_dir=stored / "records", train_dir=stored / "run", **TRAIN_FLAGS)
    assert result.step == 12
    assert_logits_match_release(stored / "run", "resumed")
    actual, expected = (tf.train.load_checkpoint(str(stored / name)) for name in ("run", "resumed"))
    assert actual.get_variable_to_shape_map() == expected.get_variable_to_shape_map()
    for name in expected.get_variable_to_shape_map():
        np.testing.assert_allclose(actual.get_tensor(name), expected.get_tensor(name), 1e-5, 1e-5, err_msg=name)
