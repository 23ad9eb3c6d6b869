"""The wheel: its layout, and the main job from an installed copy beside other packages called datasets and nets."""

import os
import pathlib
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

import nets.nets_factory
from densenet_slim.nets import nets_factory
from tests.helpers.training import ROOT, make_images


def build_distribution(target, source_directory, output_directory):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", output_directory]
    subprocess.run(command, cwd=source_directory, check=True)
    return next(output_directory.iterdir())


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    return build_distribution("wheel", ROOT, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def site_directory(wheel_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*command, "--target", directory, wheel_path], check=True)
    for name, source in {"datasets": "load_dataset = None", "nets": "raise ImportError('not ours')"}.items():
        (directory / name).mkdir()
        (directory / name / "__init__.py").write_text(source)
    return directory


def run_installed(site_directory, working_directory, *arguments):
    """Runs Python without the variables that conftest.py sets, and returns its standard output."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "OMP_"))}
    environment["PYTHONPATH"] = str(site_directory)
    command = [sys.executable, *arguments]
    process = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def list_files(wheel_path):
    with zipfile.ZipFile(wheel_path) as wheel:
        return set(wheel.namelist())


def test_checkout_has_one_registry_under_both_names():
    assert nets_factory is nets.nets_factory


def test_wheel_has_one_top_level_package(wheel_path):
    names = list_files(wheel_path)
    assert {name.split("/")[0].partition("-")[0] for name in names} == {"densenet_slim"}
    expected = ["nets/densenet.py", "datasets/dataset_factory.py", "preprocessing/preprocessing_factory.py", "py.typed"]
    expected += ["evaluation/report/report.html", "checkpoints/imagenet_classes.txt"]
    assert {f"densenet_slim/{name}" for name in expected} <= names


def test_the_checkout_has_no_symbolic_link():
    directories = [ROOT / name for name in ("densenet_slim", "nets", "datasets", "preprocessing", "scripts")]
    assert not [path for directory in directories for path in directory.rglob("*") if path.is_symlink()]


@pytest.mark.slow
def test_an_editable_installation_exposes_one_package(tmp_path):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*command, "--target", tmp_path / "site", "--editable", ROOT], check=True)
    program = """
import importlib.util, site
site.addsitedir("site")
from densenet_slim.datasets import dataset_factory
from densenet_slim.nets import nets_factory
print(nets_factory.__file__, *filter(importlib.util.find_spec, ["nets", "datasets", "preprocessing", "tests"]))
"""
    assert run_installed("", tmp_path, "-I", "-c", program).split() == [str(ROOT / "nets" / "nets_factory.py")]


def test_source_distribution_builds_the_same_wheel(wheel_path, tmp_path):
    with tarfile.open(build_distribution("sdist", ROOT, tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    rebuilt_path = build_distribution("wheel", next((tmp_path / "source").iterdir()), tmp_path / "wheel")
    assert list_files(rebuilt_path) == list_files(wheel_path)


@pytest.mark.slow
def test_installed_package_runs_the_main_job_on_the_numba_kernels(site_directory, tmp_path):
    make_images(tmp_path / "images")
    program = shutil.copy(pathlib.Path(__file__).with_name("installed_main_job.py"), tmp_path)
    output = run_installed(site_directory, tmp_path, program)
    assert f"densenet_slim.nets.nets_factory {site_directory}/densenet_slim/nets/nets_factory.py" in output
    command = [site_directory / "bin" / "densenet-slim", "classify", "--checkpoint_path=model.pb", "--top_k=1"]
    assert run_installed(site_directory, tmp_path, *command, "images/class2/0.PNG").split()[-1] == "class2"
