import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from sklearn.linear_model import Ridge

import densenet_slim
from densenet_slim.checkpoints import loading
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.training import head_fitting
from densenet_slim.training.config import planning
from densenet_slim.training.distribution import Cluster
from densenet_slim.training.trainer import train_model
from densenet_slim.training.variables import create_random_weights
from tests.helpers.data import private_cache  # noqa: F401
from tests.helpers.training import (
    assert_close,
    create_plan,
    fork_script,
    make_images,
    make_options,
    read_metrics,
    read_tensors,
    run_training,
    save_initial_weights,
    wait_for_exit,
)


@pytest.fixture(scope="module")
def initial_weights(color_records, tmp_path_factory):
    plan = create_plan(color_records)
    weights = create_random_weights(plan.variables.shapes, 0)
    save_initial_weights(plan, directory := tmp_path_factory.mktemp("initial"), 1, weights)
    return {"checkpoint_path": str(directory), "checkpoint_exclude_scopes": "logits"}


@pytest.mark.parametrize("seed", range(6))
def test_the_ridge_solver_matches_scikit_learn(seed):
    generator = np.random.default_rng(seed)
    row_count, column_count = generator.integers(2, 30, 2)
    inputs, targets = generator.normal(size=(row_count, column_count)), generator.normal(size=(row_count, 3))
    expected = Ridge(0.3 * row_count, fit_intercept=False).fit(inputs, targets).coef_.T
    np.testing.assert_allclose(head_fitting._Ridge(inputs, targets).solve(0.3), expected, atol=1e-9)


def test_masked_targets_do_not_shrink_a_linear_fit():
    generator = np.random.default_rng(0)
    features = generator.normal(3, 2, (600, 4))
    expected = (features - 3) @ [[0.3], [-0.2], [0.1], [0]] + 0.5
    is_known = generator.random((600, 1)) < 0.5

    def compute_losses(logits):
        return tf.reduce_sum(tf.where(is_known, tf.square(logits - expected.astype(np.float32)), 0), 1)

    targets = np.where(is_known, expected, np.nan)
    kernel, biases, _ = head_fitting.fit_linear_model(features, targets, np.arange(600) % 5, compute_losses)
    assert np.abs(features @ kernel + biases - expected).mean() < 0.1 * expected.std()


@pytest.mark.slow
def test_training_only_the_classifier_takes_no_step_and_reads_no_held_out_image(initial_weights, tmp_path):
    images, heads = tmp_path / "images", []
    make_images(images / "train", (8, 8, 8))
    for seed in (1, 2):
        for split, offset in (("validation", 10), ("test", 20)):
            shutil.rmtree(images / split, ignore_errors=True)
            make_images(images / split, (4, 4, 4), seed=seed + offset)
        flags = initial_weights | {"trainable_scopes": "logits", "validation_fraction": None}
        result = train_model(make_options(images, directory := tmp_path / f"run{seed}", **flags))
        heads.append(read_tensors(directory))
    assert_close(*heads)
    assert (result.step, result.best_step, result.best_metrics["validation_accuracy"]) == (0, 0, 1)
    model = densenet_slim.load_model(directory)
    assert model.predict(sorted(map(str, (images / "test").glob("*/0.PNG")))).labels == ["class0", "class1", "class2"]
    flag_text = (directory / "flags.txt").read_text()
    assert train_model(make_options(images, directory, **flags)) == result
    assert (directory / "flags.txt").read_text() == flag_text
    assert [row["step"] for row in read_metrics(directory)] == [0]


