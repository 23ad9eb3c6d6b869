"""`layers.batch_norm` against NumPy, in a Session and under `functional.apply`."""

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

from densenet_slim.nets import functional, layers, nets_factory

tf1 = tf.compat.v1
SHAPES = [(6, 3), (2, 4, 5, 3)]


def make_inputs(shape):
    return np.random.default_rng(0).normal(2, 3, shape).astype(np.float32)


def compute_moments(inputs, ddof=0):
    rows = np.float64(inputs).reshape(-1, inputs.shape[-1])
    return rows.mean(0), rows.var(0, ddof=ddof)


def normalize(inputs, mean, variance):
    return (inputs - mean) / np.sqrt(variance + 1e-3)


@pytest.fixture
def session():
    with tf.Graph().as_default(), tf1.Session() as session:
        yield session


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("updates_collections", [tf1.GraphKeys.UPDATE_OPS, "custom_updates", None])
def test_training_updates_the_statistics_that_inference_uses(session, shape, updates_collections):
    inputs, placeholder = make_inputs(shape), tf1.placeholder(tf.float32, [None, *shape[1:]])
    with slim.arg_scope([layers.batch_norm], decay=0.75, updates_collections=updates_collections):
        training = layers.batch_norm(placeholder, scope="norm")
        inference = layers.batch_norm(placeholder, is_training=False, reuse=True, scope="norm")
    assert [item.op.name for item in tf1.global_variables()] == [
        "norm/beta",
        "norm/moving_mean",
        "norm/moving_variance",
    ]
    assert bool(tf1.get_collection(tf1.GraphKeys.UPDATE_OPS)) == (updates_collections == tf1.GraphKeys.UPDATE_OPS)
    session.run(tf1.global_variables_initializer())

    outputs = session.run(training, {placeholder: inputs})
    np.testing.assert_allclose(outputs, normalize(inputs, *compute_moments(inputs)), atol=1e-5)
    if updates_collections:
        session.run(tf1.get_collection(updates_collections), {placeholder: inputs})
    mean, variance = compute_moments(inputs, ddof=1)
    expected = normalize(inputs, 0.25 * mean, 0.75 + 0.25 * variance)
    np.testing.assert_allclose(session.run(inference, {placeholder: inputs}), expected, atol=1e-5)


def test_a_reused_scope_does_not_run_another_calls_updates(session):
    with tf1.variable_scope("norm") as scope:
        layers.batch_norm(tf1.placeholder(tf.float32, [6, 3]), updates_collections=None, scope=scope)
    inputs = make_inputs((6, 3))
    outputs = layers.batch_norm(
        tf.constant(inputs), updates_collections=None, is_training=False, reuse=True, scope=scope
    )
    session.run(tf1.global_variables_initializer())
    np.testing.assert_allclose(session.run(outputs), normalize(inputs, 0, 1), atol=1e-5)


def test_default_scopes_are_unique_and_follow_slims_names(session):
    inputs = tf.ones([2, 4, 4, 3])
    layers.batch_norm(layers.batch_norm(inputs, center=False), scale=True, trainable=False)
    slim.conv2d(inputs, 2, 1, normalizer_fn=layers.batch_norm)
    names = {item.op.name for item in tf1.global_variables() if "moving" not in item.op.name}
    assert names == {"BatchNorm_1/gamma", "BatchNorm_1/beta", "Conv/weights", "Conv/BatchNorm/beta"}
    assert {item.op.name for item in tf1.trainable_variables()} == {"Conv/weights", "Conv/BatchNorm/beta"}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("updates_collections", [tf1.GraphKeys.UPDATE_OPS, None])
@pytest.mark.parametrize(("is_training", "is_frozen"), [(True, False), (True, True), (False, False)])
def test_functional_apply_returns_the_statistics(monkeypatch, shape, updates_collections, is_training, is_frozen):
    def build_network(images, num_classes, is_training):
        options = {"scale": True, "activation_fn": tf.nn.relu, "updates_collections": updates_collections}
        return layers.batch_norm(images, is_training=is_training, **options), {}

    monkeypatch.setitem(nets_factory.networks_map, "norm", build_network)
    monkeypatch.setitem(nets_factory.arg_scopes_map, "norm", lambda weight_decay: {})
    gamma, beta, *moving = values = np.random.default_rng(1).uniform(0.5, 2, (4, 3)).astype(np.float32)
    names = [f"BatchNorm/{name}" for name in ("gamma", "beta", "moving_mean", "moving_variance")]
    inputs, mode = make_inputs(shape), functional.Mode(is_training, is_frozen=lambda scope: is_frozen)

    @tf.function(autograph=False)
    def run_network(images):
        outputs = functional.apply(nets_factory.get_spec("norm"), dict(zip(names, values, strict=True)), images, mode)
        return outputs.logits, outputs.moments

    outputs, moments = run_network(inputs)
    uses_batch = is_training and not is_frozen
    expected = normalize(inputs, *(compute_moments(inputs) if uses_batch else moving)) * gamma + beta
    np.testing.assert_allclose(outputs, np.maximum(expected, 0), atol=1e-5)
    assert list(moments) == (["BatchNorm"] if uses_batch else [])
    if uses_batch:
        np.testing.assert_allclose(moments["BatchNorm"], compute_moments(inputs, ddof=1), rtol=1e-5)
