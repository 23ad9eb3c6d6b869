"""Finds the records that --dataset_name and --dataset_dir denote. Only reading a record imports TensorFlow."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeAlias

from densenet_slim.data import catalog
from densenet_slim.data.options import SourceOptions
from densenet_slim.data.records import metadata, record_discovery, record_store, tfds_store
from densenet_slim.data.records.record_store import RecordStore
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

_Opener: TypeAlias = functools.partial[RecordStore]


def open_store(
    name: str | None, dataset_dir: str | None, options: SourceOptions, allow_empty: bool = False
) -> RecordStore:
    """Opens the data set. With `allow_empty`, a registered one need not have files that match its pattern."""
    return _locate_store(name, dataset_dir, options, allow_empty)()


@files.convert_io_errors()
def check_location(
    name: str | None,
    dataset_dir: str | None,
    options: SourceOptions,
    split_names: Sequence[str] = (),
    allow_empty: bool = False,
) -> None:
    """Raises those UserErrors of `open_store` that need no record or image, and for a converted set's missing split."""
    opener = _locate_store(name, dataset_dir, options, allow_empty)
    is_tfds = (name or "").startswith(catalog.TFDS_PREFIX)
    if dataset_dir and not is_tfds and metadata.read_metadata(files.make_absolute(dataset_dir)):
        store = opener()
        for split in split_names:
            store.check_split(split)


@files.convert_io_errors()
def check_source_flags(name: str | None, dataset_dir: str | None, options: SourceOptions) -> None:
    """If `options` has a flag for class directories or a CSV, lists that source, and raises its reader's UserErrors."""
    if options != SourceOptions() and (opener := _locate_store(name, dataset_dir, options, False)).func is _open_source:
        from densenet_slim.data.sources import source_factory

        source_factory.read_user_source(opener.args[0], options, "dataset_dir")


def has_only_catalog_entry(name: str | None, dataset_dir: str | None) -> bool:
    """Returns whether `name` is a registered data set and `dataset_dir` is no directory."""
    return name in catalog.KNOWN_DATASETS and not (dataset_dir and files.is_directory(files.make_absolute(dataset_dir)))


def _locate_store(name: str | None, dataset_dir: str | None, options: SourceOptions, allow_empty: bool) -> _Opener:
    """Checks the arguments against the directory's listing, and returns the function that reads the data."""
    name = name or catalog.GENERIC_DATASET_NAME
    directory = files.make_absolute(dataset_dir) if dataset_dir else ""
    is_generic = name == catalog.GENERIC_DATASET_NAME
    is_registered = name in catalog.KNOWN_DATASETS or name.startswith(catalog.TFDS_PREFIX)
    if directory and not is_registered and not (metadata.read_metadata(directory) or metadata.is_incomplete(directory)):
        if opener := _locate_unregistered_records(None if is_generic else name, directory, options):
            return opener
        if is_generic and files.exists(directory):
            return functools.partial(_open_source, directory, options)
    catalog.check_name(name)
    if not dataset_dir or files.is_directory(directory):
        options.csv.check_unused("--dataset_dir is a CSV")
        options.layout.check_unused()
    if name.startswith(catalog.TFDS_PREFIX):
        data_dir = files.make_absolute(dataset_dir) if dataset_dir else tfds_store.get_default_data_dir()
        return functools.partial(tfds_store.open_prepared, name.removeprefix(catalog.TFDS_PREFIX), data_dir)
    if not dataset_dir:
        raise UserError("--dataset_dir is required")
    if not files.exists(directory):
        raise UserError(f"{directory} does not exist; download_and_convert_data.py creates a data set")
    if metadata.read_metadata(directory):
        return functools.partial(record_store.open_converted, directory, name)
    if metadata.is_incomplete(directory):
        raise UserError(f"the conversion into {directory} has not finished; if it was interrupted, run it again")
    if not files.is_directory(directory):
        raise UserError(f"{directory} is a file, not a directory of {name} records; for a CSV, omit --dataset_name")
    if not allow_empty and not record_store.find_slim_shards(name, directory):
        raise UserError(
            f"{directory} contains no {name} records ({catalog.get_file_pattern(name) % 'train'}); create them with "
            "download_and_convert_data.py or, for a directory of images, omit --dataset_name"
        )
    return functools.partial(record_store.open_slim, name, directory, options.version_1)


def _open_source(path: str, options: SourceOptions) -> RecordStore:
    from densenet_slim.data.conversion import converter  # the readers and SciPy would delay a usage error

    lease = converter.convert_into_cache(path, options)
    return dataclasses.replace(record_store.open_converted(lease.directory), source_path=path, lease=lease)


def _locate_unregistered_records(prefix: str | None, directory: str, options: SourceOptions) -> _Opener | None:
    """Locates the records in `directory` whose names start with `prefix`, or returns None if there are none."""
    if not files.is_directory(directory) or not (paths := record_discovery.find_shards(directory, prefix)):
        return None
    options.csv.check_unused("--dataset_dir is a CSV")
    options.layout.check_unused(allowed=["image_key", "label_key"])
    if not (prefix or options.layout.image_key or options.layout.label_key):
        if record_store.find_slim_shards("imagenet", directory):  # slim's default --dataset_name.
            return functools.partial(record_store.open_slim, "imagenet", directory, options.version_1)
        for name in catalog.KNOWN_DATASETS:
            if record_store.find_slim_shards(name, directory):
                raise UserError(f"{directory} has records but no dataset.json; pass --dataset_name={name}")
    return functools.partial(record_discovery.open_records, directory, paths, options.layout)
