"""The examples of docs/slim.md and docs/api.md, extracted from the pages."""

import csv
import dataclasses
import json
import pathlib
import re
import shutil

import numpy as np
import pytest

import densenet_slim
from tests.helpers.training import ROOT, make_images, run_command_line


def extract_code_blocks(page, heading):
    section = re.split(r"\n## ", (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2])[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def execute_example(page, heading):
    names = {}
    exec(extract_code_blocks(page, heading)[0], names)
    return names


@pytest.mark.slow
def test_slim_factories_example():
    predictions = execute_example("slim.md", "Slim's Python API")["predictions"]
    assert predictions.shape == (1, 10) and predictions.sum() == pytest.approx(1)


@pytest.mark.slow
def test_backbone_example():
    assert execute_example("slim.md", "DenseNet as a backbone")["features"].shape == (1, 28, 28, 1024)


@pytest.mark.slow
def test_added_network_trains_evaluates_classifies_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network, registration, commands = extract_code_blocks("slim.md", "Adding a network")
    for name in ("densenet_slim", "nets", "datasets", "preprocessing"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for script in ROOT.glob("*.py"):
        shutil.copy(script, tmp_path)
    (tmp_path / "nets/smallnet.py").write_text(network)
    with open(tmp_path / "nets/nets_factory.py", "a") as file:
        file.write(registration)
    make_images(tmp_path / "photos", counts=(40, 40, 40), side=32)
    for command in commands.splitlines():
        run_command_line(command)

    assert json.loads((tmp_path / "eval/metrics.json").read_text())["accuracy"] > 0.9
    with open(tmp_path / "predictions.csv") as file:
        rows = list(csv.DictReader(file))
    paths, labels = [tmp_path / row["path"] for row in rows], [row["label"] for row in rows]
    assert len(rows) == 120 and np.mean([path.parent.name for path in paths] == np.array(labels)) > 0.9
    assert list(densenet_slim.load_model(tmp_path / "smallnet.pb").predict(paths).labels) == labels


@pytest.mark.slow
def test_api_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(make_images(pathlib.Path("photos")) / "class1/0.PNG", "new_photo.jpg")
    source = extract_code_blocks("api.md", "Python API")[0]
    names = {}
    exec(source.replace("num_epochs=10", "num_epochs=40, model_name='densenet_bc_10_4'"), names)
    assert list(names["predictions"].labels) == ["class1"] and names["scores"].accuracy > 0.9
    page = (ROOT / "docs/api.md").read_text()
    for result in (names["run"], names["scores"], names["export"]):
        assert all(f"`{field.name}`" in page for field in dataclasses.fields(result))
