"""Finds the records that --dataset_name and --dataset_dir denote. Only reading a record imports TensorFlow."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeAlias

from densenet_slim.data import catalog
from densenet_slim.data.records import metadata, record_discovery, record_store, tfds_store
from densenet_slim.data.records.record_store import RecordStore
from densenet_slim.data.settings import RECORDS, DatasetOptions, DataSettings
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

_Opener: TypeAlias = functools.partial[RecordStore]
_PATH_GROUP_SETTINGS = ("group_pattern", "group_namespace")  # which `DatasetReader` applies to stored paths


@files.convert_io_errors()
def check_location(options: DatasetOptions, split_names: Sequence[str] = (), allow_empty: bool = False) -> None:
    """Raises those UserErrors of opening the data set that need no record or image, and for a missing split."""
    opener = locate_store(options, allow_empty)
    for split in split_names if opener.func is record_store.open_converted else ():
        opener().check_split(split)


@files.convert_io_errors()
def check_source_flags(options: DatasetOptions) -> None:
    """If `options` has a flag for class directories or a CSV, lists that source, and raises its reader's UserErrors."""
    if options.encode() and (opener := locate_store(options)).func is _open_source:
        from densenet_slim.data.sources import source_factory

        source_factory.read_user_manifest(*opener.args)


def is_source(options: DatasetOptions) -> bool:
    """Returns whether --dataset_dir is class directories, a table or an .npz file, as opposed to records."""
    return locate_store(options).func is _open_source


def has_only_catalog_entry(options: DatasetOptions) -> bool:
    """Returns whether --dataset_name is a registered data set and --dataset_dir is no directory."""
    has_directory = options.dataset_dir and files.is_directory(files.make_absolute(options.dataset_dir))
    return options.dataset_name in catalog.KNOWN_DATASETS and not has_directory


def locate_store(options: DatasetOptions, allow_empty: bool = False) -> _Opener:
    """Checks `options` against the directory's listing, and returns the function that opens the data.

    With `allow_empty`, a registered data set need not have files that match its pattern.
    """
    name, settings = options.dataset_name or catalog.GENERIC_DATASET_NAME, options.data_settings
    directory = files.make_absolute(options.dataset_dir) if options.dataset_dir else ""
    is_generic, is_tfds = name == catalog.GENERIC_DATASET_NAME, name.startswith(catalog.TFDS_PREFIX)
    stored = metadata.read_metadata(directory) if directory and not is_tfds else None
    if directory and not (is_tfds or name in catalog.KNOWN_DATASETS or stored or metadata.is_incomplete(directory)):
        if opener := _locate_unregistered_records(None if is_generic else name, directory, settings):
            return opener
        if is_generic and files.exists(directory):
            return functools.partial(_open_source, directory, settings)
    catalog.check_name(name)
    if not directory or files.is_directory(directory):
        unchanged = [
            key for key, value in settings.encode().items() if stored and value == (stored.settings or {}).get(key)
        ]
        settings.restrict(None, [*unchanged, *(_PATH_GROUP_SETTINGS if settings.group_pattern else ())])
    if is_tfds:
        data_dir = directory or tfds_store.get_default_data_dir()
        return functools.partial(tfds_store.open_prepared, name.removeprefix(catalog.TFDS_PREFIX), data_dir)
    if not directory:
        raise UserError("--dataset_dir is required")
    if not files.exists(directory):
        raise UserError(f"{directory} does not exist; download_and_convert_data.py creates a data set")
    if stored:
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
    return functools.partial(record_store.open_slim, name, directory)


def _open_source(path: str, settings: DataSettings) -> RecordStore:
    from densenet_slim.data.conversion import converter  # the readers and SciPy would delay a usage error
    from densenet_slim.data.sources import source_factory

    manifest = source_factory.read_user_manifest(path, settings)
    lease = converter.convert_into_cache(path, manifest)
    store = record_store.open_converted(lease.directory)
    return dataclasses.replace(store, source_path=path, settings=manifest.settings.encode(), lease=lease)


def _locate_unregistered_records(prefix: str | None, directory: str, settings: DataSettings) -> _Opener | None:
    """Locates the records in `directory` whose names start with `prefix`, or returns None if there are none."""
    if not files.is_directory(directory) or not (paths := record_discovery.find_shards(directory, prefix)):
        return None
    settings = settings.restrict(RECORDS, _PATH_GROUP_SETTINGS if settings.group_pattern else ())
    if not (prefix or settings.image_key or settings.label_key):
        if record_store.find_slim_shards("imagenet", directory):  # slim's default --dataset_name
            return functools.partial(record_store.open_slim, "imagenet", directory)
        for name in catalog.KNOWN_DATASETS:
            if record_store.find_slim_shards(name, directory):
                raise UserError(f"{directory} has records but no dataset.json; pass --dataset_name={name}")
    return functools.partial(record_discovery.open_records, directory, paths, settings)
