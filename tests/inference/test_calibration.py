"""A card's temperature and two-class threshold, and ensembles of folds, against SciPy on the unfolded network."""

import glob
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import special

from densenet_slim import export_model, load_model
from densenet_slim.inference import grad_cam
from densenet_slim.inference.classification import classify_images
from densenet_slim.inference.options import ClassifyOptions, PredictOptions
from densenet_slim.inference.predictor import open_predictor
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import (
    compute_reference_logits,
    make_image,
    make_model,
    make_run_fields,
    read_csv,
    save_checkpoint,
    save_image,
)
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.export import replace_card, run_export

PIXELS = np.array([make_image(seed) for seed in range(8)])
TEMPERATURES = (0.5, 2.0)


@pytest.fixture(scope="module")
def models():
    return [make_model("ab", seed, temperature=temperature) for seed, temperature in enumerate(TEMPERATURES)]


@pytest.fixture(scope="module")
def logits(models):
    return np.array([compute_reference_logits(model, PIXELS) for model in models])


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    return [save_image(directory / f"{index}.png", pixels) for index, pixels in enumerate(PIXELS)]


def save_folds(models, **fields):
    for index, model in enumerate(models):
        run = make_run_fields() | {"fold": {"index": index, "count": len(models)}}
        save_checkpoint(replace_card(model, run=run, **fields), f"folds/fold{index}")


def test_a_two_class_threshold_selects_the_label_on_calibrated_probabilities(models, logits, paths):
    probabilities = special.softmax(logits[0] / TEMPERATURES[0], 1)
    threshold = float(np.median(probabilities[:, 1]))
    expected = (probabilities[:, 1] >= threshold).astype(int).tolist()
    assert expected != logits[0].argmax(1).tolist()
    save_checkpoint(model := replace_card(models[0], thresholds=(1 - threshold, threshold)), "run")
    for source in ("run", run_export("run", "frozen")[0]):
        predictions = load_model(source).predict(PIXELS)
        np.testing.assert_allclose(predictions.logits, logits[0], atol=1e-5)
        np.testing.assert_allclose(predictions.probabilities, probabilities, atol=1e-5)
        assert predictions.class_ids.tolist() == expected and predictions.labels == ["ab"[k] for k in expected]
    classify_images(ClassifyOptions("run", output_file="out.csv", grad_cam_dir="heat"), paths)
    rows = read_csv("out.csv")
    assert [int(row["class_id"]) for row in rows] == expected
    assert [float(row["probability"]) for row in rows] == pytest.approx(probabilities[range(8), expected], abs=1e-5)
    assert sorted(glob.glob("*", root_dir="heat")) == [f"{index}.png.{k}.png" for index, k in enumerate(expected)]
    assert json.loads(model.card.to_json())["thresholds"] == [1 - threshold, threshold]


def test_decisions_survive_saturated_probabilities(models):
    logits = np.float32([[0, 1e-6], [0, 19], [0, 23], [300, 0]])
    card = replace_card(models[0], temperature=1e3).card
    assert card.task.decide_classes(logits).tolist() == [1, 1, 1, 0]
    card = replace_card(models[0], temperature=1.0, thresholds=(1e-9, 1 - 1e-9)).card
    assert card.task.decide_classes(logits).tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("multi_label", [False, True])
def test_an_ensemble_averages_calibrated_probabilities(models, logits, multi_label):
    scaled = logits / np.reshape(TEMPERATURES, (2, 1, 1))
    probabilities = special.expit(scaled) if multi_label else special.softmax(scaled, 2)
    thresholds = [(0.2, 0.8), (0.6, 0.4)]
    save_folds([replace_card(models[k], thresholds=thresholds[k]) for k in range(2)], multi_label=multi_label)
    np.testing.assert_allclose(load_model("folds").predict(PIXELS).probabilities, probabilities.mean(0), atol=1e-5)
    predictor = open_predictor(PredictOptions("folds"))
    assert predictor.card.task.thresholds == pytest.approx((0.4, 0.6))
    task, tasks, fold_indices = (
        predictor.card.task,
        [member.card.task for member in predictor.members],
        np.arange(8) % 2,
    )
    held_out = task.combine_logits(logits, tasks, np.arange(2)[:, None] == fold_indices)
    actual = task.compute_outputs(held_out)
    np.testing.assert_allclose(actual, probabilities[fold_indices, range(8)], atol=1e-5)
    assert np.isfinite(task.combine_logits(1e4 * logits, tasks)).all()


