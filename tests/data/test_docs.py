"""Runs the examples of docs/slim.md that read and add data sets."""

import os
import pathlib
import re
import shutil

import pytest

from datasets import dataset_factory
from densenet_slim.data import catalog
from densenet_slim.utils.errors import UserError
from tests.helpers.data import (
    encode_image,
    make_image_directories,
    make_noise,
    make_slim_example,
    private_cache,  # noqa: F401
    run_convert,
    write_records,
)
from tests.helpers.training import run_command_line

ROOT = pathlib.Path(__file__).parents[2]


def read_example(section, language, index=0):
    text = (ROOT / "docs" / "slim.md").read_text().split(f"\n## {section}\n")[1]
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)[index]


@pytest.fixture
def birds_directory(tmp_path):
    directory = tmp_path / "data" / "birds"
    directory.mkdir(parents=True)
    for split, count in {"train": 24, "test": 7}.items():
        records = [make_slim_example(encode_image(make_noise([count, index])), index % 3) for index in range(count)]
        write_records(directory / f"birds_{split}_0.tfrecord", records)
    return directory


@pytest.fixture
def registered_birds():
    exec(read_example("Adding a data set", "python"), dict(vars(dataset_factory)))
    yield
    del catalog.KNOWN_DATASETS["birds"]


def test_the_get_dataset_example(tmp_path, monkeypatch):
    make_image_directories(tmp_path / "photos", {"cat": 10, "dog": 10})
    run_convert(tmp_path / "photos", tmp_path / "data" / "photos")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(read_example("Slim's Python API", "python", 1), namespace)
    dataset = namespace["dataset"]
    assert (dataset.num_samples, dataset.class_names, len(list(dataset.all_encoded()))) == (18, ["cat", "dog"], 18)


def test_a_registered_data_set_is_read_and_converted(registered_birds, birds_directory, tmp_path):
    dataset = dataset_factory.get_dataset("birds", "test", str(birds_directory))
    assert (dataset.class_names, dataset.labels.tolist()) == (["finch", "robin", "wren"], [0, 1, 2, 0, 1, 2, 0])
    make_image_directories(tmp_path / "photos", {"finch": 10, "robin": 10, "wren": 10})
    converted = dataset_factory.get_dataset(
        "birds", "train", run_convert(tmp_path / "photos", tmp_path / "out", "birds")
    )
    assert (converted.num_samples, converted.data_sources) == (
        27,
        [f"{tmp_path}/out/birds_train_00000-of-00001.tfrecord"],
    )
    with pytest.raises(UserError, match="--dataset_name=birds needs --source"):
        run_convert(None, tmp_path / "other", "birds")


@pytest.mark.parametrize("entry", [os, catalog.DatasetSpec("birds.tfrecord", ["a", "b"])], ids=["module", "pattern"])
def test_an_invalid_entry_is_rejected(entry, birds_directory, monkeypatch):
    monkeypatch.setitem(dataset_factory.datasets_map, "birds", entry)
    with pytest.raises(UserError, match="must be a DatasetSpec whose file_pattern has one %s"):
        dataset_factory.get_dataset("birds", "train", str(birds_directory))


@pytest.mark.slow
def test_the_scripts_train_and_evaluate_a_data_set_added_to_the_factory(birds_directory, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "datasets", tmp_path / "datasets")
    for script in ("train_image_classifier.py", "eval_image_classifier.py"):
        shutil.copy(ROOT / script, tmp_path)
    with open(tmp_path / "datasets" / "dataset_factory.py", "a") as file:
        file.write(read_example("Adding a data set", "python"))
    monkeypatch.chdir(tmp_path)
    for command in read_example("Adding a data set", "sh").replace("\\\n", "").splitlines():
        run_command_line(command)
    (scores,) = tmp_path.glob("runs/birds/*/scores.csv")
    assert len(scores.read_text().splitlines()) == 1 + 7
    assert all(name in scores.with_name("classes.csv").read_text() for name in ("finch", "robin", "wren"))
