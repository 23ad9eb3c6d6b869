"""The GPU's inference program, run by XLA on the CPU."""

import numpy as np
import pytest
import tensorflow as tf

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
def test_logits_match_the_unfolded_network():
    model = make_model(size=(16, 21))
    transform = model.card.transform
    pixels = np.random.default_rng(0).integers(0, 256, (3, *transform.input_shape), np.uint8)
    logits = GpuExecutor(model, tf.float32, "auto").compute_logits(pixels)
    np.testing.assert_allclose(logits, compute_reference_logits(model, pixels), atol=2e-5)
