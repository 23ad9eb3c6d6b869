"""The CPU's training kernels, as ops, against NumPy and against TensorFlow's own ops in float64."""

from unittest import mock

import numba
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from densenet_slim.backends.cpu.training import batch_norm
from densenet_slim.backends.cpu.training.backend import CpuBackend
from densenet_slim.backends.cpu.training.numba_op import OutputSpec, call_kernel
from densenet_slim.nets.backend import Backend, BatchNorm


def call_statistics_kernel(new_map, features):
    outputs = [features, OutputSpec([4, features.shape[-1]]), *[OutputSpec(new_map.shape[-1:])] * 2]
    return call_kernel(batch_norm.compute_batch_statistics, [new_map], outputs)


def compute_with_gradients(network, arrays, dtype):
    def run_network(*inputs):
        output = network(*inputs)
        upstream = tf.cast(np.random.default_rng(0).normal(size=output.shape), output.dtype)
        return output, *tf.gradients(output, inputs, upstream)

    return tf.function(run_network, autograph=False)(*(tf.constant(item, dtype) for item in arrays))


def assert_matches_float64(apply_kernels, apply_reference, arrays, threads):
    numba.get_num_threads()  # starts the thread pool, which the mock would not
    with mock.patch("numba.get_num_threads", return_value=threads):
        actual = compute_with_gradients(apply_kernels, arrays, tf.float32)
    for tensor, expected in zip(actual, compute_with_gradients(apply_reference, arrays, tf.float64), strict=True):
        np.testing.assert_allclose(tensor, expected, atol=3e-5 * np.abs(expected).max() + 1e-6)


def normalize_reference(x, gamma, beta):
    return tf.nn.relu(tf.nn.batch_normalization(x, *tf.nn.moments(x, [0, 1, 2]), beta, gamma, 0.1))


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 300), st.integers(1, 70), st.integers(0, 20), st.sampled_from([0, 1000]))
@example(2000, 40, 3, 0)  # enough for several threads
def test_normalization_on_any_shape(row_count, channel_count, reserved_channels, offset):
    random = np.random.default_rng(row_count)
    new_map = np.float32(random.normal(offset, size=(row_count, channel_count)))
    gamma, beta = np.float32(random.normal(size=(2, channel_count)))

    @tf.function(autograph=False)
    def run_kernels(new_map, features, gamma, beta):
        features, statistics, *_ = call_statistics_kernel(new_map, features)
        return features, *call_kernel(
            batch_norm.apply_batch_norm_relu, [features, gamma, beta, statistics], [OutputSpec(new_map.shape)], 1e-1
        )

    features = (
        np.full((row_count, channel_count + reserved_channels), 7, np.float32) if reserved_channels else new_map.copy()
    )
    features, output = (item.numpy() for item in run_kernels(*map(tf.constant, (new_map, features, gamma, beta))))
    expected = (new_map - new_map.mean(0, float)) / np.sqrt(new_map.var(0, float) + 1e-1) * gamma + beta
    np.testing.assert_allclose(output, np.maximum(expected, 0), atol=2e-3 if offset else 2e-5)
    assert (features[:, :channel_count] == new_map).all() and (features[:, channel_count:] == 7).all()


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.tuples(st.integers(1, 5), st.integers(2, 14), st.integers(2, 14), st.integers(1, 230)),
    st.integers(1, 50),
    st.sampled_from([(1, False), (1, True), (3, False)]),
    st.integers(1, 5),
)
@example((7, 13, 10, 209), 33, (3, False), 2)  # several blocks of tiles and of channels, the last ones partial
@example((7, 13, 11, 409), 33, (1, True), 2)
@example((7, 13, 10, 409), 17, (1, False), 3)
@example((3, 9, 9, 150), 128, (1, False), 2)  # several panels of output channels, of either width
@example((3, 9, 9, 70), 140, (1, True), 1)
@example((3, 1, 1, 20), 5, (3, False), 16)  # more threads than tiles
def test_fused_convolutions_and_their_gradients_on_any_shape(shape, output_width, kind, threads):
    (side, pooled), random = kind, np.random.default_rng(shape)
    arrays = [random.normal(size=size) for size in (shape, shape[3], shape[3], (side, side, shape[3], output_width))]

    def apply_kernels(x, gamma, beta, kernel):
        return CpuBackend(True).create_buffer(x).convolve(BatchNorm(gamma, beta, 0.1), kernel, pooled).to_tensor()

    def apply_reference(x, gamma, beta, kernel):
        x = normalize_reference(x, gamma, beta)
        return tf.nn.conv2d(tf.nn.avg_pool2d(x, 2, 2, "VALID") if pooled else x, kernel, 1, "SAME")

    assert_matches_float64(apply_kernels, apply_reference, arrays, threads)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.tuples(st.integers(2, 4), st.integers(1, 9), st.integers(1, 9), st.integers(1, 40)))
