"""Every backend against the paper's network in float64: logits, gradients and batch statistics."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.backends.cpu.training.backend import CpuBackend
from densenet_slim.backends.cuda.backend import CudaBackend
from densenet_slim.backends.xla import XlaBackend
from densenet_slim.nets import functional
from densenet_slim.nets.backend import Backend, BatchNorm
from densenet_slim.nets.specs import get_spec
from densenet_slim.training.variables import create_random_weights
from densenet_slim.utils import hardware
from tests.helpers import triton_interpreter

pytestmark = pytest.mark.slow

BACKENDS = {  # each with whether XLA compiles it
    "tensorflow": (Backend(), False),
    "cpu": (CpuBackend(), False),
    "cpu, recomputed": (CpuBackend(recompute_activations=True), False),
    "cpu, fused": (CpuBackend(fuse_convolutions=True), False),
    "cpu, fused, recomputed": (CpuBackend(fuse_convolutions=True, recompute_activations=True), False),
    "xla": (XlaBackend(), True),
    "xla, recomputed, not compiled": (XlaBackend(recompute_activations=True, is_compiled=False), False),
    "xla, recomputed": (XlaBackend(recompute_activations=True), True),
}


def is_frozen(scope):
    return "block2/layer1" in scope


def apply_reference(spec, weights, images):
    """Returns the logits and each normalization's mean and unbiased variance, from elementary ops."""
    moments = {}

    def normalize(x, scope):
        scope = f"{spec.name}/{scope}"
        mean, variance = weights[f"{scope}/moving_mean"], weights[f"{scope}/moving_variance"]
        if not is_frozen(scope):
            mean, variance = tf.nn.moments(x, [0, 1, 2])
            pixel_count = x.shape[:3].num_elements()
            moments[scope] = mean, variance * pixel_count / (pixel_count - 1)
        return tf.nn.relu((x - mean) / tf.sqrt(variance + 1e-5) * weights[f"{scope}/gamma"] + weights[f"{scope}/beta"])

    def convolve(x, scope):
        return tf.nn.conv2d(normalize(x, f"{scope}/BatchNorm"), weights[f"{spec.name}/{scope}/Conv/weights"], 1, "SAME")

    x = tf.nn.conv2d(images, weights[f"{spec.name}/conv1/weights"], 1, "SAME")
    for stage, layer_count in enumerate(spec.blocks, 1):
        for scope in (f"block{stage}/layer{layer + 1}" for layer in range(layer_count)):
            x = tf.concat([x, convolve(convolve(x, f"{scope}/x1") if spec.bottleneck else x, f"{scope}/x2")], 3)
        if stage < 3:
            x = tf.nn.avg_pool2d(convolve(x, f"transition{stage}"), 2, 2, "VALID")
    pooled = tf.reduce_mean(normalize(x, "last_batch_norm_relu"), [1, 2])
    return pooled @ weights[f"{spec.name}/logits/weights"][0, 0] + weights[f"{spec.name}/logits/biases"], moments


def apply_backend(mode, spec, weights, images, dtype=tf.float32, seed=0):
    outputs = functional.apply(spec, weights, tf.cast(images, dtype), mode, tf.constant([seed, 1], tf.int64))
    return outputs.logits, outputs.moments


def compute_results(apply_network, name, dtype=tf.float32, jit_compile=False):
    """Returns the logits, each variable's gradient and each normalization's statistics, by name."""
    spec, random = get_spec(name), np.random.default_rng(1)
    shapes, _ = functional.describe_network(spec, 4, 11, 3)
    weights = {
        key: tf.cast(value + random.uniform(-0.3, 0.3, value.shape) * (value.ndim == 1), dtype)
        for key, value in create_random_weights(shapes, 0).items()
    }

    @tf.function(jit_compile=jit_compile, autograph=False)
    def run_network(weights, images):
        logits, moments = apply_network(spec, weights, images)
        keys = [key for key in weights if "moving" not in key]
        gradients = tf.gradients(tf.reduce_sum(tf.sin(logits)), [weights[key] for key in keys])
        results = dict(zip(keys, gradients, strict=True)) | {"logits": logits}
        for scope, (mean, variance) in moments.items():
            results |= {f"{scope}/mean": mean, f"{scope}/variance": variance}
        return results

    return run_network(weights, tf.constant(random.normal(size=(5, 11, 11, 3)), dtype))


@functools.cache
def compute_reference_results(name):
    return compute_results(apply_reference, name, tf.float64)


@functools.cache
def compute_dropout_results(backend, seed=0):
    mode = functional.Mode(True, BACKENDS[backend][0], keep_prob=0.7)
    return compute_results(functools.partial(apply_backend, mode, seed=seed), "densenet_bc_10_7")


def assert_results_match(actual, expected):
    assert set(actual) == set(expected)
    for key, value in expected.items():
        np.testing.assert_allclose(actual[key], value, atol=2e-5 * np.abs(value).max() + 1e-6, err_msg=key)


@pytest.mark.parametrize("name", ["densenet_bc_16_7", "densenet_10_5"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_matches_the_reference(name, backend):
    mode = functional.Mode(True, BACKENDS[backend][0], is_frozen=is_frozen)
    actual = compute_results(functools.partial(apply_backend, mode), name, jit_compile=BACKENDS[backend][1])
    assert_results_match(actual, compute_reference_results(name))


def test_the_cuda_backend_matches_the_reference_in_tritons_interpreter():
    mode = functional.Mode(True, CudaBackend(90, triton_interpreter.call_program), is_frozen=is_frozen)
    actual = compute_results(functools.partial(apply_backend, mode), "densenet_10_5")
    assert_results_match(actual, compute_reference_results("densenet_10_5"))


@pytest.mark.parametrize("shape", [(2, 7, 10, 3), (1, 8, 5, 4)])
def test_the_xla_backends_max_pool_and_its_gradient_match_tensorflows(shape):
    random = np.random.default_rng(0)
    norm = BatchNorm(tf.ones(shape[3]), tf.zeros(shape[3]), 1e-5)

    @tf.function(autograph=False)
    def compute(backend, x):
        pooled = backend.create_buffer(x).max_pool(norm)
        return {"pooled": pooled, "gradient": tf.gradients(tf.sin(pooled), x)[0]}

    images = tf.constant(random.normal(size=shape), tf.float32)
    assert_results_match(compute(XlaBackend(is_compiled=False), images), compute(Backend(), images))


@pytest.mark.parametrize(
    "backend", [*(name for name in BACKENDS if name.startswith("cpu")), "xla, recomputed, not compiled"]
)
def test_dropout_gradients_match_tensorflows(backend):
    assert_results_match(compute_dropout_results(backend), compute_dropout_results("tensorflow"))


def test_dropout_masks_depend_on_the_seed():
    first, second = compute_dropout_results("tensorflow"), compute_dropout_results("tensorflow", seed=1)
    assert np.abs(first["logits"] - second["logits"]).max() > 1e-3


@pytest.mark.skipif(not hardware.has_cpu_feature("avx512f"), reason="without AVX-512, TensorFlow sums in bfloat16")
def test_bfloat16_gradients_have_the_references_direction():
    mode = functional.Mode(True, CpuBackend(), is_frozen=is_frozen)
    actual = compute_results(functools.partial(apply_backend, mode, dtype=tf.bfloat16), "densenet_bc_16_7")
    for key, expected in compute_reference_results("densenet_bc_16_7").items():
        if key.endswith(("weights", "logits")):
            norms = np.linalg.norm(np.ravel(actual[key])) * np.linalg.norm(np.ravel(expected))
            assert np.vdot(actual[key], expected) > 0.9 * norms, key
