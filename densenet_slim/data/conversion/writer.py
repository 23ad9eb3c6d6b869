"""The converter's second pass: writes the shards and the index of one split."""

import array
import functools
import itertools
import math
import os
import zlib
from collections.abc import Iterator

import numpy as np

from densenet_slim.data import catalog
from densenet_slim.data.conversion.conversion_memo import LOCATION_DTYPE, ReusableRecords
from densenet_slim.data.conversion.image_validation import ValidatedManifest
from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import CHUNK_SIZE
from densenet_slim.data.records import metadata, schema, tfrecord
from densenet_slim.data.records.index import IndexEntry, build_index
from densenet_slim.utils import files, progress

SHARD_BYTES = 128 << 20
_SLIM_SHARD_COUNTS = {"imagenet": {"train": 1024, "validation": 128}, "flowers": {"train": 5, "validation": 5}}

_BLOCK_SIZE = 4096  # Rows whose fields are converted to Python values at once.


def write_split(
    directory: str, name: str, split: str, validated: ValidatedManifest, rows: np.ndarray, reusable: ReusableRecords
) -> tuple[dict[str, int], np.ndarray]:
    """Writes `rows` in order. `name` selects the file pattern.

    Returns:
        The size in bytes of each shard filename, and [rows] of LOCATION_DTYPE into those shards.
    """
    shards = _make_shard_names(name, split, len(rows), int(validated.image_info["bytes"][rows].sum()))
    results = _generate_records(validated, rows, reusable)
    remaining = iter(progress.show_progress(results, len(rows), f"Writing {split}"))
    fields = array.array("q")

    def write_shard(shard: str, shard_rows: np.ndarray) -> Iterator[IndexEntry]:
        with files.open_file(os.path.join(directory, shard), "wb") as file:
            for record, entry in itertools.islice(remaining, len(shard_rows)):
                file.write(tfrecord.frame_record(record))
                fields.extend((len(record), zlib.crc32(record), entry.checksum))
                yield entry

    layout = schema.Layout.from_task(validated.manifest.task)
    index = build_index(map(write_shard, shards, np.array_split(rows, len(shards))), layout)
    files.write_bytes(os.path.join(directory, metadata.INDEX_FILENAME.format(split)), index.to_bytes())
    locations = np.zeros(len(rows), LOCATION_DTYPE)
    locations["shard"], locations["offset"] = index.get_shard_indices(), index.offsets
    locations["length"], locations["crc"], locations["image_crc"] = np.reshape(fields, (-1, 3)).T
    return {shard: files.get_size(os.path.join(directory, shard)) for shard in shards}, locations


def _make_shard_names(name: str, split: str, row_count: int, byte_count: int) -> list[str]:
    pattern = catalog.get_file_pattern(name) % split
    if "*" not in pattern:  # slim reads these data sets from one file per split.
        return [pattern]
    count = min(row_count, _SLIM_SHARD_COUNTS.get(name, {}).get(split, math.ceil(byte_count / SHARD_BYTES)))
    return [pattern.replace("*", f"{shard:05d}-of-{count:05d}") for shard in range(count)]


def _generate_records(
    validated: ValidatedManifest, rows: np.ndarray, reusable: ReusableRecords
) -> Iterator[tuple[bytes, IndexEntry]]:
    """Yields the record of each row. Unchanged records are copied, and the others are built on threads."""
    manifest, changed_rows = validated.manifest, rows[~reusable.is_identical[rows]]
    make_record, prefix = functools.partial(_make_record, validated), os.path.join(manifest.root, "")
    changes = zip(changed_rows, reusable.read_records(changed_rows), strict=True)
    built = progress.parallel_map(lambda change: make_record(*change), changes, CHUNK_SIZE)
    copied = reusable.read_records(rows[reusable.is_identical[rows]])
    for block in np.split(rows, range(_BLOCK_SIZE, len(rows), _BLOCK_SIZE)):
        info, labels = validated.image_info[block], manifest.labels[block].reshape(len(block), -1)
        columns = [block, reusable.is_identical[block], reusable.locations["image_crc"][block], labels]
        columns += [info["shape"], info["content_hash"], validated.group_hashes[block]]
        for row, is_identical, crc, label, shape, content_hash, group_hash in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            if not (is_identical and (record := next(copied))):
                record, crc = make_record(row, None) if is_identical else next(built)
            filename = os.fsencode(manifest.names[row].removeprefix(prefix))
            yield record, IndexEntry(len(record), label, filename, shape, crc, content_hash, group_hash)


def _make_record(validated: ValidatedManifest, row: int, earlier_record: bytes | None) -> tuple[bytes, int]:
    """Returns the record of `row` and the CRC-32 of its image, which is taken from `earlier_record` if there is one."""
    manifest, filename = validated.manifest, validated.manifest.get_relative_name(row)
    scale = validated.intensity_range if isinstance(validated.intensity_range, tuple) else None
    if earlier_record:
        data = tfrecord.Example.FromString(earlier_record).features.feature[schema.Layout.image].bytes_list.value[0]
    elif isinstance(image := manifest.read_row(row), np.ndarray):
        data = decoding.encode_png(
            image if image.dtype == np.uint8 else decoding.wrap_array(image).convert_to_uint8(scale)
        )
    else:
        data = decoding.read_canonical_bytes(image, filename, scale)
    shape = validated.image_info["shape"][row].tolist()
    hashes = int(validated.image_info["content_hash"][row]), int(validated.group_hashes[row])
    record = schema.serialize_example(data, shape, manifest.labels[row], filename, manifest.task, hashes)
    return record, zlib.crc32(data)
