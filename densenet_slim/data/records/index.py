"""The index of a split: the byte offset, label and filename of each record."""

import array
import dataclasses
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from densenet_slim.data.records.schema import Layout
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

FRAME_BYTES = 16  # The length and two checksums that a TFRecord file adds to each record.
_STORED_KEYS = {"record_counts": "counts", "filenames": "names", "content_digest": "content"}


class IndexEntry(NamedTuple):
    """One record: its serialized size, label values, source path, image shape (HWC), image CRC-32 and identity."""

    byte_count: int
    labels: Sequence[Any]
    filename: bytes
    shape: tuple[int, ...]
    checksum: int
    content_hash: int
    group_hash: int
    is_raw: bool = False
    class_text: bytes = b""


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """Record indices run through the shards in order.

    Attributes:
        record_counts: [shards], the number of records in each.
        offsets: [records], the byte offset of each in its shard.
        labels: Each record's, in the task's shape and dtype.
        filenames: The source path of each record, each followed by a zero byte.
        channels: 1 if every image is gray, else 3.
        image_size: The height and width common to all images, or None.
        has_raw: Whether any record stores unencoded pixels.
        content_digest: A digest of the CRC-32s of the images, shard by shard.
        content_hashes: uint64 [records], the hash of each image's pixels. Empty in an index of release 0.2.0.
        group_hashes: uint64 [records], the hash of each record's group, or 0. Empty in the same case.
        class_texts: The `image/class/text` of each label that has one.
    """

    record_counts: np.ndarray
    offsets: np.ndarray
    labels: np.ndarray
    filenames: bytes
    channels: int
    image_size: tuple[int, int] | None
    has_raw: bool
    content_digest: str
    content_hashes: np.ndarray
    group_hashes: np.ndarray
    class_texts: dict[int, str]

    def compute_fingerprint(self, class_count: int) -> str:
        """Returns a digest of the images, their labels and their order."""
        return files.compute_digest([self.content_digest, self.labels.tobytes(), class_count])

    def get_shard_indices(self) -> np.ndarray:
        """Returns int32 [records], the shard of each record."""
        return np.repeat(np.arange(len(self.record_counts), dtype=np.int32), self.record_counts)

    def list_filenames(self) -> list[str]:
        """Returns the source path of each record, or '' for a record without one."""
        return os.fsdecode(self.filenames).split("\0")[:-1]

    def locate_record(self, record_index: int, shards: Sequence[str]) -> str:
        """Returns the shard path of a record and its index in that shard, for error messages."""
        shard = self.get_shard_indices()[record_index]
        return f"{shards[shard]}, record {record_index - self.record_counts[:shard].sum()}"

    def to_bytes(self) -> bytes:
        """Returns the index as a compressed .npz file."""
        arrays = {_STORED_KEYS.get(field, field): value for field, value in vars(self).items()}
        arrays.update(names=np.frombuffer(self.filenames, np.uint8), image_size=self.image_size or (0, 0))
        arrays.update(class_texts=json.dumps(list(self.class_texts.items())))
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, path: str = "") -> "Index":
        """Inverts `to_bytes`. Raises UserError, naming `path`, if `content` is corrupt."""
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                height, width = arrays["image_size"].tolist()
                return cls(
                    record_counts=arrays["counts"],
                    offsets=arrays["offsets"],
                    labels=arrays["labels"],
                    filenames=arrays["names"].tobytes(),
                    channels=int(arrays["channels"]),
                    image_size=(height, width) if height else None,
                    has_raw=bool(arrays["has_raw"]),
                    content_digest=str(arrays["content"]),
                    content_hashes=arrays.get("content_hashes", np.zeros(0, np.uint64)),
                    group_hashes=arrays.get("group_hashes", np.zeros(0, np.uint64)),
                    class_texts=dict(json.loads(str(arrays.get("class_texts", "[]")))),
                )
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
            raise UserError(f"{path} is corrupt; delete it, and it is rebuilt from the records") from None


def build_index(shards: Iterable[Iterable[IndexEntry]], layout: Layout) -> Index:
    """Builds an index in one pass over the entries of each shard."""
    offsets, labels, filenames = array.array("q"), array.array(np.dtype(layout.label_dtype).char), bytearray()
    record_counts, digests, sizes, channels, has_raw = [], [], set(), 1, False
    content_hashes, group_hashes, class_texts = array.array("Q"), array.array("Q"), {}
    for entries in shards:
        offset, checksums = 0, []
        for entry in entries:
            offsets.append(offset)
            offset += entry.byte_count + FRAME_BYTES
            labels.extend(entry.labels)
            filenames += entry.filename.replace(b"\0", b"") + b"\0"
            checksums.append(entry.checksum)
            content_hashes.append(entry.content_hash)
            group_hashes.append(entry.group_hash)
            if entry.class_text:
                class_texts[entry.labels[0]] = entry.class_text.decode(errors="replace")
            sizes.add((entry.shape[0], entry.shape[1]))
            channels, has_raw = max(channels, entry.shape[2]), has_raw or entry.is_raw
        record_counts.append(len(checksums))
        digests.append(files.compute_digest([checksums]))
    return Index(
        record_counts=np.array(record_counts),
        offsets=np.array(offsets, np.int64),
        labels=np.array(labels).reshape(-1, *layout.label_shape),
        filenames=bytes(filenames),
        channels=channels,
        image_size=sizes.pop() if len(sizes) == 1 else None,
        has_raw=has_raw,
        content_digest=files.compute_digest(digests),
        content_hashes=np.array(content_hashes, np.uint64),
        group_hashes=np.array(group_hashes, np.uint64),
        class_texts=class_texts,
    )
