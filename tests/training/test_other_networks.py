"""Networks that a user adds to nets_factory."""

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

from densenet_slim.checkpoints import loading
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.nets import nets_factory
from densenet_slim.training.config import planning
from densenet_slim.training.distribution import Cluster
from densenet_slim.training.inputs import input_pipeline
from densenet_slim.utils.errors import UserError
from tests.helpers import networks
from tests.helpers.training import (
    assert_close,
    make_images,
    make_options,
    read_card,
    read_metrics,
    read_tensors,
    run_training,
)

tf1 = tf.compat.v1
CONVNET = {"model_name": networks.NAME}
PLAIN = {"model_name": "plainnet"}


def plainnet(images, num_classes, is_training):
    """No normalization or root scope, a fixed input size, a scalar, a constant and an auxiliary head in training."""
    gain = tf1.get_variable("gain", [], initializer=tf1.constant_initializer(0.5))
    offset = tf1.get_variable("offset", [3], initializer=tf1.constant_initializer(0.25), trainable=False)
    net = slim.conv2d(images * gain + offset, 4, 3, 2, scope="stem")
    net = tf.reshape(net, [-1, net.shape[1:].num_elements()])
    end_points = {"AuxLogits": slim.fully_connected(net, num_classes, None, scope="aux")} if is_training else {}
    return slim.fully_connected(
        slim.fully_connected(net, 8, scope="hidden"), num_classes, None, scope="Logits"
    ), end_points


def plainnet_arg_scope(weight_decay):
    with slim.arg_scope(
        [slim.fully_connected], weights_regularizer=slim.l1_l2_regularizer(0.01, weight_decay)
    ) as scope:
        return scope


plainnet.default_image_size = 8


@pytest.fixture(autouse=True)
def register_plainnet(monkeypatch):
    monkeypatch.setitem(nets_factory.networks_map, "plainnet", plainnet)
    monkeypatch.setitem(nets_factory.arg_scopes_map, "plainnet", plainnet_arg_scope)


@pytest.fixture(scope="module")
def convnet_dir(color_records, tmp_path_factory):
    train_dir = tmp_path_factory.mktemp("convnet")
    run_training(color_records, train_dir, num_epochs=25, validation_fraction=0.25, validate_every_epochs=25, **CONVNET)
    return train_dir


@pytest.mark.slow
def test_the_default_recipe_trains_a_convnet_with_adam(convnet_dir):
    assert read_metrics(convnet_dir)[-1]["validation_accuracy"] == 1
    assert read_card(convnet_dir).run["settings"]["recipe"]["optimizer"] == "adam"
    weights = loading.load_checkpoint(str(convnet_dir), LoadOptions()).weights
    assert len(weights) == 11 and "ConvNet/conv2/depthwise_weights" in weights
    assert weights["ConvNet/conv1/BatchNorm/moving_mean"].any()


@pytest.mark.slow
def test_the_seed_determines_initial_values_and_dropout(color_records, tmp_path):
    first, second, other = (
        run_training(color_records, tmp_path / str(index), max_number_of_steps=3, seed=seed, **CONVNET)
        for index, seed in enumerate((0, 0, 1))
    )
    assert_close(first, second)
    assert np.abs(first["ConvNet/fc3/weights"] - other["ConvNet/fc3/weights"]).max() > 0.1


def test_fine_tuning_replaces_the_head_and_obeys_scopes(convnet_dir, tmp_path):
    images = make_images(tmp_path / "images", (12, 12, 12, 12))
    settings = {"checkpoint_path": str(convnet_dir), "trainable_scopes": "conv2,ConvNet/fc3", "num_epochs": 1}
    after, before = run_training(images, tmp_path / "run", model_name=None, **settings), read_tensors(convnet_dir)
    names = loading.load_weights(str(convnet_dir), LoadOptions()).weights
    assert after["ConvNet/fc3/weights"].shape == (16, 4)
    assert all(np.array_equal(after[name], before[name]) == ("conv1" in name) for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"recipe": "fast"}, {"recipe": "paper", "xla": True}], ids=str)
def test_a_resumed_run_equals_an_uninterrupted_one(color_records, tmp_path, settings):
    settings = settings | PLAIN | {"num_epochs": 1, "moving_average_decay": 0.9, "validation_fraction": 0.1}
    run_training(color_records, tmp_path / "resumed", max_number_of_steps=2, **settings)
    actual = run_training(color_records, tmp_path / "resumed", **settings)
    assert_close(actual, run_training(color_records, tmp_path / "uninterrupted", **settings))
    assert actual["gain"].shape == () and actual["gain"] != 0.5 and (actual["offset"] == 0.25).all()
    weights = loading.load_checkpoint(str(tmp_path / "resumed"), LoadOptions()).weights
    assert weights["gain"] == actual["gain/ExponentialMovingAverage"]


@pytest.mark.slow
def test_the_slim_recipe_equals_a_slim_session(color_records, tmp_path):
    settings = PLAIN | {"recipe": "slim", "optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 0.05}
    settings |= {"max_number_of_steps": 2}
    actual = run_training(color_records, tmp_path, **settings)
    plan = planning.create_plan(make_options(color_records, tmp_path, **settings), Cluster(), None, None)
    pipeline = input_pipeline.InputPipeline(plan.train, plan.card.transform, plan.augmentation, 8, 8, 0)
    dataset = pipeline.create_dataset(0, tf.distribute.InputContext()).take(2)
    batches = [(pipeline.augment_batch(batch)[0].numpy(), batch["labels"].numpy()) for batch in dataset]
    with tf.Graph().as_default(), tf1.Session() as session:
        images, labels = tf1.placeholder(tf.float32, [8, 8, 8, 3]), tf1.placeholder(tf.int32, [8])
        logits, end_points = nets_factory.get_network_fn("plainnet", 3, 0.05, is_training=True)(images)
        tf1.losses.sparse_softmax_cross_entropy(labels, logits)
        tf1.losses.sparse_softmax_cross_entropy(labels, end_points["AuxLogits"], weights=0.4)
        train_op = tf1.train.GradientDescentOptimizer(0.1).minimize(tf1.losses.get_total_loss())
        variables = {variable.op.name: variable for variable in tf1.global_variables()}
        session.run([variable.assign(plan.variables.initial_values[name]) for name, variable in variables.items()])
        for batch in batches:
            session.run(train_op, dict(zip((images, labels), batch, strict=True)))
        expected = session.run(variables)
    assert_close({name: actual[name] for name in expected}, expected, 1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "muon"}, {"progressive_resizing": True}, {"dropout_keep_prob": 0.5}, {"sync_batch_norm": True}],
    ids=str,
)
def test_options_for_densenets_are_rejected(color_records, tmp_path, settings):
    with pytest.raises(UserError, match=f"--{next(iter(settings))}.* applies to DenseNets only"):
        run_training(color_records, tmp_path, **CONVNET, **settings)


def test_a_checkpoint_of_an_unregistered_network_is_rejected(convnet_dir, monkeypatch):
    monkeypatch.delitem(nets_factory.networks_map, networks.NAME)
    with pytest.raises(UserError, match="holds the network 'convnet'; add it to nets_factory"):
        loading.load_checkpoint(str(convnet_dir), LoadOptions())
