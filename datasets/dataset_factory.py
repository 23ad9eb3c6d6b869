"""Slim's data set factory. To register a data set, add a `DatasetSpec` to `datasets_map` at the end of this file.

The scripts import this module before they parse flags, so it does not import TensorFlow until it is called.
"""

from typing import Any

from densenet_slim.data.catalog import KNOWN_DATASETS, DatasetSpec
from densenet_slim.data.settings import DataSettings

datasets_map: dict[str, DatasetSpec] = KNOWN_DATASETS


def get_dataset(
    name: str | None,
    split_name: str,
    dataset_dir: str,
    file_pattern: str | None = None,
    reader: Any = None,
    options: DataSettings | None = None,
) -> Any:
    """Returns one split as a `Dataset`. `densenet_slim.data.factory.get_dataset` documents the arguments."""
    from densenet_slim.data import factory

    return factory.get_dataset(name, split_name, dataset_dir, file_pattern, reader, options)
