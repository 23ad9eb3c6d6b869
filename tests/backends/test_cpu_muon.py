"""Muon's CPU kernel against the plain Newton-Schulz iteration in float64."""

from unittest import mock

import numba
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from densenet_slim.nets.backend import Backend
from densenet_slim.training.optimization import muon
from densenet_slim.training.state import ParameterGroup


def compute_reference_update(direction):
    x = direction / max(np.linalg.norm(direction), 1e-15)
    for _ in range(4):
        gram = x.T @ x
        x = 3.4445 * x - 4.7750 * x @ gram + 2.0315 * x @ gram @ gram
    return x


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(1, 70)), min_size=1, max_size=4),
    st.sampled_from([0, 1e-12, 1, 1e6]),
    st.sampled_from([1, 1e-2, 1e-8]),
    st.integers(1, 3),
    st.booleans(),
)
@example([(400, 140), (64, 128), (1152, 32)], 1, 1e-4, 2, False)  # several blocks of depth
def test_the_kernel_matches_the_reference_at_any_shape_scale_and_condition(
    shapes, scale, smallest_value, threads, keeps_scale
):
    random = np.random.default_rng(np.ravel(shapes))

    def make_gradient(shape):
        left, values, right = np.linalg.svd(random.normal(size=shape), full_matrices=False)
        return np.float32(left * np.geomspace(1, smallest_value, len(values)) @ right * scale)

    kernels = {str(index): np.float32(random.normal(size=shape)) for index, shape in enumerate(shapes)}
    group, gradients = ParameterGroup(list(kernels), kernels, {"Muon": 0.0}), list(map(make_gradient, shapes))
    flat_gradient = np.concatenate([gradient.ravel() for gradient in gradients])
    velocity = np.float32(random.normal(size=flat_gradient.shape) * scale * smallest_value / 10)
    group.slots["Muon"].assign(velocity)

    numba.get_num_threads()  # starts the thread pool, which the mock would not
    with mock.patch("numba.get_num_threads", return_value=threads):
        tf.function(muon.apply_cpu_kernel, autograph=False)(
            group, group.slots["Muon"], tf.constant(flat_gradient), tf.constant(0.5), 0.75, keeps_scale
        )

    expected_velocity = 0.75 * velocity.astype(float) + flat_gradient
    np.testing.assert_allclose(group.slots["Muon"].numpy(), expected_velocity, atol=1e-6 * scale)
    directions = dict(
        zip(kernels, Backend().split_weights(flat_gradient + 0.75 * expected_velocity, shapes), strict=True)
    )
    for name, actual in zip(kernels, Backend().split_weights(group.values.read_value(), shapes), strict=True):
        factor = actual.shape[1] ** 0.5 / np.linalg.norm(kernels[name])
        expected = kernels[name] * factor - 0.5 * compute_reference_update(directions[name].numpy())
        np.testing.assert_allclose(actual * factor if keeps_scale else actual, expected, atol=1e-4)
