"""A directory of TFRecords written by this project's converter, by slim, or by TFDS."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from densenet_slim import tasks
from densenet_slim.data import catalog
from densenet_slim.data.records import indexing, metadata, schema
from densenet_slim.data.records.index import Index
from densenet_slim.data.settings import IntensitySetting, SplitOrigin
from densenet_slim.tasks.base import Task
from densenet_slim.utils import cache_entries, files
from densenet_slim.utils.errors import UserError


@dataclasses.dataclass(frozen=True)
class RecordStore:
    """The splits and classes of a directory. `Dataset` documents the attributes that it shares.

    Attributes:
        shards: The shard paths of each split.
        expected_sizes: The size in bytes of each shard path, for converted data.
        record_counts: The record count of each split, if it is known without an index.
        split_origins: The origin of each split, where the converter stored it.
        source_path: The class directories or the CSV that it was converted from.
        settings: The `DataSettings.encode` of that conversion, or None if they are unknown.
        lease: Keeps a conversion in the cache.
    """

    name: str
    directory: str
    task: Task
    layout: schema.Layout
    shards: dict[str, list[str]]
    expected_sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    record_counts: dict[str, int] | None = None
    split_origins: Mapping[str, SplitOrigin] = dataclasses.field(default_factory=dict)
    is_unsplit: bool = False
    split_seed: int = 0
    intensity_range: IntensitySetting = None
    source_path: str | None = None
    settings: Mapping[str, Any] | None = None
    lease: cache_entries.Lease | None = None

    def get_split_origin(self, split: str) -> SplitOrigin:
        """Returns who defined `split`. Without a stored origin, a split is never regarded as held out."""
        is_public = self.name in catalog.PUBLIC_DATASET_NAMES or self.name.startswith(catalog.TFDS_PREFIX)
        return self.split_origins.get(split, "official" if is_public else "user")

    def list_input_paths(self) -> list[str]:
        """Returns the shards and metadata files of all splits, and `source_path`."""
        filenames = [metadata.FILENAME, metadata.LABELS_FILENAME, *map(metadata.INDEX_FILENAME.format, self.shards)]
        paths = [os.path.join(self.directory, filename) for filename in filenames]
        paths += [path for shards in self.shards.values() for path in shards]
        return [*paths, self.source_path] if self.source_path else paths

    def is_labeled(self, split: str) -> bool:
        """Returns False if the first record of `split` has no label, as in the test splits of several TFDS sets."""
        record = indexing.read_first_record(self.shards[split], self.layout)
        return record is None or record.get_labels() != [-1]

    def count_records(self) -> dict[str, int]:
        """Returns the record count of each split."""
        return self.record_counts or {split: len(self._load_index(split).labels) for split in self.shards}

    def check_split(self, split: str) -> None:
        """Raises UserError unless the store has `split`."""
        if split not in self.shards:
            raise UserError(f"{self.directory} has no split {split!r}; it has {', '.join(self.shards)}")

    def get_index(self, split: str) -> Index:
        """Returns the index of `split`. Raises UserError for a missing or corrupt shard, or a label out of range."""
        self.check_split(split)
        if self.name.startswith(catalog.TFDS_PREFIX) and not self.is_labeled(split):
            labeled = ", ".join(filter(self.is_labeled, self.shards))
            raise UserError(f"the {split} split of {self.name} is unlabeled; the labeled splits are: {labeled}")
        index, class_count = self._load_index(split), len(self.task.class_names)
        if not len(index.labels):
            raise UserError(f"the {split} split of {self.directory} contains no records")
        if not self.layout.label_shape and len(invalid := np.flatnonzero(~np.isin(index.labels, range(class_count)))):
            label = index.labels[invalid[0]]
            hint = "the record is unlabeled" if label == -1 else "check --dataset_name and labels.txt"
            raise UserError(
                f"{index.locate_record(invalid[0], self.shards[split])}: label {label} is out of range for "
                f"{self.name}, whose {class_count} classes are 0 to {class_count - 1}; {hint}"
            )
        return index

    def _load_index(self, split: str) -> Index:
        for path in self.shards[split]:
            if not files.exists(path):
                raise UserError(f"{path} is missing; copy or convert the data again")
            expected = self.expected_sizes.get(path)
            if expected is not None and (size := files.get_size(path)) != expected:
                indexing.verify_shards([path])  # Names the record, unless the file ends at a record boundary.
                raise UserError(f"{path} has {size:,} bytes, not the {expected:,} written; copy or convert it again")
        index_path = os.path.join(self.directory, metadata.INDEX_FILENAME.format(split))
        if self.expected_sizes and files.exists(index_path):
            index = Index.from_bytes(files.read_bytes(index_path), index_path)
            if len(index.content_hashes):
                return index
        return indexing.load_or_build_index(self.shards[split], self.layout)


def open_converted(directory: str, name: str = catalog.GENERIC_DATASET_NAME) -> RecordStore:
    """Opens converted data. Raises UserError unless its dataset.json has the name `name`, or `name` is generic."""
    stored = metadata.read_metadata(directory)
    if stored is None or name not in (catalog.GENERIC_DATASET_NAME, stored.name):
        raise UserError(
            f"{directory} contains {stored.name if stored else 'no converted'} data, not {name}; "
            "check --dataset_name and --dataset_dir"
        )
    shards = {split: [os.path.join(directory, shard) for shard in sizes] for split, sizes in stored.splits.items()}
    sizes = {os.path.join(directory, shard): size for split in stored.splits.values() for shard, size in split.items()}
    source_path, settings = metadata.read_source_location(stored)
    return RecordStore(
        stored.name,
        directory,
        stored.task,
        schema.Layout.from_task(stored.task),
        shards,
        sizes,
        split_origins=stored.split_origins,
        is_unsplit=stored.is_unsplit,
        split_seed=stored.seed,
        intensity_range=stored.intensity_range,
        source_path=source_path,
        settings=settings,
    )


def open_slim(name: str, directory: str) -> RecordStore:
    """Opens records in slim's layout for the registered data set `name`. A labels.txt overrides its class names.

    The records of build_image_data.py have ImageNet's filenames and their own classes. They get the generic name.
    """
    spec = catalog.KNOWN_DATASETS[name]
    layout = schema.Layout(default_label=spec.default_label, default_format=spec.default_format, raw_size=spec.size)
    shards, plain_names = find_slim_shards(name, directory), metadata.read_plain_labels(directory)
    stored_names = plain_names or metadata.read_labels(directory)
    store = RecordStore(name, directory, tasks.create_task(stored_names or spec.get_class_names()), layout, shards)
    if name != "imagenet" or not shards:
        return store
    record = indexing.read_first_record(next(iter(shards.values())), layout)
    is_custom = bool(record and record.get_bytes(schema.CLASS_TEXT) and not record.get_bytes("image/class/synset"))
    if plain_names or (is_custom and not stored_names):
        store = dataclasses.replace(
            store, task=tasks.create_task(_read_class_names(store, plain_names or [], is_custom))
        )
    class_names = list(store.task.class_names)
    is_imagenet = class_names == spec.get_class_names() or (not is_custom and len(class_names) >= 1000)
    return store if is_imagenet else dataclasses.replace(store, name=catalog.GENERIC_DATASET_NAME)


def _read_class_names(store: RecordStore, plain_names: list[str], use_class_texts: bool) -> list[str]:
    """Names the classes by the records' texts, else by `plain_names`, which start at id 1 if no record has id 0."""
    indexes = [indexing.load_or_build_index(shards, store.layout) for shards in store.shards.values()]
    first_id = 0 if any((index.labels == 0).any() for index in indexes) else 1
    names = {0: "background", **dict(enumerate(plain_names, first_id))}
    for index in indexes if use_class_texts else ():
        names |= {label: text for label, text in index.class_texts.items() if 0 <= label < metadata.MAX_CLASSES}
    return [names.get(class_id, str(class_id)) for class_id in range(max(names) + 1)]


def find_slim_shards(name: str, directory: str) -> dict[str, list[str]]:
    """Returns, for each split, the paths in `directory` or its subdirectory that match the pattern of `name`."""
    # Slim's ImageNet pattern would also match files such as train-images.zip.
    pattern = catalog.get_file_pattern(name) + ("[0-9]-of-*[0-9]" if name == "imagenet" else "")
    shards = {split: files.list_matching_files(directory, pattern % split) for split in catalog.SPLITS}
    for split in (
        split for split, paths in shards.items() if not paths and files.is_directory(os.path.join(directory, split))
    ):
        shards[split] = files.list_matching_files(os.path.join(directory, split), pattern % split)
    return {split: paths for split, paths in shards.items() if paths}
