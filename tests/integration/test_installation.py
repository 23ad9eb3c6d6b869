"""Installation from a clone without symbolic links, as a wheel, from a git URL and as an editable checkout."""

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


def install_package(target_directory, *arguments):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*command, "--no-compile", "--target", target_directory, *arguments], check=True)
    return target_directory


def run_git(directory, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
    return subprocess.run(command, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def clone_directory(tmp_path_factory):
    """A clone with core.symlinks=false of the working tree, including its uncommitted changes."""
    origin, directory = tmp_path_factory.mktemp("origin"), tmp_path_factory.mktemp("clone")
    run_git(origin, "init", "-q")
    tracked_names = {path.partition("/")[0] for path in run_git(ROOT, "ls-files").splitlines()}
    run_git(origin, f"--work-tree={ROOT}", "add", *(name for name in tracked_names if (ROOT / name).exists()))
    run_git(origin, "commit", "-qm", "Snapshot")
    run_git(directory, "clone", "-q", "--config=core.symlinks=false", origin, ".")
    return directory


@pytest.fixture(scope="module")
def wheel_path(clone_directory, tmp_path_factory):
    return build_distribution("wheel", clone_directory, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def site_directory(wheel_path, tmp_path_factory):
    """The installed wheel, beside other packages called datasets and nets."""
    directory = install_package(tmp_path_factory.mktemp("site"), wheel_path)
    # Reuses the checkout's Numba cache. test_cpu_installation.py compiles in a copy of the package.
    for path in (ROOT / "densenet_slim").rglob("*.nb[ic]"):
        (destination := directory / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination)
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


def test_the_clone_equals_the_checkout_because_neither_has_a_symbolic_link(clone_directory):
    modes = {line.split()[0] for line in run_git(clone_directory, "ls-files", "--stage").splitlines()}
    assert modes == {"100644", "100755"}


@pytest.mark.slow
def test_a_git_url_installs_the_wheels_files(clone_directory, wheel_path, tmp_path):
    site = install_package(tmp_path / "site", f"git+{clone_directory.as_uri()}")
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "densenet_slim"}
    paths = filter(pathlib.Path.is_file, (site / "densenet_slim").rglob("*"))
    with zipfile.ZipFile(wheel_path) as wheel:
        expected = {name: wheel.read(name) for name in wheel.namelist() if name.startswith("densenet_slim/")}
    assert {str(path.relative_to(site)): path.read_bytes() for path in paths} == expected


@pytest.mark.slow
def test_an_editable_installation_exposes_one_package_and_runs_the_main_job(tmp_path):
    install_package(tmp_path / "site", "--editable", ROOT)
    make_images(tmp_path / "images")
    program = """
import importlib.util, site
site.addsitedir("site")
import densenet_slim
densenet_slim.convert_dataset(source="images", dataset_dir="data", validation_fraction=0.25)
densenet_slim.train_model(dataset_dir="data", train_dir="run", model_name="densenet_bc_10_4", max_number_of_steps=2)
assert densenet_slim.evaluate_model(checkpoint_path="run", dataset_dir="data", report=False).count == 14
densenet_slim.export_model(checkpoint_path="run", output_file="model.pb")
assert densenet_slim.load_model("model.pb").predict("images/class0/0.PNG").logits.shape == (1, 3)
from densenet_slim.datasets import dataset_factory
from densenet_slim.nets import nets_factory
print(nets_factory.__file__, *filter(importlib.util.find_spec, ["nets", "datasets", "preprocessing", "tests"]))
"""
    assert run_installed("", tmp_path, "-I", "-c", program).splitlines()[-1] == str(ROOT / "nets" / "nets_factory.py")


def test_source_distribution_builds_the_same_wheel(clone_directory, wheel_path, tmp_path):
    with tarfile.open(build_distribution("sdist", clone_directory, tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    rebuilt_path = build_distribution("wheel", next((tmp_path / "source").iterdir()), tmp_path / "wheel")
    assert list_files(rebuilt_path) == list_files(wheel_path)


@pytest.mark.slow
def test_installed_package_runs_the_main_job_on_the_numba_kernels(site_directory, tmp_path):
    make_images(tmp_path / "images")
    program = shutil.copy(pathlib.Path(__file__).with_name("installed_main_job.py"), tmp_path)
    output = run_installed(site_directory, tmp_path, program)
    assert f"densenet_slim.nets.nets_factory {site_directory}/densenet_slim/nets/nets_factory.py" in output
    command = [site_directory / "bin" / "densenet-slim", "classify", "--checkpoint_path=run", "--top_k=1"]
    assert run_installed(site_directory, tmp_path, *command, "images/class2/0.PNG").split()[-1] == "class2"
