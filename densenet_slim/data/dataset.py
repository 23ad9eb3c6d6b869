"""One split of a data set: slim's attributes, and random access to its images."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from densenet_slim.data.images.intensity import IntensityRange
from densenet_slim.data.records import indexing, schema, shard_cache
from densenet_slim.data.records.decoder import Decoder
from densenet_slim.data.records.index import Index
from densenet_slim.data.settings import DataSettings, SplitOrigin
from densenet_slim.tasks.base import Task
from densenet_slim.utils import cache_entries, files, tf_data_options

_READER_COUNT = 8
_PARSE_BATCH_SIZE = 32
# TensorFlow's default buffer would read 256 KiB to fetch one small record.
_RANDOM_BUFFER_BYTES = 0
_SEQUENTIAL_BUFFER_BYTES = 4 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The result of `dataset_factory.get_dataset`. Record indices start at 0 and follow `data_sources`.

    Attributes:
        split_origin: 'official' for a public set's split, HELD_OUT for the train and validation splits that the
            converter made from one pool, and 'user' for all others.
        is_unsplit: Whether the source was the user's and defined no split.
        split_seed: The seed of a held-out split.
        intensity_range: The sample values of high-bit-depth images that became 0 and 255. None if the data set has no
            such image, or if each was scaled separately.
        input_paths: The files and image directories that no output may replace or be written into.
        settings: Those that decided its labels, splits and groups.
        source_path: The directory or table that it was converted from, if that is known.
        is_scaled_per_image: Whether the data set has such images, and each was scaled separately.
        lease: Keeps a conversion in the cache for the lifetime of this object.
    """

    name: str
    split: str
    task: Task = dataclasses.field(repr=False)
    flip: bool  # Whether a horizontal flip preserves the class.
    data_sources: list[str] = dataclasses.field(repr=False)
    reader: Any  # For slim's DatasetDataProvider. The methods below do not use it.
    decoder: Decoder
    index: Index = dataclasses.field(repr=False)
    split_origin: SplitOrigin
    is_unsplit: bool
    split_seed: int
    intensity_range: IntensityRange | None
    input_paths: list[str] = dataclasses.field(repr=False)
    settings: DataSettings = dataclasses.field(repr=False)
    source_path: str | None = None
    is_scaled_per_image: bool = False
    lease: cache_entries.Lease | None = dataclasses.field(default=None, repr=False)

    @property
    def class_names(self) -> list[str]:
        return list(self.task.class_names)

    @property
    def num_samples(self) -> int:
        return len(self.labels)

    @property
    def num_classes(self) -> int:
        return len(self.task.class_names)

    @property
    def items_to_descriptions(self) -> dict[str, str]:
        return dict(schema.ITEMS)

    @property
    def labels_to_names(self) -> dict[int, str]:
        return dict(enumerate(self.class_names))

    @property
    def labels(self) -> np.ndarray:
        """Each record's labels, as `task` defines them. Class ids are int64 [records]."""
        return self.index.labels

    @property
    def content_hashes(self) -> np.ndarray:
        """uint64 [records]. Images with equal pixels have equal hashes, in any data set."""
        return self.index.content_hashes

    @property
    def group_hashes(self) -> np.ndarray:
        """uint64 [records], with 0 for a record without a group."""
        return self.index.group_hashes

    @property
    def channels(self) -> int:
        """1 if every image of the split is gray, else 3."""
        return self.index.channels

    @property
    def image_size(self) -> tuple[int, int] | None:
        """The height and width common to all images of the split, or None."""
        return self.index.image_size

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the images, their labels and their order. It does not depend on the file paths."""
        return self.index.compute_fingerprint(self.num_classes)

    def list_filenames(self) -> list[str]:
        """Returns each record's path relative to the source, or '<split>:<index>' for a record without one."""
        names = self.index.list_filenames()
        if os.path.isabs(names[0]):  # Release 0.2.0 stored absolute paths, and not their root.
            root = os.path.join(os.path.dirname(os.path.commonprefix(names)), "")
            names = [name.removeprefix(root) for name in names]
        return [name or f"{self.split}:{record_index}" for record_index, name in enumerate(names)]

    def read_encoded(self, indices: tf.data.Dataset) -> tf.data.Dataset:
        """Maps a data set of record indices to their encoded images, in order. No other record is read.

        Remote shards are first copied to the cache: those with a requested record if `indices` has a known finite
        length, and otherwise all.
        """
        paths = tf.constant(self._list_local_shards(indices))
        shard_indices = tf.constant(self.index.get_shard_indices())
        offsets = tf.constant(self.index.offsets)

        def read_record(record_index: tf.Tensor) -> tf.data.Dataset:
            variant = tf.raw_ops.TFRecordDatasetV2(
                filenames=tf.gather(paths, tf.gather(shard_indices, [record_index])),
                compression_type="",
                buffer_size=_RANDOM_BUFFER_BYTES,
                byte_offsets=tf.gather(offsets, [record_index]),
            )
            return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string)).take(1)

        serialized = indices.interleave(
            read_record, _READER_COUNT, num_parallel_calls=_READER_COUNT, deterministic=True
        )
        return self._parse_encoded_images(serialized)

    def all_encoded(self) -> tf.data.Dataset:
        """Returns a data set of the encoded image of every record, in order."""
        serialized = tf.data.TFRecordDataset(self.data_sources, buffer_size=_SEQUENTIAL_BUFFER_BYTES)
        return self._parse_encoded_images(serialized).apply(tf.data.experimental.assert_cardinality(self.num_samples))

    @contextlib.contextmanager
    def report_corrupt_records(self) -> Iterator[None]:
        """Converts TensorFlow's checksum error in the block to a UserError that names the file and the record."""
        try:
            yield
        except tf.errors.DataLossError:
            indexing.verify_shards(self.data_sources)
            raise

    def _list_local_shards(self, indices: tf.data.Dataset) -> list[str]:
        paths = np.array(self.data_sources, object)
        if files.is_remote(paths[0]):
            required = np.arange(len(paths))
            if tf.executing_eagerly() and (count := int(indices.cardinality())) > 0:
                required = np.unique(self.index.get_shard_indices()[indices.batch(count).get_single_element()])
            paths[required] = shard_cache.fetch_shards(paths[required].tolist())
        return paths.tolist()

    def _parse_encoded_images(self, serialized: tf.data.Dataset) -> tf.data.Dataset:
        encoded = serialized.batch(_PARSE_BATCH_SIZE).map(self.decoder.read_encoded).unbatch()
        return encoded.with_options(tf_data_options.make_no_autotune_options())