@example((3, 27, 26, 35))  # enough for several threads
def test_the_max_pool_and_its_gradients_on_any_shape_with_ties(shape):
    random = np.random.default_rng(shape)
    arrays = [random.integers(-3, 4, shape), *random.normal(size=(2, shape[3]))]

    def apply_kernels(x, gamma, beta):
        return CpuBackend().create_buffer(x).max_pool(BatchNorm(gamma, beta, 0.1))

    def apply_reference(x, gamma, beta):
        padded = tf.pad(normalize_reference(x, gamma, beta), [[0, 0], [1, 1], [1, 1], [0, 0]])
        return tf.nn.max_pool2d(padded, 3, 2, "VALID")

    assert_matches_float64(apply_kernels, apply_reference, arrays, 2)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=8)
@given(
    st.tuples(st.integers(1, 3), st.integers(7, 20), st.integers(7, 20), st.integers(1, 4)),
    st.sampled_from([16, 64, 96]),
    st.integers(1, 5),
)
@example((1, 7, 9, 3), 20, 2)  # TensorFlow computes this width
def test_the_strided_convolution_and_its_gradients_on_any_shape(shape, output_width, threads):
    random = np.random.default_rng(shape)
    assert_matches_float64(
        lambda x, kernel: CpuBackend(True).convolve_images(x, kernel, 2, "VALID"),
        lambda x, kernel: tf.nn.conv2d(x, kernel, 2, "VALID"),
        [random.normal(size=shape), random.normal(size=(7, 7, shape[3], output_width))],
        threads,
    )


@pytest.mark.slow
@pytest.mark.parametrize("offset", [-100, 100])
def test_a_pointwise_convolution_whose_relu_passes_nothing_or_everything(offset):
    random = np.random.default_rng(0)
    arrays = [random.normal(size=size) for size in ((2, 9, 9, 70), 70, (1, 1, 70, 48))]

    def apply_kernels(x, gamma, kernel):
        buffer = CpuBackend(True).create_buffer(x)
        return buffer.convolve(BatchNorm(gamma, tf.fill([70], float(offset)), 0.1), kernel).to_tensor()

    def apply_reference(x, gamma, kernel):
        return tf.nn.conv2d(normalize_reference(x, gamma, tf.cast(offset, x.dtype)), kernel, 1, "SAME")

    assert_matches_float64(apply_kernels, apply_reference, arrays, 2)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(3, 9))
def test_a_block_in_bfloat16_differs_only_by_rounding(widths, side):
    random = np.random.default_rng(widths)

    def make_bfloat16(*shape):
        return tf.cast(random.normal(size=shape), tf.bfloat16)

    maps, total_widths = [make_bfloat16(3, side, side, width) for width in widths], np.cumsum(widths)
    upstream = [make_bfloat16(3, side, side, total_width) for total_width in total_widths]
    norms = [np.float32(random.normal(size=(2, total_width))) for total_width in total_widths]

    @tf.function(autograph=False)
    def run_kernels(backend, dtype, maps, norms):
        maps, outputs = [tf.cast(item, dtype) for item in maps], []
        block = backend.create_buffer(maps[0], sum(widths[1:]))
        for index, norm in enumerate(norms):
            if index:
                block.append(maps[index] + 0 * outputs[-1][..., :1])  # as in a network, a map follows from a layer
            outputs.append(block.normalize(BatchNorm(norm[0], norm[1], 1e-3)))
        return outputs + tf.gradients(outputs, maps + norms, [tf.cast(item, dtype) for item in upstream])

    norms = list(map(tf.constant, norms))
    actual, expected = (
        run_kernels(CpuBackend(), tf.bfloat16, maps, norms),
        run_kernels(Backend(), tf.float32, maps, norms),
    )
    for tensor, expected_tensor in zip(actual, expected, strict=True):
        assert tf.norm(tf.cast(tensor, tf.float32) - expected_tensor) <= 0.01 * tf.norm(expected_tensor)


@pytest.mark.slow
def test_an_op_that_cannot_allocate_raises_tensorflows_error():
    @tf.function(autograph=False)
    def run_kernels(new_map):
        return call_statistics_kernel(new_map, OutputSpec([1 << 50, 8]))

    with pytest.raises(tf.errors.ResourceExhaustedError):
        run_kernels(tf.ones([3, 4]))


@pytest.mark.parametrize("row_count", [1000, 65536])
@pytest.mark.parametrize("outlier_index", [0, -1])
def test_an_outlier_does_not_affect_the_accuracy_of_batch_statistics(row_count, outlier_index):
    features = np.random.default_rng(0).normal(size=(row_count, 12)).astype(np.float32)
    features[outlier_index] = np.geomspace(255, 1e5, 12)

    @tf.function(autograph=False)
    def compute_statistics(features):
        return call_statistics_kernel(features, features)[1]

    mean, variance = compute_statistics(tf.constant(features))[:2]
    np.testing.assert_allclose(variance, features.var(0, float), rtol=1e-4)
    assert (np.abs(mean - features.mean(0, float)) < 1e-5 * features.std(0, float)).all()
