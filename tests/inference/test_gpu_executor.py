"""The GPU's inference program, run by XLA on the CPU."""

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.backends.gpu_costs import Workload
from densenet_slim.inference.gpu_executor import GpuExecutor, pad_to_compiled_sizes
from tests.helpers.evaluation import compute_reference_logits, make_model


def test_a_partial_batch_is_padded_to_a_compiled_size():
    sizes = []

    def run_batch(pixels):
        sizes.append(len(pixels))
        return pixels[:, 0, 0, 0]

    run_padded = pad_to_compiled_sizes(run_batch)
    for count in (100, 100, 37, 1, 101, 150):
        pixels = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1)
        assert run_padded(pixels).tolist() == list(range(count))
    assert sizes == [100, 100, 100, 100, 200, 200]


@pytest.mark.slow
def test_auto_compiles_only_after_enough_images(monkeypatch):
    model = make_model(size=(16, 21))
    executor, pixels = GpuExecutor(model, tf.float32, "auto"), np.zeros((3, 16, 21, 3), np.uint8)
    monkeypatch.setattr(Workload, "is_worth_compiling", lambda _, batch_count: batch_count > 2)
    for expected_sizes in ([None], [None], [None, 16]):
        np.testing.assert_allclose(executor.compute_logits(pixels), compute_reference_logits(model, pixels), atol=2e-5)
        assert [size for _, size in executor._traced] == expected_sizes


@pytest.mark.slow
def test_logits_match_the_unfolded_network():
    model = make_model(size=(16, 21))
    transform = model.card.transform
    pixels = np.random.default_rng(0).integers(0, 256, (3, *transform.input_shape), np.uint8)
    logits = GpuExecutor(model, tf.float32, "xla").compute_logits(pixels)
    np.testing.assert_allclose(logits, compute_reference_logits(model, pixels), atol=2e-5)
