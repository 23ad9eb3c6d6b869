"""The CPU kernels in a new process, from a copy of the package, with none of the commands' environment variables."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from densenet_slim.utils import hardware
from tests.helpers.forked_command import ForkedCommand
from tests.helpers.training import wait_for_exit

ROOT = pathlib.Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hardware.has_cpu_feature("avx2"), reason="needs AVX2")]


def copy_package(directory):
    for name in ("densenet_slim", "nets", "tests/helpers"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "tests/backends/run_kernels.py", directory)
    return directory / "densenet_slim/backends/cpu"


def create_environment(directory):
    prefixes = "TF_", "OMP_", "GLIBC_", "NUMBA_", "XDG_", "PYTHONPATH"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    return environment | {"HOME": str(directory / "home")}


def run_kernels(directory):
    """Returns the smallest outputs of two training runs and two inference runs."""
    command, environment = [sys.executable, "run_kernels.py"], create_environment(directory)
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def fork_kernels(directory):
    """`run_kernels` without the import of TensorFlow and Numba."""
    process = ForkedCommand([str(directory / "run_kernels.py")], create_environment(directory))
    return json.loads(wait_for_exit(process).splitlines()[-1])


@pytest.fixture(scope="module")
def used_package(tmp_path_factory):
    """The directory of a copy that has run once, and that run's outputs."""
    directory = tmp_path_factory.mktemp("package")
    copy_package(directory)
    return directory, run_kernels(directory)


def test_kernels_run_twice_and_from_concurrent_threads(used_package):
    assert used_package[1] == [0, 0, 0, 0]


def test_an_edit_of_a_helper_module_invalidates_the_cached_kernels(used_package):
    path = used_package[0] / "densenet_slim/backends/cpu/simd.py"
    assert list(used_package[0].glob("home/.cache/densenet-slim/kernels/*"))
    assert list(path.parent.glob("training/__pycache__/*apply_batch_norm_relu*.nbi"))
    path.write_text(path.read_text().replace('fcmp_unordered(">"', 'fcmp_unordered("!="'))  # ReLU becomes the identity
    assert max(fork_kernels(used_package[0])) < 0


def test_kernels_run_without_a_writable_cache_directory(tmp_path):
    # Files in place of the directories make them unwritable for root too.
    for path in copy_package(tmp_path).rglob("__init__.py"):
        path.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    assert fork_kernels(tmp_path) == [0, 0, 0, 0]
