"""The folded network, in TensorFlow and in the CPU's own kernels, against the network as it is trained."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.backends.cpu.inference import inference_compiler, inference_executor
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.graph import folding, nodes
from densenet_slim.inference import predictor
from densenet_slim.inference.tensorflow_functions import build_tensorflow_functions
from densenet_slim.nets import functional
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import load_pretrained, make_card, make_random_values
from tests.helpers.export import (
    VARIANTS,
    compute_reference_logits,
    get_reference,
    make_images,
    make_model,
    replace_card,
)


def create_cpu_executor(graph, dtype):
    if not inference_compiler.supports_precision(dtype.name):
        pytest.skip(f"the processor lacks the instructions for {dtype.name}")
    return inference_executor.CpuExecutor(graph, dtype.name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_tensorflow_matches_the_unfolded_network(variant):
    model, pixels, expected = get_reference(variant)
    logits, _ = build_tensorflow_functions(folding.fold_checkpoint(model), tf.float32, jit_compile=False)
    np.testing.assert_allclose(logits(pixels[:3]), expected[:3], atol=2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(tf.float32, 2e-5), (tf.bfloat16, 0.05)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_cpu_kernels_match_the_unfolded_network(variant, dtype, tolerance):
    model, pixels, expected = get_reference(variant)
    graph = create_cpu_executor(folding.fold_checkpoint(model), dtype)
    logits = graph.logits(pixels)
    np.testing.assert_allclose(logits, expected, atol=tolerance)
    np.testing.assert_allclose(graph.logits(pixels[5:6]), logits[5:6], atol=1e-6)


@pytest.mark.parametrize(
    ("variant", "dtype"), [("extra_pool", tf.float32), ("imagenet", tf.bfloat16), ("bottleneck", tf.float16)]
)
def test_the_gpu_path_runs_under_xla_on_a_cpu(variant, dtype):
    model, pixels, expected = get_reference(variant)
    logits, _ = build_tensorflow_functions(folding.fold_checkpoint(model), dtype, jit_compile=True)
    np.testing.assert_allclose(logits(pixels[:2]), expected[:2], atol=2e-5 if dtype == tf.float32 else 0.05)


@pytest.mark.parametrize("size", [(24, 28), (25, 27), (30, 26)])
def test_large_maps_match_with_every_remainder_of_a_winograd_tile(size):
    model = make_model("plain")
    model = replace_card(model, transform=dataclasses.replace(model.card.transform, size=size))
    graph, pixels = folding.fold_checkpoint(model), make_images(model.card, 3)
    logits = create_cpu_executor(graph, tf.float32).logits(pixels)
    np.testing.assert_allclose(logits, compute_reference_logits(model, pixels), atol=2e-5)


@pytest.mark.parametrize(("growth", "stem_channels", "size"), [(16, 64, 7), (19, 55, (9, 13)), (33, 130, 3)])
def test_wide_bottlenecks_match_with_partial_panels_and_dead_channels(growth, stem_channels, size):
    spec, random = DenseNetSpec("net", (2,), growth, stem_channels, "small"), np.random.default_rng(0)
    shapes = functional.describe_network(spec, 2, size, 3)[0]
    weights = {name: make_random_values(name, shape, random) for name, shape in shapes.items()}
    weights["net/block1/layer2/x1/BatchNorm/gamma"][::3] = 0
    model = LoadedCheckpoint(make_card(spec, Transform(size), ("a", "b")), weights, "synthetic")
    pixels = make_images(model.card, 3)
    logits = create_cpu_executor(folding.fold_checkpoint(model), tf.float32).logits(pixels)
    np.testing.assert_allclose(logits, compute_reference_logits(model, pixels), atol=2e-5)


def test_features_are_the_last_activation():
    model = make_model()
    pixels = make_images(model.card, 3)
    inputs = model.card.transform.normalize(pixels)
    end_points = tf.function(
        lambda: functional.apply(model.card.spec, model.weights, inputs, functional.Mode()).end_points, autograph=False
    )()
    _, tensorflow_features = build_tensorflow_functions(folding.fold_checkpoint(model), tf.float32, jit_compile=False)
    for features in (predictor.create_predictor(model).compute_features, tensorflow_features):
        np.testing.assert_allclose(features(pixels), end_points["last_batch_norm_relu"], atol=2e-5)


def test_empty_batch_and_wrong_shape():
    model = make_model()
    loaded, pixels = predictor.create_predictor(model), make_images(model.card, 1)
    assert loaded.compute_logits(pixels[:0]).shape == (0, 5)
    with pytest.raises(UserError, match="takes images of shape"):
        loaded.compute_logits(pixels[:, :1])


def test_normalizations_are_folded_and_dead_channels_lose_their_weights():
    graph = folding.fold_checkpoint(make_model())
    node_types = [type(node).__name__ for node in graph]
    assert node_types[:7] == ["Input", "Affine", "Conv", "Affine", "Conv", "Conv", "Concat"]
    assert node_types[11:14] == ["Affine", "AveragePool", "Conv"]
    assert not graph[3].scales
    assert graph[8].kernel.any((0, 1, 3))[:6].tolist() == [True, False, False, False, True, True]


def test_a_layer_with_only_dead_channels():
    model = make_model()
    weights = {name: value * (not name.endswith("layer2/x1/BatchNorm/gamma")) for name, value in model.weights.items()}
    model, pixels = dataclasses.replace(model, weights=weights), make_images(model.card, 2)
    np.testing.assert_allclose(
        predictor.create_predictor(model).compute_logits(pixels), compute_reference_logits(model, pixels), atol=2e-5
    )


@pytest.mark.slow
def test_pruning_dead_pretrained_channels_preserves_logits():
    model = load_pretrained("tv_in1k")
    pixels = make_images(model.card, 1)
    kernels = [node.kernel for node in folding.fold_checkpoint(model) if isinstance(node, nodes.Conv)]
    assert sum((~kernel.any((0, 1, 3))).sum() for kernel in kernels) > 2000
    np.testing.assert_allclose(
        predictor.create_predictor(model).compute_logits(pixels), compute_reference_logits(model, pixels), atol=1e-4
    )
