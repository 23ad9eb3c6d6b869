"""The identity of an example: a hash of its pixels and a hash of its group. This module does not import TensorFlow."""

import dataclasses
import hashlib
import json
import zlib
from collections.abc import Sequence

import numpy as np

from densenet_slim.utils.errors import UserError

NO_GROUP = 0

# With 48 bits, 2.6 million hashes take 15.6 MB, and a lookup has a false positive rate of 1e-8.
_STORED_BYTES = 6
_STORED_MASK = np.uint64((1 << 8 * _STORED_BYTES) - 1)
_MAGIC = b"DSIDSET1"
_HEADER_BYTES = len(_MAGIC) + 4  # The magic string, then the CRC-32 of the hashes.


def hash_pixels(pixels: np.ndarray) -> int:
    """Returns a 64-bit hash of uint8 [height, width, 1 or 3]. A gray image and its RGB copy have the same hash."""
    if all((part == part[..., :1]).all() for part in (pixels[len(pixels) // 2], pixels)):  # One row rejects most.
        pixels = pixels[..., :1]
    hasher = hashlib.sha256(repr(pixels.shape).encode())
    hasher.update(np.ascontiguousarray(pixels).data)
    return int.from_bytes(hasher.digest()[:8], "little")


def hash_group(group: str, namespace: str | None = None) -> int:
    """Returns a 64-bit hash of the id `group` within `namespace`, or NO_GROUP if `group` is empty."""
    digest = hashlib.sha256(json.dumps(["group", namespace or "", group]).encode()).digest()
    return int.from_bytes(digest[:8], "little") if group else NO_GROUP


def hash_groups(groups: Sequence[str], namespace: str | None) -> np.ndarray:
    """Returns uint64 [N], the `hash_group` of each of `groups`."""
    hashes = {group: hash_group(group, namespace) for group in set(groups)}
    return np.array([hashes[group] for group in groups], np.uint64)


@dataclasses.dataclass(frozen=True, eq=False)
class IdentitySet:
    """An immutable set of images and groups, such as those that a run trained on.

    The arguments `content_hashes` and `group_hashes` are uint64 [N], as in `Dataset`.
    """

    keys: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))  # Sorted and truncated.

    @classmethod
    def from_hashes(cls, content_hashes: np.ndarray, group_hashes: np.ndarray) -> "IdentitySet":
        """Returns the set of the given examples' images and groups."""
        return cls(_sort_unique(np.concatenate([content_hashes, group_hashes[group_hashes != NO_GROUP]])))

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "IdentitySet":
        """Parses the result of `to_bytes`. Raises UserError, prefixed with `name`, if `data` is corrupt."""
        payload = data[_HEADER_BYTES:]
        if data[:_HEADER_BYTES] != _make_header(payload) or len(payload) % _STORED_BYTES:
            raise UserError(f"{name} is corrupt or truncated; copy it again")
        padded = np.zeros((len(payload) // _STORED_BYTES, 8), np.uint8)
        padded[:, :_STORED_BYTES] = np.frombuffer(payload, np.uint8).reshape(-1, _STORED_BYTES)
        return cls(padded.view("<u8").ravel())

    def to_bytes(self) -> bytes:
        """Returns the stored form: a 12-byte header, and 6 bytes for each distinct image and group."""
        payload = self.keys.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_STORED_BYTES].tobytes()
        return _make_header(payload) + payload

    def __len__(self) -> int:
        return len(self.keys)

    def union(self, other: "IdentitySet") -> "IdentitySet":
        """Returns the set of the images and groups in either set."""
        return IdentitySet(_sort_unique(np.concatenate([self.keys, other.keys])))

    def contains(self, content_hashes: np.ndarray, group_hashes: np.ndarray) -> np.ndarray:
        """Returns bool [N]: whether each example's image or group is in the set."""
        return self._contains_hashes(content_hashes) | self._contains_hashes(group_hashes)

    def describe_group_collisions(self, content_hashes: np.ndarray, group_hashes: np.ndarray) -> str | None:
        """Returns a message if a data set shares group ids but no image with the set, and otherwise None.

        Such examples are either new images of known groups or unrelated groups with equal ids. The hashes cannot
        distinguish the two, so `contains` reports them, which never inflates a score.
        """
        match_count = int(self._contains_hashes(group_hashes).sum())
        if not match_count or self._contains_hashes(content_hashes).any():
            return None
        return (
            f"{match_count:,} images have a group id that the run trained on, but the data shares no image with the "
            "run. If equal ids denote other groups here, as at another hospital, pass --group_namespace=NAME with its "
            "source."
        )

    def _contains_hashes(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.keys):
            return np.zeros(len(hashes), bool)
        keys = hashes & _STORED_MASK
        return (self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys) & (hashes != NO_GROUP)


def _sort_unique(hashes: np.ndarray) -> np.ndarray:
    """Equivalent to np.unique of the truncated hashes, whose hash table is far slower on millions of values."""
    keys = np.sort(hashes & _STORED_MASK)
    return np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))


def _make_header(payload: bytes) -> bytes:
    return _MAGIC + zlib.crc32(payload).to_bytes(4, "little")