def test_classify_writes_an_ensembles_embeddings_and_heat_maps(models, logits, paths):
    save_folds(models)
    for _ in range(2):  # a rerun replaces its own outputs
        classify_images(
            ClassifyOptions("folds", output_file="folds/p.csv", grad_cam_dir="heat", embeddings_file="folds/e.npz"),
            paths,
        )
    with np.load("folds/e.npz") as stored:
        assert stored["paths"].tolist() == paths == [row["path"] for row in read_csv("folds/p.csv")]
        for model, embeddings, expected in zip(models, np.split(stored["embeddings"], 2, 1), logits, strict=True):
            kernel, bias = model.weights["tiny/logits/weights"][0, 0], model.weights["tiny/logits/biases"]
            np.testing.assert_allclose(embeddings @ kernel + bias, expected, atol=1e-5)
    assert len(glob.glob("heat/*.png")) == 8


def test_identical_folds_have_the_heat_map_of_one(models):
    save_folds([models[0]] * 2)
    predictor = open_predictor(PredictOptions("folds"))
    maps = [
        grad_cam.compute_heat_maps(x, x.compute_features(PIXELS[:1]), [[0, 1]])
        for x in (predictor, predictor.members[0])
    ]
    assert np.max(maps) == 1
    np.testing.assert_allclose(*maps, atol=1e-5)


def test_unusable_fold_directories_are_refused(models):
    save_folds(models)
    with pytest.raises(UserError, match="folds is a cross-validation directory.*fold0"):
        export_model(checkpoint_path="folds", output_file="timm/model.safetensors")
    shutil.rmtree("folds/fold1")
    with pytest.raises(UserError, match="folds has 1 of its 2 folds"):
        load_model("folds")
    save_checkpoint(replace_card(models[1], class_names=("b", "a")), "folds/fold1")
    with pytest.raises(UserError, match="differ in class_names"):
        load_model("folds")
    save_checkpoint(replace_card(models[1], thresholds=(0.9, 0.1)), "folds/fold1", step=20)
    with pytest.raises(UserError, match="only 1 of the 2 folds in .*folds have thresholds"):
        load_model("folds")
    save_checkpoint(models[0], "folds")
    assert not open_predictor(PredictOptions("folds")).members  # its own checkpoint takes precedence


def test_embeddings_replace_no_other_file_and_need_a_checkpoint(models, paths):
    checkpoint = save_checkpoint(models[0], "run")
    np.savez("mine.npz", values=[1])
    for source, output_file, embeddings_file, message in [
        (checkpoint, "out.csv", "mine.npz", "classify did not write it"),
        (checkpoint, "out.csv", "out.npy", "must end in .npz"),
        (checkpoint, "out.npz", "./out.npz", "are both out.npz"),
        (run_export(checkpoint, "frozen")[0], "out.csv", "out.npz", "is an export"),
    ]:
        with pytest.raises(UserError, match=message):
            classify_images(
                ClassifyOptions(source, output_file=output_file, output_format="csv", embeddings_file=embeddings_file),
                paths,
            )
    assert np.load("mine.npz")["values"] == [1] and not [name for name in os.listdir() if name.startswith("out")]


def test_a_non_square_overlay_keeps_its_aspect(models, paths):
    classify_images(
        ClassifyOptions(save_checkpoint(models[0], "run"), grad_cam_dir="heat", image_size=(16, 28)), paths[:1]
    )
    assert [Image.open(path).size for path in glob.glob("heat/*.png")] == [(224, 128)]
