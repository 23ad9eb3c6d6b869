"""Opens a `Dataset` from a data set name and a directory."""

import dataclasses
from typing import Any

import tensorflow as tf

from densenet_slim.data import catalog, store_factory
from densenet_slim.data.dataset import Dataset
from densenet_slim.data.options import PER_IMAGE, SourceOptions, format_intensity_range
from densenet_slim.data.records.decoder import Decoder
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

_DEFAULT_OPTIONS = SourceOptions()


@files.convert_io_errors()
def get_dataset(
    name: str | None,
    split_name: str,
    dataset_dir: str,
    file_pattern: str | None = None,
    reader: Any = None,
    options: SourceOptions = _DEFAULT_OPTIONS,
) -> Dataset:
    """Opens one split.

    Args:
        name: A key of `datasets_map`, `tfds:NAME`, the prefix of record files, or None (or 'folder') to detect the
            contents of `dataset_dir`.
        split_name: Such as 'train', 'validation' or 'test'.
        dataset_dir: Converted data, slim's records, TFDS's data_dir, or class directories or a CSV, which are
            converted into the user's cache on first use.
        file_pattern: Overrides the names of the record files, with %s for the split.
        reader: Stored as `Dataset.reader`, for slim's DatasetDataProvider.
        options: The converter's options for class directories or a CSV.

    Returns:
        The split, with its index loaded and its labels validated.

    Raises:
        UserError: The name or the split is unknown, the files are missing or corrupt, or `options` do not apply.
    """
    store = store_factory.open_store(name, dataset_dir, options, allow_empty=bool(file_pattern))
    if store.intensity_range and options.intensity_range not in (None, store.intensity_range):
        raise UserError(
            f"{dataset_dir} was converted with --intensity_window={format_intensity_range(store.intensity_range)}, but "
            f"--intensity_window={format_intensity_range(options.intensity_range)} is required; convert it again with "
            "that flag, or pass its source as --dataset_dir"
        )
    if file_pattern:
        pattern = file_pattern.replace("%s", split_name)
        if not (shards := files.list_matching_files(store.directory, pattern)):
            raise UserError(f"no file in {store.directory} matches {pattern}")
        store = dataclasses.replace(store, shards={split_name: shards}, expected_sizes={})
    index = store.get_index(split_name)
    return Dataset(
        name=store.name,
        split=split_name,
        class_names=store.class_names,
        flip=catalog.is_flip_invariant(store.name),
        data_sources=store.shards[split_name],
        reader=reader or tf.compat.v1.TFRecordReader,
        decoder=Decoder(store.layout, index),
        index=index,
        split_origin=store.get_split_origin(split_name),
        is_unsplit=store.is_unsplit,
        split_seed=store.split_seed,
        intensity_range=store.intensity_range if isinstance(store.intensity_range, tuple) else None,
        input_paths=store.list_input_paths(),
        is_scaled_per_image=store.intensity_range == PER_IMAGE,
        lease=store.lease,
    )


@files.convert_io_errors()
def list_split_names(name: str | None, dataset_dir: str, options: SourceOptions = _DEFAULT_OPTIONS) -> tuple[str, ...]:
    """Returns the names of the labeled splits in `dataset_dir`. Arguments and errors are those of `get_dataset`."""
    store = store_factory.open_store(name, dataset_dir, options)
    return tuple(filter(store.is_labeled, store.shards) if store.name.startswith(catalog.TFDS_PREFIX) else store.shards)


@files.convert_io_errors()
def get_class_names(name: str | None, dataset_dir: str | None, options: SourceOptions = _DEFAULT_OPTIONS) -> list[str]:
    """Returns the name of each class id. A registered data set needs neither records nor `dataset_dir`."""
    if store_factory.has_only_catalog_entry(name, dataset_dir):
        return catalog.KNOWN_DATASETS[name or ""].get_class_names()
    return store_factory.open_store(name, dataset_dir, options, allow_empty=True).class_names