@pytest.mark.slow
@pytest.mark.parametrize("scopes", [None, "logits"])
def test_an_interrupted_run_and_its_replay_give_identical_weights(initial_weights, tmp_path, scopes):
    images = make_images(tmp_path / "images", (8, 8, 8))
    flags = initial_weights | {"trainable_scopes": scopes, "num_epochs": 2, "validation_fraction": 0.2}
    flags |= {"rotation_degrees": 30, "class_balance": True}
    expected = run_training(images, tmp_path / "whole", **flags)
    if scopes:
        assert train_model(make_options(images, tmp_path / "run", on_metrics=lambda row: True, **flags)).step == 0
        for path in (tmp_path / "run").glob("model.ckpt-*"):  # as if it was killed after it had saved best/
            path.unlink()
        (tmp_path / "run" / "checkpoint").unlink()
    else:
        run_training(images, tmp_path / "run", max_number_of_steps=2, **flags)
    assert_close(run_training(images, tmp_path / "run", **flags), expected)
    initial = read_tensors(initial_weights["checkpoint_path"])
    changed = {name for name in initial if name in expected and not np.array_equal(initial[name], expected[name])}
    assert any("/block3/" in name for name in changed) == (scopes is None)
    assert not any("/block1/" in name for name in changed)
    flag_file = tmp_path / "run" / "flags.txt"
    wait_for_exit(fork_script("train_image_classifier.py", flagfile=flag_file, train_dir=tmp_path / "replay"))
    assert_close(read_tensors(tmp_path / "replay"), expected)
    unseen = make_images(tmp_path / "unseen", (2, 2, 2), seed=1)
    densenet_slim.evaluate_model(checkpoint_path=tmp_path / "whole", dataset_dir=unseen, eval_dir=tmp_path / "eval")
    assert "Augmented training images" in (tmp_path / "eval" / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"trainable_scopes": "logits"}, {"class_balance": True}])
def test_a_run_that_was_stored_without_a_variant_resumes_with_adam(initial_weights, color_records, tmp_path, changes):
    flags = initial_weights | {"num_epochs": 1} | changes
    expected = run_training(color_records, tmp_path / "whole", optimizer="adam", **flags)
    run_training(color_records, tmp_path / "run", optimizer="adam", max_number_of_steps=2, **flags)
    card = json.loads((path := tmp_path / "run" / "model.ckpt-2.json").read_text())
    for name in ("variant", "frozen_fraction"):
        del card["run"]["settings"]["recipe"][name]
    path.write_text(json.dumps(card))
    assert_close(run_training(color_records, tmp_path / "run", **flags), expected)
    assert not list(tmp_path.rglob("augmented_examples.jpg"))
    assert "--optimizer=adam" in (tmp_path / "run" / "flags.txt").read_text()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("short", "muon", 0.5)),
        ({"checkpoint_exclude_scopes": None}, ("short", "muon", 0.5)),
        ({"optimizer": "muon", "learning_rate": 0.01}, ("short", "muon", 0.5)),
        ({"max_number_of_steps": 401}, ("short", "muon", 0.25)),
        ({"max_number_of_steps": 2001}, ("short", "muon", 0)),
        ({"trainable_scopes": "logits"}, ("fitted_head", "adam", 0)),
        ({"trainable_scopes": "logits", "checkpoint_exclude_scopes": None}, (None, "adam", 0)),
        ({"trainable_scopes": "logits", "learning_rate": 1e-3}, (None, "adam", 0)),
        ({"optimizer": "adam"}, (None, "adam", 0)),
        ({"learning_rate": 1e-4}, (None, "adam", 0)),
        ({"checkpoint_exclude_scopes": "block1,logits"}, (None, "adam", 0)),
    ],
)
def test_the_flags_select_the_variant_of_the_recipe(initial_weights, color_records, flags, expected):
    options = make_options(color_records, "unused", recipe="finetune", **initial_weights | flags)
    source = loading.load_weights(options.checkpoint_path, LoadOptions())
    recipe = planning.create_plan(options, Cluster(), source, None).recipe
    assert (recipe.variant, recipe.optimizer, recipe.frozen_fraction) == expected


@pytest.mark.parametrize(
    ("scopes", "has_frozen_variables"),
    [(None, True), (" , ", True), (".*", False), ("conv1,block,transition,last_batch_norm_relu,logits", False)],
)
def test_scopes_that_match_every_variable_freeze_none(initial_weights, color_records, scopes, has_frozen_variables):
    options = make_options(color_records, "unused", recipe="finetune", trainable_scopes=scopes, **initial_weights)
    plan = planning.create_plan(options, Cluster(), loading.load_weights(options.checkpoint_path, LoadOptions()), None)
    assert plan.recipe.optimizer == "muon"
    assert bool(plan.frozen_names) == has_frozen_variables
