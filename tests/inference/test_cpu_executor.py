"""The CPU executor's threads, its cached program and its resampling kernel, and the CPU quota."""

import concurrent.futures
import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import densenet_slim
from densenet_slim.backends.cpu.inference import inference_compiler, inference_executor, inference_program
from densenet_slim.graph import folding
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils import hardware
from densenet_slim.utils.cache import Cache
from tests.helpers import export
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.evaluation import make_image, make_model, save_checkpoint

needs_kernels = pytest.mark.skipif(not inference_compiler.supports_precision("float32"), reason="needs AVX2")


@needs_kernels
@pytest.mark.parametrize("size", [(50, 57), (100, 97)])  # with the second, 3x3 convolutions have 4x4 tiles
def test_logits_depend_on_neither_the_threads_nor_the_batch(size, monkeypatch):
    monkeypatch.setitem(export.VARIANTS, str(size), (DenseNetSpec("net", (2, 1), 16, 40), Transform(size)))
    model = export.make_model(str(size))
    graph, pixels = folding.fold_checkpoint(model), export.make_images(model.card, 5)
    monkeypatch.setattr(hardware, "get_cpu_count", lambda: 1)
    with concurrent.futures.ThreadPoolExecutor(7) as pool, concurrent.futures.ThreadPoolExecutor(3) as callers:
        monkeypatch.setattr(inference_executor, "_get_thread_pool", lambda _: pool)
        expected = inference_executor.CpuExecutor(graph, "float32").logits(pixels)
        np.testing.assert_allclose(expected, export.compute_reference_logits(model, pixels), atol=5e-5)
        for cpu_count in (2, 7):
            monkeypatch.setattr(hardware, "get_cpu_count", lambda count=cpu_count: count)
            executor = inference_executor.CpuExecutor(graph, "float32")
            np.testing.assert_array_equal(executor.logits(pixels), expected)
            single_logits = list(callers.map(executor.logits, pixels[:, None]))
            np.testing.assert_array_equal(np.concatenate(single_logits), expected)


@needs_kernels
def test_the_cached_program_follows_the_weights_and_the_preprocessing(monkeypatch):
    model, image = make_model(), make_image(0)
    bias_name, card = "tiny/logits/biases", model.card
    expected = densenet_slim.load_model(save_checkpoint(model, "run")).predict(image).logits
    with monkeypatch.context() as patch:
        patch.delattr(inference_program, "compile_program")
        np.testing.assert_array_equal(densenet_slim.load_model("run").predict(image).logits, expected)
    save_checkpoint(
        dataclasses.replace(model, weights=model.weights | {bias_name: model.weights[bias_name] + 1}), "run"
    )
    np.testing.assert_allclose(densenet_slim.load_model("run").predict(image).logits, expected + 1, atol=1e-5)
    save_checkpoint(export.replace_card(model, transform=dataclasses.replace(card.transform, mean=(0, 0, 0))), "run")
    assert np.abs(densenet_slim.load_model("run").predict(image).logits - expected).max() > 0.01


@needs_kernels
@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3]), st.integers(1, 9), st.sampled_from([1, -1, 2]))
def test_resampling_rounds_each_product_and_sum_to_float32(height, width, channel_count, tap_count, step):
    random = np.random.default_rng(height)
    image = random.integers(0, 256, (height, width, channel_count), np.uint8)[::step, ::step]
    indices = random.integers(0, image.shape[1], (tap_count, 11))
    weights = random.normal(1 / tap_count, 0.3, indices.shape).astype(np.float32)
    total = sum(image.swapaxes(0, 1)[row] * weight[:, None, None] for row, weight in zip(indices, weights, strict=True))
    actual = inference_executor.resample_columns("float32", image, indices, weights)
    np.testing.assert_array_equal(actual, (total + 0.5).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    ("membership", "contents", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "50000 100000\n"}, 0.5),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n"}, 3),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, math.inf),
        ("0::/", {}, math.inf),
    ],
)
def test_the_cpu_quota_is_the_lowest_of_the_cgroup_and_its_ancestors(tmp_path, membership, contents, expected):
    contents = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n", "../../../proc/self/cgroup": membership} | contents
    for name, content in contents.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    assert hardware.read_cpu_quota(str(tmp_path)) == expected


def test_the_cpu_count_respects_the_quota(monkeypatch):
    monkeypatch.setattr(hardware, "read_cpu_quota", lambda: 0.5)
    assert hardware.get_cpu_count() == 1


@needs_kernels
@pytest.mark.parametrize("length", [0, 3, -1])
def test_a_truncated_program_is_compiled_again(length):
    save_checkpoint(make_model(), "run")
    expected = densenet_slim.load_model("run").predict(make_image(0)).logits
    (path,) = Cache("programs").directory.iterdir()
    path.write_bytes((content := path.read_bytes())[:length])
    np.testing.assert_array_equal(densenet_slim.load_model("run").predict(make_image(0)).logits, expected)
    assert path.read_bytes() == content
