"""The real data sets that fine-tuning is measured on, as tables of image files."""

import csv
import gzip
import hashlib
import pathlib
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks import inputs
from benchmarks.context import BenchmarkContext

_TEST_COUNT = 1000
_RADIOGRAPH_SIDE = 256
_NIH_PATH = "coursera-ai-for-medicine-specialization/AI for Medical Diagnosis/Week 1/nih"
_NIH_FINDINGS = ("Atelectasis", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumothorax")  # the six most frequent
Row = dict[str, str]  # `path`, then `label` or one column for each finding, and `group` if there are patients


class Tables(NamedTuple):
    """A case trains on a prefix of `train`."""

    train: list[Row]
    test: list[Row]


def _read_csv(path: pathlib.Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_csv(path: pathlib.Path, rows: list[Row]) -> pathlib.Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def _interleave_classes(labels: np.ndarray) -> np.ndarray:
    """Returns the indices of each class's first example, then those of each class's second, and so on."""
    return np.argsort([np.sum(labels[:index] == label) for index, label in enumerate(labels)], kind="stable")


def _write_arrays(directory: pathlib.Path, images: np.ndarray, labels: np.ndarray) -> list[Row]:
    directory.mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index}.png")
    return [{"path": str(directory / f"{i}.png"), "label": f"class{labels[i]}"} for i in _interleave_classes(labels)]


def _write_radiograph(directory: pathlib.Path, source: pathlib.Path) -> str:
    image = Image.open(source).convert("L")
    image.resize((_RADIOGRAPH_SIDE,) * 2, Image.Resampling.BICUBIC).save(path := directory / f"{source.name}.png")
    return str(path)


def _list_food(context: BenchmarkContext, directory: pathlib.Path) -> Tables:
    def list_rows(split: str) -> list[Row]:
        names = (root / "meta" / f"{split}.txt").read_text().split()
        labels = np.array([name.partition("/")[0] for name in names])
        return [{"path": f"{root}/images/{names[i]}.jpg", "label": str(labels[i])} for i in _interleave_classes(labels)]

    root = context.real_data_dir / "food_mnist"
    return Tables(list_rows("train"), list_rows("test")[:_TEST_COUNT])


def _list_fashion(context: BenchmarkContext, directory: pathlib.Path) -> Tables:
    def list_rows(split: str, count: int) -> list[Row]:
        images, labels = (
            np.frombuffer(gzip.decompress((root / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
            for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
        )
        return _write_arrays(directory / split, images.reshape(-1, 28, 28)[:count], labels[:count])

    root = context.real_data_dir / "fashion-mnist"
    return Tables(list_rows("train", 3000), list_rows("t10k", _TEST_COUNT))


def _list_cifar(context: BenchmarkContext, directory: pathlib.Path) -> Tables:
    def list_rows(name: str, count: int) -> list[Row]:
        images, labels = inputs.read_cifar_batches(context, name)
        return _write_arrays(directory / name, images[:count], labels[:count])

    return Tables(list_rows("data_batch_2", 3000), list_rows("test_batch", _TEST_COUNT))


def _list_rare_trucks(context: BenchmarkContext, directory: pathlib.Path) -> Tables:
    """CIFAR-10's cars, with 8% trucks among them. The test set is balanced."""

    def list_rows(name: str, car_count: int, truck_count: int) -> list[Row]:
        images, labels = inputs.read_cifar_batches(context, name)
        indices = [*np.flatnonzero(labels == 1)[:car_count], *np.flatnonzero(labels == 9)[:truck_count]]
        return _write_arrays(directory / name, images[indices], labels[indices])

    return Tables(list_rows("data_batch_4", 460, 40), list_rows("test_batch", _TEST_COUNT // 2, _TEST_COUNT // 2))


def _list_covid(context: BenchmarkContext, directory: pathlib.Path) -> Tables:
    """COVID-19 or another finding, in frontal radiographs. Three tenths of the patients are the test set."""
    root, tables, digests = context.real_data_dir / "covid-chestxray-dataset", Tables([], []), set()
    for row in _read_csv(root / "metadata.csv"):
        if row["modality"] != "X-ray" or row["view"] == "L" or row["finding"] == "todo":
            continue
        source, patient = root / "images" / row["filename"], row["patientid"].rstrip("abcdef")
        if (digest := hashlib.md5(source.read_bytes()).digest()) not in digests:  # some are listed under two patients
            digests.add(digest)
            label = "covid" if "COVID" in row["finding"] else "other"
            is_test = int(hashlib.md5(patient.encode()).hexdigest(), 16) % 10 < 3
            tables[is_test].append({"path": _write_radiograph(directory, source), "label": label, "group": patient})
    return tables


def _list_nih(context: BenchmarkContext, directory: pathlib.Path) -> Tables:
    def list_rows(name: str) -> list[Row]:
        return [
            {"path": _write_radiograph(directory, root / "images-small" / row["Image"]), "group": row["PatientId"]}
            | {finding: row[finding] for finding in _NIH_FINDINGS}
            for row in _read_csv(root / name)
        ]

    root = context.real_data_dir / _NIH_PATH
    test = list_rows("test.csv")
    test_patients = {row["group"] for row in test}
    return Tables([row for row in list_rows("train-small.csv") if row["group"] not in test_patients], test)


_SETS: dict[str, Callable[[BenchmarkContext, pathlib.Path], Tables]] = {
    "Food": _list_food,
    "Fashion-MNIST": _list_fashion,
    "CIFAR-10": _list_cifar,
    "8% trucks": _list_rare_trucks,
    "COVID-19": _list_covid,
    "NIH": _list_nih,
}


def prepare_tables(context: BenchmarkContext, name: str) -> Tables:
    """Returns the rows of the set `name`. Its files are written to the work directory on first use."""
    directory = context.work_dir / "fine_tuning_sets" / name
    paths = [directory / f"{split}.csv" for split in Tables._fields]
    if not paths[-1].exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        for path, rows in zip(paths, _SETS[name](context, directory), strict=True):
            write_csv(path, rows)
    return Tables(*map(_read_csv, paths))


def encode_labels(rows: list[Row]) -> tuple[list[str], np.ndarray]:
    """Returns the class names, and the labels as a matrix of zeros and ones, [rows, classes]."""
    if "label" in rows[0]:
        names = sorted({row["label"] for row in rows})
        return names, np.array([[row["label"] == name for name in names] for row in rows], int)
    return list(_NIH_FINDINGS), np.array([[int(row[name]) for name in _NIH_FINDINGS] for row in rows])
