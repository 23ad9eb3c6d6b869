"""Opens a `Dataset` from a data set name and a directory."""

import dataclasses
import functools
import os
from typing import Any

import numpy as np
import tensorflow as tf

from densenet_slim import tasks
from densenet_slim.data import catalog, identity, store_factory
from densenet_slim.data.dataset import Dataset
from densenet_slim.data.records.decoder import Decoder
from densenet_slim.data.records.record_store import RecordStore
from densenet_slim.data.settings import GROUP_SETTINGS, PER_IMAGE, DatasetOptions, DataSettings, format_intensity_range
from densenet_slim.data.sources import path_patterns
from densenet_slim.utils import files
from densenet_slim.utils.errors import InapplicableSettingError, UserError


class DatasetReader:
    """Opens each split of `store` once, with `settings`.

    Raises:
        UserError: If the records were converted with settings that contradict `settings`.
    """

    def __init__(self, store: RecordStore, settings: DataSettings) -> None:
        self.store, self._settings = store, settings
        self._splits: dict[str, Dataset] = {}
        window = settings.intensity_range
        if store.intensity_range and window not in (None, store.intensity_range):
            raise UserError(
                f"{store.directory} was converted with --intensity_window="
                f"{format_intensity_range(store.intensity_range)}, but --intensity_window="
                f"{format_intensity_range(window)} is required; convert it again with that flag, or pass its "
                "source as --dataset_dir"
            )
        self._task = store.task
        if (task_class := tasks.TASKS[settings.label_mode or store.task.name]).label_key == store.task.label_key:
            self._task = task_class.decode(store.task.encode())
        elif "label_mode" not in settings.inherited:
            raise UserError(f"--label_mode={settings.label_mode}, but {store.directory} has {store.task.title} records")
        self._stored = DataSettings(**store.settings or {})
        self._regroups = not store.lease and self._should_regroup()

    def _should_regroup(self) -> bool:
        """Returns whether --group_pattern must be applied to the records' paths.

        Raises UserError if the run's group ids would not match the records', so that its groups would pass as unseen.
        """
        settings, stored = self._settings, self._stored
        is_other_source = stored.group_namespace not in (None, settings.group_namespace)
        if settings.group_pattern not in (None, "none"):
            return not (is_other_source and "group_pattern" in settings.inherited)
        names = [name for name in GROUP_SETTINGS if getattr(settings, name) != getattr(stored, name)]
        if (
            settings.inherited.intersection(GROUP_SETTINGS[:2])
            and settings.detects_groups
            and names
            and not is_other_source
        ):
            run, records = (
                " ".join(f"--{x}={getattr(each, x)}" for x in names if getattr(each, x)) or "no group flag"
                for each in (settings, stored)
            )
            raise UserError(
                f"the run grouped its images with {run}, but {self.store.directory} was converted with {records}, so "
                "its groups cannot be matched with the run's. Convert it again as the run did, pass its source as "
                "--dataset_dir or, if it shares no group with the run, pass --group_column=none"
            )
        return False

    @functools.cached_property
    @files.convert_io_errors()
    def split_names(self) -> tuple[str, ...]:
        """The names of the labeled splits."""
        store = self.store
        return tuple(
            filter(store.is_labeled, store.shards) if store.name.startswith(catalog.TFDS_PREFIX) else store.shards
        )

    def open_split(self, split: str) -> Dataset:
        """Returns the result of `read_split`, which is called once."""
        return self._splits.get(split) or self._splits.setdefault(split, self.read_split(split))

    @files.convert_io_errors()
    def read_split(self, split: str, reader: Any = None) -> Dataset:
        """Returns `split`, with its index loaded and its labels validated."""
        store, index, settings = self.store, self.store.get_index(split), self._stored
        if self._regroups:
            pattern, namespace = self._settings.group_pattern or "", self._settings.group_namespace
            try:
                hashes = identity.hash_groups(
                    path_patterns.match_paths("group_pattern", pattern, index.list_filenames()), namespace
                )
                index = dataclasses.replace(index, group_hashes=np.where(hashes, hashes, index.group_hashes))
                settings = dataclasses.replace(
                    settings, group_column=None, group_pattern=pattern, group_namespace=namespace
                )
            except InapplicableSettingError:
                if "group_pattern" not in self._settings.inherited:
                    raise
        return Dataset(
            name=store.name,
            split=split,
            task=self._task,
            flip=catalog.is_flip_invariant(store.name),
            data_sources=store.shards[split],
            reader=reader or tf.compat.v1.TFRecordReader,
            decoder=Decoder(store.layout, index),
            index=index,
            split_origin=store.get_split_origin(split),
            is_unsplit=store.is_unsplit,
            split_seed=store.split_seed,
            intensity_range=store.intensity_range if isinstance(store.intensity_range, tuple) else None,
            input_paths=store.list_input_paths(),
            settings=settings,
            source_path=store.source_path,
            is_scaled_per_image=store.intensity_range == PER_IMAGE,
            lease=store.lease,
        )


@files.convert_io_errors()
def open_reader(options: DatasetOptions, allow_empty: bool = False) -> DatasetReader:
    """Opens the data set of `options`. With `allow_empty`, a registered one need not have records."""
    return DatasetReader(store_factory.locate_store(options, allow_empty)(), options.data_settings)


@files.convert_io_errors()
def get_dataset(
    name: str | None,
    split_name: str,
    dataset_dir: str | os.PathLike[str],
    file_pattern: str | None = None,
    reader: Any = None,
    options: DataSettings | None = None,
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
        options: The converter's settings for class directories or a CSV.

    Returns:
        The split, with its index loaded and its labels validated.

    Raises:
        UserError: The name or the split is unknown, the files are missing or corrupt, or `options` do not apply.
    """
    options = options or DataSettings()
    dataset_options = options.extract(
        DatasetOptions, dataset_name=name, dataset_dir=dataset_dir, inherited=options.inherited
    )
    store = store_factory.locate_store(dataset_options, allow_empty=bool(file_pattern))()
    if file_pattern:
        pattern = file_pattern.replace("%s", split_name)
        if not (shards := files.list_matching_files(store.directory, pattern)):
            raise UserError(f"no file in {store.directory} matches {pattern}")
        store = dataclasses.replace(store, shards={split_name: shards}, expected_sizes={})
    return DatasetReader(store, options).read_split(split_name, reader)


def get_class_names(options: DatasetOptions) -> list[str]:
    """Returns the name of each class id. A registered data set needs neither records nor `dataset_dir`."""
    if store_factory.has_only_catalog_entry(options):
        return catalog.KNOWN_DATASETS[options.dataset_name or ""].get_class_names()
    return list(open_reader(options, allow_empty=True).store.task.class_names)
