"""Fits a threshold for 90% sensitivity on CIFAR-10's birds and deer, and prints the test set's operating point.

python -m benchmarks.statistics_threshold DIRECTORY_OF_BINARY_BATCHES
"""

import csv
import pathlib
import sys
import tempfile

import numpy as np
from PIL import Image

import densenet_slim

_CLASS_NAMES = {2: "bird", 4: "deer"}
_SPLITS = {"data_batch_1": "train", "data_batch_2": "train", "data_batch_3": "validation", "data_batch_4": "validation"}
_SPLITS |= {"test_batch": "test"}


def write_subset(source: pathlib.Path, table: pathlib.Path) -> None:
    """Writes the two classes' images beside `table`, and lists them in it."""
    rows = [("path", "label", "split")]
    for batch, split in _SPLITS.items():
        records = np.fromfile(next(source.rglob(f"{batch}.bin")), np.uint8).reshape(-1, 3073)
        for index, record in enumerate(records[np.isin(records[:, 0], list(_CLASS_NAMES))]):
            name = f"{batch}_{index}.png"
            Image.fromarray(record[1:].reshape(3, 32, 32).transpose(1, 2, 0)).save(table.with_name(name))
            rows.append((name, _CLASS_NAMES[record[0]], split))
    with table.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def main(source: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        table, data, run = (pathlib.Path(directory, name) for name in ("images/labels.csv", "data", "run"))
        table.parent.mkdir()
        write_subset(pathlib.Path(source), table)
        densenet_slim.convert_dataset(source=table, dataset_dir=data)
        densenet_slim.train_model(
            dataset_dir=data,
            train_dir=run,
            model_name="densenet_bc_10_8",
            num_epochs=6,
            target_sensitivity=0.9,
            positive_class="bird",
        )
        result = densenet_slim.evaluate_model(dataset_dir=data, checkpoint_path=run, report=False)
    for name in ("sensitivity", "specificity", "calibration_error", "calibration_error_without_temperature"):
        print(name, round(result.metrics[name], 4), np.round(result.confidence_intervals[name] or [], 4))


if __name__ == "__main__":
    main(sys.argv[1])
