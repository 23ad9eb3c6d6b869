import logging
import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.checkpoints import class_mapping, loading, storage
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.nets import functional
from densenet_slim.nets.specs import get_spec
from densenet_slim.training import step, trainer, variables
from densenet_slim.training.config import scopes
from densenet_slim.training.distribution import Cluster
from densenet_slim.training.inputs import input_pipeline
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError
from tests.helpers.data import (  # noqa: F401
    encode_image,
    make_noise,
    make_slim_example,
    private_cache,
    run_convert,
    write_file,
    write_records,
)
from tests.helpers.evaluation import make_card
from tests.helpers.training import (
    TINY,
    assert_close,
    create_plan,
    make_images,
    make_options,
    read_card,
    read_metrics,
    read_tensors,
    run_training,
)


@pytest.fixture(scope="module")
def pretrained_dir(color_records, tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    run_training(color_records, directory, num_epochs=6)
    return str(directory)


@pytest.mark.slow
def test_a_head_of_another_size_is_reset_and_the_rest_stays_frozen(pretrained_dir, tmp_path, caplog):
    images = make_images(tmp_path / "images", (20, 20, 20, 20))
    with caplog.at_level(logging.INFO, "absl"):
        after = run_training(
            images, tmp_path / "run", checkpoint_path=pretrained_dir, trainable_scopes="logits", num_epochs=2
        )
    assert "Reinitializing the classifier: the checkpoint's 3 classes are not the data's 4" in caplog.text
    assert "Recipe: finetune" in caplog.text
    before = read_tensors(pretrained_dir)
    body = [name for name in after if name.startswith(TINY) and "logits" not in name]
    assert body and all(after[name].tobytes() == before[name].tobytes() for name in body)
    assert after[f"{TINY}/logits/weights"].shape[-1] == 4 and after[f"{TINY}/logits/weights"].any()


def test_frozen_layers_cost_no_backward_pass(pretrained_dir, color_records, tmp_path):
    train_options = make_options(
        color_records, tmp_path, checkpoint_path=pretrained_dir, trainable_scopes="block3,last_batch,logits", xla=True
    )
    loop = trainer.create_loop(train_options, Cluster(), str(tmp_path))
    pipeline = input_pipeline.InputPipeline(loop.plan.train, loop.plan.card.transform, loop.plan.augmentation, 16, 8, 0)
    batch = next(iter(pipeline.create_dataset(0, tf.distribute.InputContext())))
    graph = (
        tf.function(lambda: step._compute_gradients(loop.plan, loop.state, pipeline, batch, 0), autograph=False)
        .get_concrete_function()
        .graph
    )
    backward = [op.name for op in graph.get_operations() if "Backprop" in op.type]
    assert backward and all("block3" in name or "logits" in name for name in backward)


def test_part_of_a_block_can_be_trained(pretrained_dir, color_records, tmp_path):
    after = run_training(
        color_records, tmp_path, checkpoint_path=pretrained_dir, trainable_scopes="block2/layer1/x2", num_epochs=1
    )
    before = loading.load_weights(pretrained_dir, LoadOptions()).weights
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed == {name for name in before if "block2/layer1/x2" in name} and len(changed) == 5


def test_ignore_missing_vars_initializes_what_the_checkpoint_lacks(pretrained_dir, color_records, tmp_path):
    source, missing = loading.load_weights(pretrained_dir, LoadOptions()), f"{TINY}/conv1/weights"
    partial = {name: value for name, value in source.weights.items() if name != missing}
    prefix = storage.write_checkpoint(str(tmp_path / "partial"), 0, partial, source.card, 1)
    shutil.copy(next(pathlib.Path(pretrained_dir).glob("training-set-*")), tmp_path / "partial")
    with pytest.raises(UserError, match=f"lacks {missing}; --ignore_missing_vars"):
        run_training(color_records, tmp_path / "run", checkpoint_path=prefix)
    settings = make_options(color_records, tmp_path / "run", checkpoint_path=prefix, ignore_missing_vars=True)
    loop = trainer.create_loop(settings, Cluster(), settings.train_dir)
    actual = loop.state.to_tensors(Cluster().strategy)
    random_kernel = variables.create_random_weights(loop.plan.variables.shapes, 0)[missing]
    assert_close({name: actual[name] for name in source.weights}, partial | {missing: random_kernel})


def test_scopes():
    names = list(functional.describe_network(get_spec("densenet121"), 5, 32, 3)[0])
    assert scopes.select_excluded_variables(names, " densenet121/logits, ") == set(names[-2:])
    assert (
        len(scopes.select_excluded_variables(names, "densenet121/dense_block3/conv_block1")) == 11 * 10
    )  # a prefix, as in slim
    assert set(names) - scopes.select_frozen_variables(names, "densenet121/final_block,Logits") == set(names[-6:])
    with pytest.raises(UserError, match="'InceptionV3/Logits' matches no variable"):
        scopes.select_excluded_variables(names, "InceptionV3/Logits")
    with pytest.raises(UserError, match="not a regular expression"):
        scopes.select_frozen_variables(names, "block[")


def test_a_new_head_must_be_trained(pretrained_dir, tmp_path):
    with pytest.raises(UserError, match="logits/weights is neither restored nor trained"):
        run_training(
            make_images(tmp_path / "images", (5, 5, 5, 5)),
            tmp_path / "run",
            checkpoint_path=pretrained_dir,
            trainable_scopes="block3",
        )


@pytest.mark.slow
def test_gray_images_train_on_color_weights(pretrained_dir, tmp_path):
    for index in range(40):
        write_file(
            tmp_path / "images" / "ab"[index % 2] / f"{index}.png",
            encode_image(make_noise(index, (16, 16, 1)) // (1 + index % 2 * 3)),
        )
    actual = run_training(
        tmp_path / "images", tmp_path / "run", checkpoint_path=pretrained_dir, validation_fraction=None
    )
    assert read_card(tmp_path / "run").transform.channels == 1 and actual[f"{TINY}/conv1/weights"].shape[2] == 3
    assert read_metrics(tmp_path / "run")[-1]["validation_accuracy"] == 1


def test_slims_1001_classes_align_with_1000_class_weights(tmp_path):
    spec, transform = get_spec(TINY), Transform(8)
    weights = variables.create_random_weights(functional.describe_network(spec, 1000, 8, 3)[0], 5)
    storage.write_checkpoint(
        str(tmp_path / "weights"),
        0,
        weights,
        make_card(spec, transform, class_mapping.get_default_class_names(1000)),
        1,
    )
    write_records(
        tmp_path / "train-00000-of-00001", [make_slim_example(encode_image(make_noise(n)), n) for n in (1, 2, 1000)]
    )
    train_options = make_options(
        tmp_path, tmp_path / "run", dataset_name="imagenet", checkpoint_path=str(tmp_path / "weights")
    )
    loop = trainer.create_loop(train_options, Cluster(), str(tmp_path / "run"))
    assert loop.plan.train.labels.tolist() == [0, 1, 999]
    head = f"{TINY}/logits/weights"
    np.testing.assert_array_equal(loop.state.to_tensors(Cluster().strategy)[head], weights[head])


@pytest.mark.slow
def test_early_stopping_ends_the_run_and_the_directory_then_means_its_best(tmp_path):
    for index in range(60):  # nothing to learn
        write_file(tmp_path / "images" / "abc"[index % 3] / f"{index}.png", encode_image(make_noise(index)))
    directory = tmp_path / "run"
    settings = {"num_epochs": 40, "early_stopping_patience": 2, "validation_fraction": None}
    last = run_training(tmp_path / "images", directory, **settings)["global_step"]
    scored = [row for row in read_metrics(directory) if "validation_loss" in row]
    best = max(scored, key=lambda row: (row["validation_accuracy"], -row["validation_loss"]))
    assert best is scored[-3] and last == scored[-1]["step"] < 200
    assert loading.load_checkpoint(str(directory), LoadOptions()).step == best["step"]
    assert run_training(tmp_path / "images", directory, **settings)["global_step"] == last


@pytest.mark.slow
def test_multi_label_training_fits_thresholds_on_validation(tmp_path):
    random, lines = np.random.default_rng(0), ["path,red,green,never"]
    for index in range(120):
        red, green = random.integers(2, size=2)
        write_file(
            tmp_path / f"{index}.png", encode_image(make_noise(index) // 2 + np.uint8([100 * red, 100 * green, 0]))
        )
        lines.append(f"{index}.png,{red},{green if index % 5 else ''},0")
    write_file(tmp_path / "labels.csv", "\n".join(lines).encode())
    data = run_convert(tmp_path / "labels.csv", tmp_path / "records", fraction=0.4)
    run_training(data, tmp_path / "run", num_epochs=10, validation_fraction=None, class_balance=True)
    assert read_metrics(tmp_path / "run")[-1]["validation_auroc"] > 0.95
    saved = read_card(tmp_path / "run")
    thresholds = dict(zip(saved.class_names, saved.task.thresholds, strict=True))
    assert (saved.task.name == "multi") and thresholds["never"] == 0.5 != thresholds["red"]


@pytest.mark.slow
def test_progressive_resizing_is_not_cut_short_by_early_stopping(color_records, tmp_path):
    settings = {"max_number_of_steps": 300, "train_image_size": 32, "validation_fraction": 0.1}
    assert run_training(color_records, tmp_path, early_stopping_patience=1, **settings)["global_step"] > 210
    assert create_plan(color_records, **settings).resizing_stages == [(16, 105), (24, 210)]


@pytest.mark.slow
def test_an_epoch_that_ends_in_the_middle_of_a_step_is_validated(tmp_path):
    make_images(tmp_path / "images/train", (20, 20, 20))  # seven and a half steps
    make_images(tmp_path / "images/val", (2, 2, 2), seed=1)
    run_training(tmp_path / "images", tmp_path / "run", num_epochs=4, validation_fraction=None)
    assert [row["step"] for row in read_metrics(tmp_path / "run") if "validation_loss" in row] == [7, 15, 22, 30]
