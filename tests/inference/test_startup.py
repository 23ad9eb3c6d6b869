"""Prediction in a new process: what it imports, and the cached topology that lets it skip TensorFlow."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import densenet_slim
from densenet_slim.checkpoints import topology
from densenet_slim.nets import functional
from densenet_slim.utils import hardware
from tests.helpers.evaluation import ROOT, load_pretrained
from tests.helpers.export import VARIANTS, require_format, run_forked

FIXTURE = ROOT / "tests/fixtures/main-job-v1"
PHOTO = FIXTURE / "photos/0.png"
SLOW_PACKAGES = {"tensorflow", "numba", "ml_dtypes", "scipy", "sklearn", "matplotlib"}

needs_kernels = pytest.mark.skipif(not hardware.has_cpu_feature("avx2"), reason="needs AVX2")


def run_python(*arguments):
    """Returns the process's stdout as JSON, and the packages that it imported."""
    command = [sys.executable, "-X", "importtime", *map(str, arguments)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in process.stderr.splitlines()}
    assert "densenet_slim" in packages
    return json.loads(process.stdout), packages


@pytest.mark.parametrize(
    "name", [pytest.param("run", marks=needs_kernels), "exports/model.onnx", "exports/model.tflite"]
)
def test_classify_imports_no_slow_package(name):
    require_format(name.rpartition(".")[2])
    expected = densenet_slim.load_model(FIXTURE / name).predict(PHOTO)  # also fills the cache
    flags = f"--checkpoint_path={FIXTURE / name}", "--output_format=jsonl"
    output, packages = run_python("classify_images.py", *flags, PHOTO)
    assert output["predictions"][0]["probability"] == pytest.approx(expected.probabilities.max(), abs=1e-6)
    assert not packages & SLOW_PACKAGES


@pytest.mark.slow
@needs_kernels
def test_hub_weights_import_no_slow_package():
    checkpoint = load_pretrained("tv_in1k")
    expected = densenet_slim.load_model(checkpoint.source).predict(PHOTO)  # also fills the cache
    flags = f"--checkpoint_path={checkpoint.source}", "--output_format=jsonl"
    output, packages = run_python("classify_images.py", *flags, PHOTO)
    assert output["predictions"][0]["label"] == expected.labels[0] and not packages & SLOW_PACKAGES


@needs_kernels
def test_the_api_imports_no_slow_package_at_a_new_image_size():
    densenet_slim.load_model(FIXTURE / "run")
    model = f"densenet_slim.load_model({str(FIXTURE / 'run')!r}, image_size=(37, 50))"
    output, packages = run_python("-c", f"import densenet_slim; print({model}.embed({str(PHOTO)!r}).tolist())")
    np.testing.assert_allclose(output, densenet_slim.load_model(FIXTURE / "run", image_size=(37, 50)).embed(PHOTO))
    assert not packages & SLOW_PACKAGES


@pytest.mark.parametrize(("variant", "num_classes", "channels"), [("plain", 7, 1), ("imagenet", 0, 3)])
def test_cached_shapes_equal_a_trace_for_other_classes_and_channels(variant, num_classes, channels):
    spec = VARIANTS[variant][0]
    expected = functional.describe_network(spec, num_classes, 40, channels)[0]
    assert list(topology.get_variable_shapes(spec, num_classes, channels).items()) == list(expected.items())


@pytest.mark.slow
def test_an_edit_of_the_network_invalidates_the_cached_topology(tmp_path):
    spec = VARIANTS["bottleneck"][0]
    kernel_name = "net/block1/layer1/x1/Conv/weights"
    assert topology.get_variable_shapes(spec, 2, 3)[kernel_name][3] == 4 * spec.growth  # also fills the cache
    for name in ("densenet_slim", "nets"):
        shutil.copytree(ROOT / name, tmp_path / name)
    path = tmp_path / "nets/densenet.py"
    path.write_text(path.read_text().replace("4 * growth", "3 * growth"))
    program = "from densenet_slim.checkpoints.topology import *; from densenet_slim.nets.specs import *"
    script = tmp_path / "program.py"
    script.write_text(f"{program}; print(get_variable_shapes({spec!r}, 2, 3)[{kernel_name!r}][3])")
    assert run_forked(script).stdout == f"{3 * spec.growth}\n"
