"""Runs the commands in the table of docs/data.md on a stand-in for each data set."""

import pathlib
import re
import shlex

import pytest

import densenet_slim
from tests.helpers import layouts
from tests.helpers.data import decode_images, open_split, private_cache  # noqa: F401

DOCS = (pathlib.Path(__file__).parents[2] / "docs/data.md").read_text()
COMMANDS = dict(re.findall(r"^\| ([^|]+) \| `densenet-slim convert (.+?)` \|", DOCS, re.MULTILINE))
WRITERS = {
    "NIH ChestX-ray14": (layouts.write_nih, "the column 'Patient ID': 12 groups"),
    "CheXpert": (layouts.write_chexpert, "the patient directory: 8 groups"),
    "ISIC 2019": (layouts.write_isic, "the column 'lesion_id' of ISIC_2019_Training_Metadata.csv: 3 groups; 6 images"),
    "HAM10000": (layouts.write_ham10000, "the column 'lesion_id': 8 groups"),
    "RSNA Pneumonia": (layouts.write_rsna, "the column 'patientId': 8 groups"),
    "Tiny-ImageNet": (layouts.write_tiny_imagenet, "nothing"),
    "Roboflow export": (layouts.write_roboflow, "nothing"),
    "Kaggle CSV": (layouts.write_kaggle, "nothing"),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse_flags(name):
    return dict(argument.removeprefix("--").split("=", 1) for argument in shlex.split(COMMANDS[name]))


def test_every_documented_command_is_tested():
    assert set(COMMANDS) == {*WRITERS, "MedMNIST"}


@pytest.mark.parametrize("name", WRITERS)
def test_the_documented_command_gives_each_image_its_label_and_split(name, tmp_path, capsys):
    flags, (write_layout, group_summary) = parse_flags(name), WRITERS[name]
    expected = write_layout(tmp_path / pathlib.Path(flags["source"]).parts[0])
    result = densenet_slim.convert_dataset(**flags)
    assert layouts.read_dataset(result.dataset_dir) == expected
    assert f"Grouped by {group_summary}" in capsys.readouterr().err
    train, validation = (set(open_split(result.dataset_dir, split).group_hashes) for split in ("train", "validation"))
    assert train & validation <= {0}


def test_the_documented_command_converts_arrays():
    flags = parse_flags("MedMNIST")
    layouts.write_medmnist(flags["source"])
    result = densenet_slim.convert_dataset(**flags)
    assert result.split_counts == {"train": 6, "validation": 6, "test": 6}
    for split in result.split_counts:
        dataset = open_split(result.dataset_dir, split)
        assert [image[0, 0, 0] for image in decode_images(dataset)] == dataset.labels.tolist()


@pytest.mark.parametrize("name", ["HAM10000", "RSNA Pneumonia", "Kaggle CSV"])
def test_the_directory_gives_the_same_data_as_its_table(name, tmp_path):
    expected = WRITERS[name][0](tmp_path / "in")
    assert layouts.read_dataset(tmp_path / "in") == expected
