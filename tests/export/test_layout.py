"""Channel alignment and segmentation, in ONNX Runtime, against the unfolded network."""

import numpy as np
import pytest

from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.export import alignment, segmentation
from densenet_slim.export.quantization import quantizer
from densenet_slim.graph import folding, nodes
from densenet_slim.inference import runtimes
from densenet_slim.nets import functional
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.transforms.transform import Transform
from tests.helpers.evaluation import make_card, make_random_values
from tests.helpers.export import NAMES, compute_reference_logits, get_reference, make_images, require_format


@pytest.fixture
def writer():
    require_format("onnx")
    return pytest.importorskip("densenet_slim.export.formats.onnx_file")


def run_graph(writer, path, graph, card, pixels):
    writer.write_model(path, graph, card, None)
    return runtimes.load_export(str(path), "onnx").compute_logits(pixels)


@pytest.mark.parametrize("variant", ["bottleneck", "plain", "extra_pool", "gray_into_rgb"])
def test_any_alignment_and_segmentation_keeps_the_logits(tmp_path, monkeypatch, writer, variant):
    monkeypatch.setattr(writer, "_optimize_layout", lambda graph: graph)
    (model, pixels, expected), random = get_reference(variant), np.random.default_rng(0)
    folded = folding.fold_checkpoint(model)
    for multiple, probability in ((1, 1), (3, 0.5), (8, 0.5), (16, 0)):
        aligned = alignment.align_channels(folded, multiple)
        assert all(node.shape[2] % multiple == 0 for node in aligned[:-1] if isinstance(node, nodes.Conv))
        graph = segmentation.split_features(aligned, lambda _, limit=probability: random.random() < limit)
        actual = run_graph(writer, tmp_path / "model", graph, model.card, pixels[:2])
        np.testing.assert_allclose(actual, expected[:2], atol=1e-4)


def test_alignment_keeps_int8_logits(tmp_path, monkeypatch, writer):
    monkeypatch.setattr(writer, "_optimize_layout", lambda graph: graph)
    model, pixels, _ = get_reference("tall")
    graph = quantizer.quantize_graph(folding.fold_checkpoint(model), pixels[:8], writer.MAX_INT8_WEIGHT)
    expected = run_graph(writer, tmp_path / "model", graph, model.card, pixels[8:12])
    actual = run_graph(writer, tmp_path / "model", alignment.align_channels(graph, 8), model.card, pixels[8:12])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_large_feature_maps_are_segmented_and_opencv_reads_them(tmp_path, writer):
    spec, random = DenseNetSpec("net", (4, 1), 32, 64, "small"), np.random.default_rng(0)
    shapes = functional.describe_network(spec, len(NAMES), 32, 3)[0]
    weights = {name: make_random_values(name, shape, random) for name, shape in shapes.items()}
    model = LoadedCheckpoint(make_card(spec, Transform(32), NAMES), weights, "synthetic")
    path, pixels = tmp_path / "model.onnx", make_images(model.card, 2)
    expected = compute_reference_logits(model, pixels)
    actual = run_graph(writer, path, folding.fold_checkpoint(model), model.card, pixels)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert [node.op_type for node in writer.onnx.load(path).graph.node].count("Concat") == 3  # 5 without segments
    net = pytest.importorskip("cv2").dnn.readNet(str(path))
    net.setInput(pixels.astype(np.float32))
    np.testing.assert_allclose(net.forward("logits"), expected, atol=1e-4)
