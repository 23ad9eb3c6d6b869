"""A run is what its model card says, and writes only its own files."""

import json
import logging
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.checkpoints import loading
from densenet_slim.checkpoints.importers.slim_weights import convert_pudae_name
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.nets import functional
from densenet_slim.nets.specs import get_spec
from densenet_slim.training import memory, trainer
from densenet_slim.training.config import scopes
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.distribution import Cluster
from densenet_slim.utils.errors import UserError
from tests.helpers.data import private_cache  # noqa: F401
from tests.helpers.training import (
    TINY,
    create_plan,
    make_images,
    make_options,
    read_card,
    read_metrics,
    read_tensors,
    run_training,
)


def create_loop(options):
    return trainer.create_loop(options, Cluster(), options.train_dir)


@pytest.fixture(scope="module")
def fast_dir(color_records, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fast")
    run_training(color_records, directory, num_epochs=1)
    return directory


@pytest.fixture(scope="module")
def slim_dir(color_records, tmp_path_factory):
    directory = tmp_path_factory.mktemp("slim")
    run_training(color_records, directory, recipe="slim", max_number_of_steps=2, train_image_size=16)
    return directory


@pytest.fixture
def cardless_dir(slim_dir, tmp_path):
    """`slim_dir` as slim's Saver writes it."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tensors = {name: x for name, x in read_tensors(slim_dir).items() if name.startswith((TINY, "global"))}
        variables = {name: tf.Variable(value) for name, value in tensors.items()}
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver(variables).save(
            session, str(tmp_path / "cardless/model.ckpt"), 2, write_meta_graph=False
        )
    return tmp_path / "cardless"


CHANGES = {"seed": 1, "learning_rate": 0.5, "augment": False, "trainable_scopes": "logits"}
CHANGES |= {"moving_average_decay": 0.9, "class_balance": True, "label_smoothing": 0.3, "mixup": True}


@pytest.mark.slow
def test_resuming_names_every_changed_setting(color_records, fast_dir):
    options = make_options(color_records, fast_dir, num_epochs=1, recipe="fast", checkpoint_path="w.h5", **CHANGES)
    with pytest.raises(UserError) as error:
        create_loop(options)
    assert all(f"its --{name} is" in str(error.value) for name in [*CHANGES, "checkpoint_path"])


def test_a_longer_run_may_derive_another_learning_rate(color_records, fast_dir):
    loop = create_loop(make_options(color_records, fast_dir, num_epochs=500, batch_size=4, accumulation_steps=2))
    assert (
        loop.step == 6
        and loop.plan.recipe.learning_rate < read_card(fast_dir).run["settings"]["recipe"]["learning_rate"]
    )


def test_slim_accepts_and_logs_changes(color_records, slim_dir, caplog):
    with caplog.at_level(logging.INFO, "absl"):
        create_loop(make_options(color_records, slim_dir, batch_size=4, **CHANGES))
    assert all(f"Changing --{name} from" in caplog.text for name in CHANGES)
    with pytest.raises(UserError, match="its --optimizer is rmsprop, and this command's is adam"):
        create_loop(make_options(color_records, slim_dir, optimizer="adam"))


@pytest.mark.slow
def test_an_early_stopped_run_says_why_or_continues(color_records, tmp_path, caplog):
    flags = {"recipe": "paper", "learning_rate": 0, "validation_fraction": 0.2, "batch_size": 16}
    flags |= {"trainable_scopes": "logits"}
    run_training(color_records, tmp_path, num_epochs=20, early_stopping_patience=1, **flags)
    caplog.clear()
    with caplog.at_level(logging.INFO, "absl"):
        last = run_training(color_records, tmp_path, num_epochs=40, early_stopping_patience=1, **flags)
    assert last["global_step"] == 10 and "raise or omit --early_stopping_patience" in caplog.text
    assert run_training(color_records, tmp_path, num_epochs=40, early_stopping_patience=3, **flags)["global_step"] == 20


def test_only_a_command_that_slim_could_run_gets_slims_recipe(color_records, fast_dir, slim_dir, tmp_path):
    def get_recipe(data=color_records, overrides=None, **flags):
        overrides = overrides or {"learning_rate": 3e-4}
        recipe = create_loop(
            TrainOptions(train_dir=str(tmp_path / "run"), dataset_dir=str(data), model_name=TINY, **overrides, **flags)
        ).plan.recipe
        assert recipe.learning_rate == overrides.get("learning_rate", recipe.learning_rate)
        return recipe

    images = make_images(tmp_path / "images", (3, 3, 3))
    assert get_recipe().name == get_recipe(checkpoint_path=str(slim_dir)).name == "slim"
    assert get_recipe(checkpoint_path=str(fast_dir)).name == "finetune"
    assert get_recipe(images, checkpoint_path=str(slim_dir)).name == "finetune"
    assert get_recipe(overrides={"learning_rate": 0.1, "num_epochs": 2}).name == "fast"
    for flags in ({"seed": 1}, {"max_checkpoints": 10}, {"precision": "float32"}, {"memory_efficient": True}):
        assert get_recipe(**flags).name == "slim"
    assert get_recipe(overrides={"label_smoothing": 0.1}).name == "fast"
    assert get_recipe(images, {"optimizer": "adam"}).learning_rate == 3e-3


def test_slims_directory_keeps_its_optimizer_and_its_checkpoints(color_records, cardless_dir):
    with pytest.raises(UserError, match="its --optimizer is rmsprop, and this command's is muon"):
        create_loop(make_options(color_records, cardless_dir, recipe="fast"))
    before = {name for name in read_tensors(cardless_dir) if "RMSProp" in name}
    after = run_training(color_records, cardless_dir, max_number_of_steps=5, max_checkpoints=2, save_interval_secs=1e-9)
    assert before and before <= after.keys() and after["global_step"] == 5
    assert sorted(path.stem for path in cardless_dir.glob("*.index")) == [f"model.ckpt-{step}" for step in (2, 4, 5)]


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoint", "best"])
def test_a_new_run_replaces_no_foreign_file(color_records, tmp_path, name):
    contents = json.dumps({"step": 3, "accuracy": 1}) + "\n"
    (tmp_path / name).write_text(contents)
    with pytest.raises(UserError, match=f"{name} exists, and train did not write it"):
        run_training(color_records, tmp_path, max_number_of_steps=1)
    assert (tmp_path / name).read_text() == contents


def test_the_train_dir_overlaps_no_input(color_records, fast_dir, tmp_path):
    images = make_images(tmp_path / "images", (3, 3))
    with pytest.raises(UserError, match="is inside the input"):
        run_training(images, images / "run", max_number_of_steps=1)
    assert not (images / "run").exists()
    best = shutil.copytree(fast_dir, tmp_path / "run/best")
    with pytest.raises(UserError, match="would replace its input"):
        run_training(color_records, tmp_path / "run", checkpoint_path=str(best))


def test_pudaes_scopes():
    names = list(functional.describe_network(get_spec("densenet121"), 5, 32, 3)[0])
    assert scopes.select_excluded_variables(names, "global_step,densenet121/logits") == set(names[-2:])
    for scope, prefix in (("dense_block", "block"), ("transition_block", "transition"), ("BatchNorm", "conv1/Batch")):
        expected = {name for name in names if name.startswith(f"densenet121/{prefix}")}
        assert scopes.select_excluded_variables(names, f"densenet121/{scope}") == expected
        assert set(names) - scopes.select_frozen_variables(names, scope) == expected
    assert [convert_pudae_name(scopes.convert_to_pudae_name(name)) for name in names] == names


def test_a_path_with_glob_characters(color_records, fast_dir, tmp_path):
    directory = shutil.copytree(fast_dir, tmp_path / "run[1]")
    assert trainer.train_model(make_options(color_records, directory, num_epochs=2)).step == 12
    assert loading.load_checkpoint(str(directory), LoadOptions()).step == 12


def test_remote_metrics_are_uploaded_only_with_checkpoints(color_records, tmp_path, monkeypatch):
    uploaded_bytes = []

    class ObjectStoreFile(tf.io.gfile.GFile):
        """Counts an append as an upload of the whole file."""

        def close(self):
            super().close()
            if self.name.endswith("metrics.jsonl") and self.mode == "a":
                uploaded_bytes.append(tf.io.gfile.stat(self.name).length)

    monkeypatch.setattr(tf.io.gfile, "GFile", ObjectStoreFile)
    trainer.train_model(make_options(color_records, f"file://{tmp_path}", max_number_of_steps=20, log_every_n_steps=1))
    assert uploaded_bytes == [(tmp_path / "metrics.jsonl").stat().st_size]
    assert [row["step"] for row in read_metrics(tmp_path)] == list(range(1, 21))


def test_the_memory_check_works_without_sysconf(color_records, monkeypatch):
    plan = create_plan(color_records, batch_size=100_000, train_image_size=1024)
    monkeypatch.delattr(os, "sysconf")  # as on Windows
    with pytest.raises(UserError, match="out of memory"):
        memory.check_memory(plan)


@pytest.mark.parametrize(("side", "expected"), [(96, 96), (200, 128)])
def test_a_small_network_trains_at_the_images_size(tmp_path, side, expected):
    assert create_plan(make_images(tmp_path, (2, 2), side)).card.transform.size == expected


def test_momentum_is_rmsprops_momentum_as_in_pudaes_trainer(color_records):
    flags = {"recipe": "slim", "momentum": 0.5}
    momenta = [
        create_plan(color_records, **flags, **extra).recipe.rmsprop_momentum
        for extra in ({}, {"rmsprop_momentum": 0.9})
    ]
    np.testing.assert_equal(momenta, [0.5, 0.9])
    assert create_plan(color_records, preprocessing_name="lenet").card.transform.mean == (128,) * 3
