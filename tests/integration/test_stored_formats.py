"""What a release stored opens, resumes and predicts the same in this version."""

import csv
import glob
import json
import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf

import densenet_slim
from tests.helpers.caches import create_cache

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


RUNS_FIXTURE = FIXTURE.with_name("released-runs")
EXPECTED = json.loads((RUNS_FIXTURE / "expected.json").read_text())
RUN_FLAGS = {
    "v2/run": {"dataset_dir": "v2/records"},
    "v2/directory_run": {"dataset_dir": "images", "group_pattern": r"id(\d+)"},
    "v2/table_run": {"dataset_dir": "labels.csv", "validation_fraction": 0.5},
    "v2/folds": {"dataset_dir": "v2/records", "num_folds": 2},
    "v1/directory_run": {"dataset_dir": "images"},
    "v1/table_run": {"dataset_dir": "labels.csv"},
    "v1/held_out_run": {"dataset_dir": "v1/records", "validation_fraction": 0.25},
}


@pytest.fixture
def released_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RUNS_FIXTURE, tmp_path / "released"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(create_cache(tmp_path / "cache")))


def assert_probabilities_match_release(path, key):
    actual = densenet_slim.load_model(path).predict(sorted(glob.glob("images/*/*.png"))[::12]).probabilities
    np.testing.assert_allclose(actual, EXPECTED["probabilities"][key], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in EXPECTED["probabilities"] if not name.startswith("resumed")])
def test_a_released_model_predicts_as_it_did(released_runs, name):
    assert_probabilities_match_release(name, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUN_FLAGS)
def test_a_released_run_keeps_its_split_and_resumes(released_runs, name):
    flags = {"dataset_split_name": "all"} if "held_out" in name else {}
    for _ in range(2):
        result = densenet_slim.evaluate_model(
            checkpoint_path=name, dataset_dir=RUN_FLAGS[name]["dataset_dir"], report=False, **flags
        )
        with open(f"{result.eval_dir}/scores.csv") as file:
            assert sorted(row["path"].split("/")[-1] for row in csv.DictReader(file)) == EXPECTED["evaluated"][name]
        densenet_slim.train_model(train_dir=name, **TRAIN_FLAGS | {"num_epochs": 2}, **RUN_FLAGS[name])
    assert_probabilities_match_release(name, f"resumed/{name}")
