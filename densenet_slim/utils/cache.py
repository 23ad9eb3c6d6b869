"""The user's cache: keys, atomic and checksummed entries, and eviction. A failure of the cache only costs time."""

import contextlib
import dataclasses
import mmap
import os
import pathlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import google_crc32c
import numpy as np

from densenet_slim.utils import files

CHECKSUM_BYTES = 4  # they precede the content in an entry's file


@dataclasses.dataclass(frozen=True)
class Cache:
    """The subdirectory `kind` of the cache. It keeps the most recently used `max_bytes` of entries.

    A key is a sequence of JSON values and byte strings, which identifies every input of the entry.
    """

    kind: str
    max_bytes: int = 256 << 20

    @property
    def directory(self) -> pathlib.Path:
        return pathlib.Path(files.get_cache_directory(self.kind))

    def read(self, key: Iterable[object], is_mapped: bool = False) -> Any:
        """Returns the entry of `key`, or None if it is absent or corrupt. It is bytes, or a uint8 array if mapped."""
        path = self.directory / files.compute_digest(key)
        try:
            with path.open("rb", buffering=0) as file:
                checksum = file.read(CHECKSUM_BYTES)
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_mapped else None
                content = np.frombuffer(mapping, np.uint8)[CHECKSUM_BYTES:] if mapping else file.readall()
        except (OSError, ValueError):  # an empty file cannot be mapped
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return content if checksum == _compute_checksum(path.name, content) else None

    def write(self, key: Iterable[object], content: bytes) -> None:
        """Stores `content` under `key`, unless the cache is not writable."""
        name = files.compute_digest(key)
        with contextlib.suppress(OSError):
            self.directory.mkdir(0o700, parents=True, exist_ok=True)  # entries can hold private images
            self.evict_entries(reserved_bytes=len(content))
            with files.write_atomically(str(self.directory)) as staging, open(f"{staging}/{name}", "wb") as file:
                file.writelines([_compute_checksum(name, content), content])

    def load_or_build(
        self,
        key: Iterable[object],
        build: Callable[[], bytes],
        sources: Iterable[pathlib.Path] = (),
        is_mapped: bool = False,
    ) -> Any:
        """Returns `build()`, or its result from an earlier process. `sources` are the files whose code it runs."""
        source_paths = sorted(sources)
        full_key = [*key, *(path.read_bytes() for path in source_paths)]
        if (content := self.read(full_key, is_mapped)) is None:
            content = build()
            if not _is_modified_since_start(source_paths):
                self.write(full_key, content)
        return content

    def evict_entries(self, reserved_bytes: int = 0) -> None:
        """Deletes empty files, and the least recently used ones beyond `max_bytes` less `reserved_bytes`."""
        entries = []
        for path in [*self.directory.glob("[!.]*"), *self.directory.glob("[!.]*/*")]:
            with contextlib.suppress(FileNotFoundError):  # another process evicted it
                entries += [(path.stat().st_mtime, path.stat().st_size, path)] if path.is_file() else []
        for _, size, path in sorted(entries, reverse=True):
            reserved_bytes += size
            if reserved_bytes > self.max_bytes or not size:
                path.unlink(missing_ok=True)


def _compute_checksum(name: str, content: Any) -> bytes:
    return google_crc32c.extend(google_crc32c.value(name.encode()), content).to_bytes(CHECKSUM_BYTES, "little")


def _is_modified_since_start(paths: Iterable[pathlib.Path]) -> bool:
    """Returns whether this process may have imported an earlier version of one of `paths` than the one it hashed."""
    import psutil

    start_time = psutil.Process().create_time()
    return any(start_time <= path.stat().st_mtime <= time.time() for path in paths)
