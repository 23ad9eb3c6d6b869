"""The user's cache: its entries, the leases of the processes that read them, and their deletion."""

import contextlib
import dataclasses
import os
import pathlib
import shutil
import uuid
import weakref

import filelock

from densenet_slim.utils import files

CONVERTED = "converted"
_LEASES = "leases"
_SOURCE_FILENAME = "source-path"


@dataclasses.dataclass(frozen=True)
class CacheEntry:
    """One conversion, or one of the cache's other top-level directories.

    Attributes:
        source: The path that a replaceable conversion was made from, else ''.
    """

    path: pathlib.Path
    byte_count: int
    source: str
    is_in_use: bool


class Lease:
    """Protects the cache entry `directory` from deletion until this object is collected or the process ends."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        with contextlib.suppress(OSError), _lock_leases():  # Nothing is deleted from a read-only cache either.
            path = _get_root() / _LEASES / f"{os.path.basename(directory)}.{uuid.uuid4().hex}"
            lock = filelock.FileLock(path, thread_local=False)
            lock.acquire()
            weakref.finalize(self, _release_lease, lock, os.getpid())


def mark_replaceable(directory: str, source_path: str) -> None:
    """Records that `directory` is a conversion of `source_path`, which a later one may replace."""
    os.makedirs(directory, exist_ok=True)
    pathlib.Path(directory, _SOURCE_FILENAME).write_bytes(os.fsencode(source_path))


def remove_conversions(source_path: str) -> None:
    """Deletes the replaceable conversions of `source_path` that have no lease."""
    for path in _get_root().glob(f"{CONVERTED}/*"):
        with contextlib.suppress(OSError):  # The cache is read-only, or another process deleted the entry.
            if _read_source_path(path) == source_path:
                remove_entry(path)


def list_conversions(is_replaceable: bool) -> list[str]:
    """Returns the directories of the conversions that `mark_replaceable` has, or has not, marked."""
    paths = sorted(_get_root().glob(f"{CONVERTED}/[!.]*"))
    return [str(path) for path in paths if bool(_read_source_path(path)) == is_replaceable]


def list_entries() -> list[CacheEntry]:
    """Returns each conversion, and each other top-level directory of the cache, sorted by path."""
    paths = [path for path in _get_root().glob("*") if path.name not in (CONVERTED, _LEASES)]
    entries = []
    for path in sorted([*paths, *_get_root().glob(f"{CONVERTED}/*")]):
        with contextlib.suppress(FileNotFoundError):  # Another process deleted the entry.
            byte_count = sum(file.lstat().st_size for file in [path, *path.rglob("*")] if not file.is_dir())
            entries.append(CacheEntry(path, byte_count, _read_source_path(path), _has_lease(path)))
    return entries


def remove_entry(path: pathlib.Path) -> bool:
    """Deletes the entry at `path` unless it has a lease, and returns whether it did. Raises OSError on failure."""
    with _lock_leases():
        if _has_lease(path):
            return False
        for stale_lease in _list_leases(path):
            stale_lease.unlink(missing_ok=True)
        removed = path.rename(path.with_name(f".removed-{uuid.uuid4().hex}"))  # No reader sees a partial entry.
    if removed.is_symlink() or not removed.is_dir():
        removed.unlink()
    else:
        shutil.rmtree(removed)
    return True


def _get_root() -> pathlib.Path:
    return pathlib.Path(files.get_cache_directory(""))


def _lock_leases() -> filelock.BaseFileLock:
    return filelock.FileLock(_get_root() / _LEASES / ".lock")


def _list_leases(path: pathlib.Path) -> list[pathlib.Path]:
    return [lease for lease in _get_root().glob(f"{_LEASES}/*") if lease.stem == path.name]


def _has_lease(path: pathlib.Path) -> bool:
    try:
        for lease in _list_leases(path):
            with filelock.FileLock(lease, timeout=0):
                pass
    except filelock.Timeout:
        return True
    return False


def _release_lease(lock: filelock.BaseFileLock, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child shares its parent's lock.
        lock.release()
        with contextlib.suppress(OSError):
            os.remove(lock.lock_file)


def _read_source_path(path: pathlib.Path) -> str:
    marker = path / _SOURCE_FILENAME
    return os.fsdecode(marker.read_bytes()) if marker.is_file() else ""
