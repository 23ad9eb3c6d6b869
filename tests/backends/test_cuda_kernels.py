"""The CUDA backend's kernels, in Triton's interpreter, against TensorFlow's elementary ops in float64."""

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.backends.cuda import backward_pass, forward_pass
from densenet_slim.backends.cuda.backend import CudaBackend
from densenet_slim.backends.cuda.block import ProgramBuilder
from densenet_slim.backends.cuda.tiling import Tiling
from densenet_slim.nets.backend import BatchNorm, FeatureBuffer
from tests.helpers import triton_interpreter

EPSILON = 1e-3


class ReferenceBuffer(FeatureBuffer):
    def normalize(self, norm):
        x = self.to_tensor()
        mean, variance = norm.fixed_moments or tf.nn.moments(x, [0, 1, 2])
        if not norm.fixed_moments:
            count = x.shape[:3].num_elements()
            norm.record_moments((mean, variance * count / (count - 1)))
        return tf.nn.relu(tf.nn.batch_normalization(x, mean, variance, norm.beta, norm.gamma, norm.epsilon))


def run_block(create_buffer, dtype, seed, growth, has_bottleneck, ending, mean, fixed_layers):
    """Returns a two-layer block's output, batch statistics and gradients, on a shape drawn from `seed`."""
    random = np.random.default_rng(seed)
    shape = *random.integers([1, 3, 3], [4, 10, 12]), int(random.choice([16, 21, 24, 70]))
    weights, moments = [], []

    def create_weight(*size, center=0.0, deviation=1.0):
        weights.append(tf.constant(np.float32(random.normal(center, deviation, size)), dtype))
        return weights[-1]

    def create_norm(features):
        count, index = features.shape[-1], sum(weight.shape.rank == 1 for weight in weights) // 2
        fixed = tuple(tf.constant(np.float32(x), dtype) for x in random.uniform(0.5, 1.5, (2, count)))
        gamma, beta = create_weight(count, center=0.7), create_weight(count)
        return BatchNorm(gamma, beta, EPSILON, fixed if index in fixed_layers else None, moments.extend)

    def convolve(features, side, count, pool=False):
        buffer = features if isinstance(features, FeatureBuffer) else create_buffer(features)
        kernel_shape = side, side, features.shape[-1], count
        return buffer.convolve(create_norm(features), create_weight(*kernel_shape, deviation=0.1), pool)

    @tf.function(autograph=False)
    def compute():
        buffer = create_buffer(create_weight(*shape, center=mean))
        for _ in range(2 if growth else 0):
            buffer.append(convolve(convolve(buffer, 1, 4 * growth) if has_bottleneck else buffer, 3, growth))
        output = (
            convolve(buffer, 1, 5, True) if ending == "transition" else getattr(buffer, ending)(create_norm(buffer))
        )
        upstream = tf.constant(np.float32(random.normal(size=output.shape)), dtype)
        return [output, *moments, *tf.gradients(output, weights, upstream)]

    return compute()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "growth", "has_bottleneck", "ending", "mean", "fixed_layers"),
    [
        (0, 12, True, "transition", 0, ()),
        (1, 48, True, "normalize", 0, ()),
        (2, 32, True, "transition", 100, ()),
        (3, 12, False, "normalize", 100, ()),
        (4, 7, True, "transition", 0, (0, 3)),
        (5, 5, False, "transition", 0, (1, 2)),
        (6, 12, True, "normalize", 0, range(5)),
        (7, 0, False, "max_pool", 100, ()),
        (11, 0, False, "max_pool", 0, (0,)),
    ],
)
def test_outputs_statistics_and_gradients_match_the_reference(seed, growth, has_bottleneck, ending, mean, fixed_layers):
    assert_matches_reference(seed, growth, has_bottleneck, ending, mean, fixed_layers)


@pytest.mark.slow
def test_programs_that_take_several_tiles_match_the_reference(monkeypatch):
    """With so few programs and such short reductions, every loop of every kernel repeats."""
    monkeypatch.setattr(ProgramBuilder, "choose_tiling", lambda *_: Tiling(32, 32, 32, program_count=3))
    monkeypatch.setattr(forward_pass, "_COEFFICIENT_ROWS", 2)
    for name, value in {"_POOL_PROGRAMS": 2, "_FINALIZE_PROGRAMS": 2, "_FINALIZE_ROWS": 64}.items():
        monkeypatch.setattr(backward_pass, name, value)
    assert_matches_reference(2, 12, True, "transition", 0, ())


def assert_matches_reference(*case):
    actual = run_block(CudaBackend(90, triton_interpreter.call_program).create_buffer, tf.float32, *case)
    for index, (tensor, expected) in enumerate(zip(actual, run_block(ReferenceBuffer, tf.float64, *case), strict=True)):
        np.testing.assert_allclose(tensor, expected, 0, 1e-4 * np.abs(expected).max(), err_msg=f"tensor {index}")
