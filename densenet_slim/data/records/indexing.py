"""Builds the index of records that have none, and stores it in the user's cache."""

import contextlib
import dataclasses
import functools
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from densenet_slim.data import identity
from densenet_slim.data.images import decoding
from densenet_slim.data.records import schema, tfrecord
from densenet_slim.data.records.index import FRAME_BYTES, Index, IndexEntry, build_index
from densenet_slim.utils import files, progress
from densenet_slim.utils.cache import Cache
from densenet_slim.utils.errors import UserError

_CACHE, _CACHE_VERSION = Cache("indexes", max_bytes=2 << 30), 3
_READ_BATCH_SIZE = 64


def load_or_build_index(shards: Sequence[str], layout: schema.Layout) -> Index:
    """Returns the index of `shards`, reading them only if a path or a file status has changed.

    Raises:
        UserError: A record is corrupt or does not follow `layout`. The message names the file and the record.
    """
    listing = list(progress.parallel_map(_stat_shard, shards, chunk=16))

    def scan_shards() -> bytes:
        entries = progress.parallel_map(functools.partial(_scan_shard, layout=layout), shards)
        return build_index(progress.show_progress(entries, len(shards), "Indexing records", "file"), layout).to_bytes()

    return Index.from_bytes(_CACHE.load_or_build([_CACHE_VERSION, dataclasses.astuple(layout), listing], scan_shards))


def verify_shards(shards: Sequence[str]) -> None:
    """Reads every record of `shards`, and raises UserError for the first corrupt one."""
    for path in progress.show_progress(shards, len(shards), "Locating the corrupt record", "file"):
        for _ in _read_records(path):
            pass


def read_first_record(shards: Sequence[str], layout: schema.Layout) -> "ParsedRecord | None":
    """Returns the first record of `shards`, or None if they are empty. Raises UserError if it is corrupt."""
    first = _read_first_serialized(shards)
    return first and ParsedRecord(first[0], layout, first[1])


def read_feature_keys(shards: Sequence[str]) -> list[str]:
    """Returns the sorted keys of the first record of `shards`. Raises UserError if it is corrupt."""
    first = _read_first_serialized(shards)
    return sorted(_parse_features(*first)) if first else []


def _read_first_serialized(shards: Sequence[str]) -> tuple[bytes, str] | None:
    for path in shards:
        # Another thread executes eagerly even if the caller is building a graph.
        (record,) = progress.parallel_map(lambda shard: next(_read_records(shard), None), [path])
        if record is not None:
            return record, f"{path}, record 0"
    return None


def _parse_features(record: bytes, location: str) -> Any:
    try:
        return tfrecord.Example.FromString(record).features.feature
    except DecodeError:
        raise UserError(f"{location}: not a tf.train.Example") from None


def _stat_shard(path: str) -> tuple[str, int, int, str]:
    import tensorflow as tf

    stat = tf.io.gfile.stat(path)
    status_digest = "" if files.is_remote(path) else files.compute_status_digest(files.stat_files([path]))
    return path, stat.length, stat.mtime_nsec, status_digest


def _read_records(path: str) -> Iterator[bytes]:
    import tensorflow as tf

    from densenet_slim.utils import tf_data_options

    record_count = byte_count = 0
    serialized = tf.data.TFRecordDataset(path).with_options(tf_data_options.make_no_autotune_options())
    try:
        for batch in serialized.batch(_READ_BATCH_SIZE).as_numpy_iterator():
            record_count += len(batch)
            byte_count += sum(len(record) + FRAME_BYTES for record in batch)
            yield from batch
    except tf.errors.DataLossError:
        with contextlib.suppress(tf.errors.DataLossError):
            for _ in serialized.skip(record_count):  # Counts the valid records of the failed batch.
                record_count += 1
    if byte_count != files.get_size(path):  # TensorFlow reports some truncations as the end of the file.
        raise UserError(
            f"{path}, record {record_count}: corrupt, truncated, or not an uncompressed TFRecord; "
            "copy or convert it again"
        )


