"""Regression: its metrics against scikit-learn and the bootstrap, and one model through every command."""

import json
import pathlib

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics

import densenet_slim
from densenet_slim import UserError, tasks
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.inference import runtimes
from densenet_slim.nets import functional
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.tasks.scoring.statistics import Units
from densenet_slim.transforms.transform import Transform
from tests.helpers import exposure
from tests.helpers.evaluation import (
    compute_reference_logits,
    make_card,
    make_image,
    make_model,
    make_random_values,
    read_csv,
    save_checkpoint,
    save_image,
)
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.export import FILES, require_format
from tests.helpers.layouts import write_lines

REFERENCES = {
    "mean_absolute_error": metrics.mean_absolute_error,
    "root_mean_squared_error": metrics.root_mean_squared_error,
    "r2": metrics.r2_score,
}
NAMES, SCALES = ("age", "mass"), ((50.0, 20.0), (-0.003, 0.0001))
MEANS, DEVIATIONS = np.array(SCALES).T
IMAGES = np.array([make_image(seed) for seed in range(12)])
FLAGS = {"model_name": "densenet_7_2", "batch_size": 8, "progressive_resizing": False, "label_mode": "regression"}


def write_table(targets, images=IMAGES):
    """Writes the manifest of `targets` [N, 1 or 2], with two images of each patient."""
    rows = [["path", *NAMES[: targets.shape[1]], "split", "group"]]
    for index, (image, values) in enumerate(zip(images, targets.tolist(), strict=True)):
        path = save_image(pathlib.Path(f"images/{index:02}.png"), image)
        rows.append([path, *("" if np.isnan(x) else str(x) for x in values), "train", str(index // 2)])
    return write_lines(pathlib.Path("labels.csv"), *map(",".join, rows))


def make_targets(random, count):
    targets = (MEANS + DEVIATIONS * random.normal(size=(count, 2))).astype(np.float32)
    targets[1::5, 0] = targets[2::5, 1] = np.nan
    return targets


def compute_reference_metrics(truth, predicted):
    """Returns each metric of each target, without the masked labels."""
    pairs = [(x[~np.isnan(x)], y[~np.isnan(x)]) for x, y in zip(truth.T, predicted.T, strict=True)]
    return {name: [function(*pair) for pair in pairs] for name, function in REFERENCES.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A checkpoint, and its values for IMAGES from the unfolded network."""
    model = make_model(NAMES, label_mode="regression", target_scales=SCALES)
    values = MEANS + DEVIATIONS * compute_reference_logits(model, IMAGES)
    return save_checkpoint(model, tmp_path_factory.mktemp("run")), values


def assert_values(actual, expected):
    np.testing.assert_allclose(actual / DEVIATIONS, expected / DEVIATIONS, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_scikit_learns_and_intervals_match_a_bootstrap_of_groups(seed):
    random, task = np.random.default_rng(seed), tasks.create_task(NAMES, "regression", target_scales=SCALES)
    truth = make_targets(random, 200).repeat(2, 0)
    logits = np.nan_to_num(task.invert_outputs(truth)) + random.normal(0, 0.6, (200, 2)).repeat(2, 0).astype("f4")
    predicted = MEANS + DEVIATIONS * logits
    headline, rows = task.collect_scores(truth, [logits]).estimate_metrics(Units(np.arange(400) // 2 + 1))
    for name, expected in compute_reference_metrics(truth, predicted).items():
        assert [row[name] for row in rows] == pytest.approx(expected, rel=1e-4)
        assert headline[name].value == pytest.approx(np.mean(expected), rel=1e-4)
    samples = 2 * random.integers(200, size=(1000, 200))
    errors = (predicted - truth)[samples, 0]
    squares = np.nanmean(errors**2, 1)
    bootstrap = np.nanmean(np.abs(errors), 1), squares**0.5, 1 - squares / np.nanvar(truth[samples, 0], 1)
    for name, values in zip(REFERENCES, bootstrap, strict=True):
        expected = np.quantile(values, [0.025, 0.975])
        assert rows[0]["confidence_intervals"][name] == pytest.approx(expected, abs=0.15 * np.ptp(expected))


def test_the_loss_is_hubers_on_standardized_targets_and_a_blank_gives_no_gradient():
    random, task = np.random.default_rng(0), tasks.create_task(NAMES, "regression", target_scales=SCALES)
    truth, logits = make_targets(random, 10), tf.constant(random.normal(size=(10, 2)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = tf.reduce_sum(task.compute_losses(logits, tf.constant(truth)))
    errors = np.nan_to_num(logits.numpy() - (truth - MEANS) / DEVIATIONS)
    np.testing.assert_allclose(tape.gradient(loss, logits), (errors / 0.5).clip(-1, 1) / 2, atol=1e-4)


@pytest.mark.parametrize("format", FILES)
def test_an_export_gives_values_in_the_labels_units(model, format):
    require_format(format)
    densenet_slim.export_model(checkpoint_path=model[0], output_file=FILES[format], format=format)
    _, predictions = runtimes.load_export(FILES[format], format).run_batch(IMAGES.astype(np.float32))
    assert_values(predictions, model[1])
    assert_values(densenet_slim.load_model(FILES[format]).predict(IMAGES).values, model[1])


def test_safetensors_keep_the_labels_units():
    spec, random = DenseNetSpec("net", (1, 1), 4, 8), np.random.default_rng(0)
    shapes = functional.describe_network(spec, len(NAMES), 16, 3)[0]
    weights = {name: make_random_values(name, shape, random) for name, shape in shapes.items()}
    card = make_card(spec, Transform(16, crop_fraction=1), NAMES, label_mode="regression", target_scales=SCALES)
    model = LoadedCheckpoint(card, weights, "synthetic")
    densenet_slim.export_model(checkpoint_path=save_checkpoint(model, "run"), output_file="weights/model.safetensors")
    expected = MEANS + DEVIATIONS * compute_reference_logits(model, IMAGES)
    assert_values(densenet_slim.load_model("weights").predict(IMAGES).values, expected)
    config = json.loads(pathlib.Path("weights/config.json").read_text())
    np.testing.assert_allclose([config["output_shift"], config["output_scale"]], [MEANS, DEVIATIONS], rtol=1e-6)


@pytest.mark.slow
def test_eval_and_compare_score_the_unmasked_targets(model):
    table = write_table(truth := make_targets(np.random.default_rng(0), 12))
    result = densenet_slim.evaluate_model(checkpoint_path=model[0], dataset_dir=table, eval_dir="first")
    for name, expected in compute_reference_metrics(truth, model[1]).items():
        assert [row[name] for row in result.metrics["classes"]] == pytest.approx(expected, rel=1e-3)
    assert result.metrics["groups"]["count"] == 6 and "no better than a constant" in result.metrics["warnings"][0]
    rows = sorted(read_csv("first/scores.csv"), key=lambda row: row["path"])
    assert_values(np.array([[float(row[f"value:{name}"]) for name in NAMES] for row in rows]), model[1])
    report = pathlib.Path("first/report.html").read_text()
    assert all(title in report for title in ("Predicted against true", "Bland-Altman", "Worst errors", "R²"))

    other = make_model(NAMES, label_mode="regression", target_scales=((60.0, 20.0), SCALES[1]))
    flags = {"checkpoint_path": save_checkpoint(other, "other"), "eval_dir": "second", "report": False}
    second = densenet_slim.evaluate_model(dataset_dir=table, **flags)
    differences = densenet_slim.compare_runs(paths=["first", "second"]).runs[1]["differences"]
    for name in REFERENCES:
        assert differences[name]["difference"] == pytest.approx(second.metrics[name] - result.metrics[name])
    assert "RMSE" in pathlib.Path("comparison/comparison.html").read_text()


def test_classify_lists_every_target_and_draws_its_map(model):
    from densenet_slim.cli import classify

    path = save_image(pathlib.Path("images/0.png"), IMAGES[0])
    classify.main(classify.Options(checkpoint_path=model[0], output_file="values.csv", grad_cam_dir="maps"), path)
    rows = read_csv("values.csv")
    assert tuple(row["label"] for row in rows) == NAMES
    assert_values(np.array([float(row["value"]) for row in rows]), model[1][0])
    assert len([x for x in pathlib.Path("maps").rglob("*") if x.suffix in (".png", ".jpg")]) == 2


def test_audit_says_that_it_skips_the_label_check(model):
    table = write_table(make_targets(np.random.default_rng(0), 12))
    result = densenet_slim.audit_dataset(dataset_dir=table, checkpoint_path=model[0], label_mode="regression")
    assert not result.label_errors and "regression" in " ".join(result.notes)
    assert [list(row.values())[1:] for row in read_csv(f"{result.audit_dir}/manifest.csv")][1][0] == ""


@pytest.mark.slow
def test_training_learns_targets_of_any_scale_despite_blanks():
    random = np.random.default_rng(0)
    colors = random.integers(0, 256, (64, 1, 1, 3), np.uint8)
    truth = MEANS + DEVIATIONS * (colors[:, 0, 0, :2] - 127.5) / 74
    truth[1::5, 0] = truth[2::5, 1] = np.nan
    flags = FLAGS | {"dataset_dir": write_table(truth, colors.repeat(8, 1).repeat(8, 2)), "batch_size": 32}
    densenet_slim.train_model(train_dir="run", max_number_of_steps=80, validation_fraction=0, augment=False, **flags)
    predicted = densenet_slim.load_model("run").predict(colors.repeat(8, 1).repeat(8, 2)).values
    assert min(compute_reference_metrics(truth, predicted)["r2"]) > 0.7


def test_folds_of_one_target_predict_in_its_units(monkeypatch):
    exposure.skip_tracing(monkeypatch)
    table = write_table(truth := np.arange(12.0)[:, None] ** 2 + 1000, IMAGES[:, :8, :8])
    result = densenet_slim.train_model(dataset_dir=table, train_dir="run", num_folds=2, max_number_of_steps=1, **FLAGS)
    rows = sorted(read_csv(result.cross_validation.predictions_path), key=lambda row: row["path"])
    values = [densenet_slim.load_model(f"run/fold{fold}").predict(IMAGES[:, :8, :8]).values for fold in (0, 1)]
    out_of_fold = np.array([values[int(row["fold"])][index] for index, row in enumerate(rows)])
    assert [float(row["value:age"]) for row in rows] == pytest.approx(out_of_fold[:, 0], abs=0.01)
    assert densenet_slim.load_model("run").predict(IMAGES[:, :8, :8]).values == pytest.approx(np.mean(values, 0))
    scores = densenet_slim.evaluate_model(checkpoint_path="run", dataset_dir=table, report=False).metrics
    assert scores["mean_absolute_error"] == pytest.approx(np.abs(out_of_fold - truth).mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("cells", "flags", "message"),
    [
        (["1", "2", "tall", "4"], {}, "line 4: 'age' is 'tall', not a number"),
        (['"1,200"', '"2,500"', "3", "4"], {}, "could mark thousands or decimals"),
        (["5"] * 4, {}, "at least two different values"),
        (["1", "2", "3", "4"], {"class_balance": True}, "--class_balance does not apply"),
    ],
)
def test_invalid_targets_and_flags_are_named(cells, flags, message):
    paths = [save_image(pathlib.Path(f"{index}.png"), IMAGES[index]) for index in range(4)]
    table = write_lines(pathlib.Path("labels.csv"), "path,age", *map(",".join, zip(paths, cells, strict=True)))
    with pytest.raises(UserError, match=message):
        densenet_slim.train_model(dataset_dir=table, train_dir="run", **FLAGS, **flags)
