"""The registry, and the two ways to import `nets`."""

import importlib
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

from densenet_slim.nets import functional, nets_factory, specs

tf1 = tf.compat.v1
NETS_DIRECTORY = pathlib.Path(__file__).parents[2] / "nets"


def build_linear_network(images, num_classes, is_training, scope="linear"):
    logits = slim.fully_connected(tf.reduce_mean(images, [1, 2]), num_classes, activation_fn=None, scope=scope)
    return logits * tf1.get_variable("temperature", initializer=[1.0]), {"is_training": tf.constant(is_training)}


def create_linear_arg_scope(weight_decay):
    with slim.arg_scope([slim.fully_connected], weights_regularizer=slim.l2_regularizer(weight_decay)) as scope:
        return scope


build_linear_network.default_image_size = 12


@pytest.fixture
def registered_name(monkeypatch):
    monkeypatch.setitem(nets_factory.networks_map, "linear", build_linear_network)
    monkeypatch.setitem(nets_factory.arg_scopes_map, "linear", create_linear_arg_scope)
    return "linear"


def test_a_registered_network_gets_its_arguments_and_arg_scope(registered_name):
    network_fn = nets_factory.get_network_fn(registered_name, 5, weight_decay=0.5, is_training=True)
    assert network_fn.default_image_size == 12
    with tf.Graph().as_default(), tf1.Session() as session:
        logits, end_points = network_fn(tf.ones([2, 12, 12, 3]), scope="renamed")
        session.run(tf1.global_variables_initializer())
        kernel = session.run(slim.get_unique_variable("renamed/weights"))
        np.testing.assert_allclose(session.run(logits), [kernel.sum(0)] * 2, atol=1e-6)
        assert session.run(tf1.losses.get_regularization_loss()) == pytest.approx(0.25 * np.square(kernel).sum(), 1e-5)
        assert session.run(end_points["is_training"])


def test_a_registered_network_has_a_spec_and_variable_shapes(registered_name):
    spec = nets_factory.get_spec(registered_name)
    assert spec == specs.SlimSpec("linear", 12)
    shapes, outputs = functional.describe_network(spec, 5, 12, 3)
    assert shapes == {"linear/weights": (3, 5), "linear/biases": (5,), "temperature": (1,)}
    assert outputs.logits.shape == (1, 5)


def test_errors_name_the_registry(registered_name, monkeypatch):
    with pytest.raises(ValueError, match=r"unknown model.*linear"):
        nets_factory.get_network_fn("lineal", 5)
    monkeypatch.delitem(nets_factory.arg_scopes_map, registered_name)
    with pytest.raises(ValueError, match="'linear' must be in both networks_map and arg_scopes_map"):
        nets_factory.get_network_fn(registered_name, 5)


@pytest.mark.parametrize("name", sorted(path.stem for path in NETS_DIRECTORY.glob("[a-z]*.py")))
def test_both_import_paths_give_the_same_module(name):
    assert importlib.import_module(f"nets.{name}") is importlib.import_module(f"densenet_slim.nets.{name}")


@pytest.mark.slow
def test_nets_works_when_copied_alone(tmp_path):
    shutil.copytree(NETS_DIRECTORY, tmp_path / "nets", ignore=shutil.ignore_patterns("__pycache__"))
    program = """
import os, sys
import tensorflow as tf
from nets import functional, nets_factory

with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    logits, _ = nets_factory.get_network_fn("densenet_bc_10_4", 3, is_training=True)(tf.ones([2, 8, 8, 3]))
    session.run(tf.compat.v1.global_variables_initializer())
    print(session.run(logits).shape, functional.__file__.startswith(os.getcwd()), "densenet_slim" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.stdout == "(2, 3) True False\n", result.stderr
