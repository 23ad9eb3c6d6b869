"""What the last conversion of a source computed for each file, so that the next one skips the unchanged files."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import os
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from densenet_slim.data.conversion.image_validation import IMAGE_INFO_DTYPE, ValidatedManifest
from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import Manifest
from densenet_slim.utils.cache import Cache

# Where a row's record is, and the CRC-32s of the record and of its image. `length` is 0 for a row without a record.
LOCATION_DTYPE = np.dtype(
    [("shard", np.int32), ("offset", np.int64), ("length", np.int64), ("crc", np.uint32), ("image_crc", np.uint32)]
)
_CACHE = Cache("memos", max_bytes=2 << 30)
_RECORD_HEADER_BYTES = 12
_MAX_OPEN_SHARDS = 128


@dataclasses.dataclass(frozen=True, eq=False)
class ReusableRecords:
    """The records of an earlier conversion. Both arrays have one entry per row of the current manifest.

    Attributes:
        locations: LOCATION_DTYPE. `length` is 0 unless the record's image is still valid.
        is_identical: Whether its label and group are unchanged too.
    """

    shards: list[str]
    locations: np.ndarray
    is_identical: np.ndarray

    def read_records(self, rows: np.ndarray) -> Iterator[bytes | None]:
        """Yields the earlier record of each of `rows`, or None if it has none or its shard has changed."""

        @functools.lru_cache(_MAX_OPEN_SHARDS)
        def open_shard(shard: int) -> BinaryIO | None:
            with contextlib.suppress(OSError):
                return open(self.shards[shard], "rb", buffering=0)
            return None

        for start in range(0, len(rows), 4096):
            for shard, offset, length, crc, _ in self.locations[rows[start : start + 4096]].tolist():
                if length and (file := open_shard(shard)):
                    file.seek(offset + _RECORD_HEADER_BYTES)
                    record = file.read(length)
                    yield record if zlib.crc32(record) == crc else None
                else:
                    yield None


class ConversionMemo:
    """The memo of one source path in the user's cache. A missing or corrupt memo is empty.

    Attributes:
        image_info: [rows] of IMAGE_INFO_DTYPE for the unchanged files, and zeros for the others.
    """

    def __init__(self, source_path: str | None, manifest: Manifest) -> None:
        self._key = [decoding.describe_decoders(), source_path, manifest.settings.group_namespace]
        self._is_enabled = (
            bool(source_path) and len(manifest.file_status) == len(manifest.labels) and all(manifest.names)
        )
        self._signatures = _compute_signatures(manifest) if self._is_enabled else np.zeros(0, np.uint64)
        self._stored: dict[str, np.ndarray] = {}
        self._rows = self._stored_rows = np.zeros(0, np.intp)
        self.image_info = np.zeros(len(manifest.labels), IMAGE_INFO_DTYPE)
        if self._is_enabled and (content := _CACHE.read(self._key)):
            self._load(content)

    def find_reusable_records(self, validated: ValidatedManifest) -> ReusableRecords:
        """Returns the records of the earlier conversion whose images are valid for `validated`."""
        manifest, stored, rows, stored_rows = validated.manifest, self._stored, self._rows, self._stored_rows
        locations, is_identical = np.zeros(len(manifest.labels), LOCATION_DTYPE), np.zeros(len(manifest.labels), bool)
        if not len(rows):
            return ReusableRecords([], locations, is_identical)
        settings = json.loads(str(stored["settings"]))
        locations[rows] = stored["locations"][stored_rows]
        if settings["intensity_range"] != repr(validated.intensity_range):
            locations["length"][~np.isnan(validated.image_info["range"][:, 0])] = 0
        if settings["task"] == repr(manifest.task):
            has_same_label = (stored["labels"][stored_rows] == manifest.labels[rows]).reshape(len(rows), -1).all(axis=1)
            is_identical[rows] = has_same_label & (stored["group_hashes"][stored_rows] == validated.group_hashes[rows])
        return ReusableRecords(settings["shards"], locations, is_identical & (locations["length"] > 0))

    def save(self, validated: ValidatedManifest, shards: list[str], locations: np.ndarray) -> None:
        """Replaces the memo, unless the cache is read-only. `locations` is [rows] of LOCATION_DTYPE into `shards`."""
        if not self._is_enabled:
            return
        settings = {
            "shards": shards,
            "task": repr(validated.manifest.task),
            "intensity_range": repr(validated.intensity_range),
        }
        np.savez(
            buffer := io.BytesIO(),
            settings=json.dumps(settings),
            signatures=self._signatures,
            image_info=validated.image_info,
            labels=validated.manifest.labels,
            group_hashes=validated.group_hashes,
            locations=locations,
        )
        _CACHE.write(self._key, buffer.getvalue())

    def _load(self, content: bytes) -> None:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            self._stored = dict(arrays)
        signatures = self._stored["signatures"]
        order = np.argsort(signatures)
        matches = order.take(np.searchsorted(signatures[order], self._signatures), mode="clip")
        self._rows = np.flatnonzero(signatures[matches] == self._signatures)
        self._stored_rows = matches[self._rows]
        self.image_info[self._rows] = self._stored.pop("image_info")[self._stored_rows]


def _compute_signatures(manifest: Manifest) -> np.ndarray:
    """Returns uint64 [rows], a hash of each file's stored name and status."""
    prefix, status, size = (
        os.path.join(manifest.root, ""),
        manifest.file_status.tobytes(),
        manifest.file_status[0].nbytes,
    )
    digests = bytearray()
    for start, name in zip(range(0, len(status), size), manifest.names, strict=True):
        data = status[start : start + size] + name.removeprefix(prefix).encode(errors="surrogatepass")
        digests += hashlib.blake2b(data, digest_size=8).digest()
    return np.frombuffer(digests, np.uint64)