def _scan_shard(path: str, layout: schema.Layout) -> list[IndexEntry]:
    return [
        ParsedRecord(record, layout, f"{path}, record {record_index}").make_entry(len(record))
        for record_index, record in enumerate(_read_records(path))
    ]


class ParsedRecord:
    """One parsed and validated tf.train.Example. `location` is the prefix of its error messages."""

    def __init__(self, record: bytes, layout: schema.Layout, location: str) -> None:
        self._layout, self._location = layout, location
        self._features = _parse_features(record, location)
        self.image = self.get_bytes(layout.image)
        if not self.image:
            keys = ", ".join(sorted(key for key in self._features if key != layout.image))
            raise UserError(f"{location}: no image under the key {layout.image!r}; its keys are {keys}")
        self.is_raw = (self.get_bytes(schema.FORMAT) or layout.default_format.encode()) in schema.RAW_FORMATS

    def get_bytes(self, key: str) -> bytes:
        return next(iter(self._features[key].bytes_list.value), b"")

    def get_labels(self) -> list[Any]:
        layout = self._layout
        if layout.label not in self._features and not layout.label_shape:
            return [layout.default_label]
        values = list(layout.get_label_list(self._features))
        (expected_count,) = layout.label_shape or (1,)
        if len(values) != expected_count:
            raise UserError(f"{self._location}: {layout.label!r} has {len(values)} integers, not {expected_count}")
        return values

    def make_entry(self, byte_count: int) -> IndexEntry:
        """Returns the index entry. The image is decoded, unless the record stores its hash."""
        labels, shape = self.get_labels(), self._read_shape()
        stored_hash, stored_group_hash = self.get_bytes(schema.CONTENT_HASH), self.get_bytes(schema.GROUP_HASH)
        return IndexEntry(
            byte_count,
            labels,
            self.get_bytes(self._layout.filename),
            shape,
            zlib.crc32(self.image),
            int.from_bytes(stored_hash[:8], "little") if stored_hash else self._hash_image(shape),
            int.from_bytes(stored_group_hash[:8], "little") or self._hash_patient_id(),
            self.is_raw,
            self.get_bytes(schema.CLASS_TEXT),
        )

    def _hash_patient_id(self) -> int:
        numbers = self._features[schema.PATIENT_ID].int64_list.value
        text = str(numbers[0]) if numbers else self.get_bytes(schema.PATIENT_ID).decode(errors="replace")
        return identity.NO_GROUP if text in ("", "-1") else identity.hash_group(text)

    def _hash_image(self, shape: tuple[int, int, int]) -> int:
        """Raises UserError if TensorFlow, which decodes the records in training, cannot decode the image."""
        if self.is_raw:
            return identity.hash_pixels(np.frombuffer(self.image, np.uint8).reshape(shape))
        try:
            content_hash = decoding.decode_image(self.image, self._location).compute_hash()
        except UserError:
            return identity.hash_pixels(self._decode_with_tensorflow())
        if not decoding.is_canonical(self.image, self._location):
            self._decode_with_tensorflow()
        return content_hash

    def _decode_with_tensorflow(self) -> np.ndarray:
        import tensorflow as tf

        try:
            return tf.io.decode_jpeg(self.image, 3, dct_method="INTEGER_ACCURATE").numpy()
        except tf.errors.InvalidArgumentError:
            filename = os.fsdecode(self.get_bytes(self._layout.filename))
            raise UserError(
                f"{self._location}: the image{f' {filename}' if filename else ''} is corrupt, or TensorFlow does not "
                "support its encoding; write the records again without it, or convert the images with --source"
            ) from None

    def _read_shape(self) -> tuple[int, int, int]:
        if not self.is_raw:
            return decoding.read_image_shape(self.image, self._location)
        height = next(iter(self._features[schema.HEIGHT].int64_list.value), self._layout.raw_size[0])
        width = next(iter(self._features[schema.WIDTH].int64_list.value), self._layout.raw_size[1])
        if min(height, width) < 1 or len(self.image) not in (height * width, 3 * height * width):
            raise UserError(f"{self._location}: {len(self.image)} raw bytes are not a {height}x{width} image")
        return height, width, len(self.image) // (height * width)
