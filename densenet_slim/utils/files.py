"""File helpers: the cache directory, digests, atomic writes, and access to local and remote paths.

Only a remote path, which `tf.io.gfile` handles, imports TensorFlow. A failed operation raises OSError for both kinds.
"""

import array
import contextlib
import fnmatch
import functools
import hashlib
import json
import os
import pathlib
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import IO, Literal, TypeVar

import numpy as np

from densenet_slim.utils.errors import UserError, get_tensorflow_errors

Result = TypeVar("Result")


def get_cache_directory(kind: str) -> str:
    """Returns the subdirectory `kind` of the user's cache. It may not exist yet."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(root, "densenet-slim", kind)


def compute_digest(parts: Iterable[object]) -> str:
    """Returns a 32-digit hexadecimal hash of a sequence of byte strings and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part).encode()
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()[:32]


def stat_files(paths: Iterable[str]) -> np.ndarray:
    """Returns int64 [files, 4]: size, modification time, inode number and status change time, or -1 if missing."""
    fields = array.array("q")
    for path in paths:
        try:
            status = os.stat(path)
            fields.extend((status.st_size, status.st_mtime_ns, status.st_ino % 2**63, status.st_ctime_ns))
        except OSError:
            fields.extend((-1, -1, -1, -1))
    return np.frombuffer(fields, np.int64).reshape(-1, 4)


def compute_listing_digest(paths: Iterable[str], root: str, status: np.ndarray) -> str:
    """Returns a hash of the names (relative to `root`), sizes and modification times of files. See `stat_files`."""
    return compute_digest(
        os.fsencode(path.removeprefix(root) if size < 0 else f"{path.removeprefix(root)}\0{size}\0{mtime}")
        for path, size, mtime in zip(paths, status[:, 0].tolist(), status[:, 1].tolist(), strict=True)
    )


def compute_status_digest(status: np.ndarray) -> str:
    """Returns a hash of the inode numbers and status change times in the result of `stat_files`.

    Unlike a modification time, these change whenever a file is rewritten or replaced, and also when it is copied.
    """
    return compute_digest([status[:, 2:].tobytes()])


def escape_glob(path: str) -> str:
    """Returns a pattern for TensorFlow's file matching that matches only the literal `path`."""
    return re.sub(r"[*?\[]", r"[\g<0>]", path if os.sep == "\\" else path.replace("\\", "\\\\"))


def is_remote(path: str) -> bool:
    """Returns whether `path` has a URI scheme, such as gs://."""
    return "://" in path


def make_absolute(path: str | os.PathLike[str]) -> str:
    """Returns a local path as an absolute one with ~ expanded, and a remote path unchanged."""
    path = os.fspath(path)
    return path if is_remote(path) else os.path.abspath(os.path.expanduser(path))


@contextlib.contextmanager
def _use_gfile() -> Iterator[ModuleType]:
    """Yields `tf.io.gfile`, and converts its errors to OSError."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        raise (FileNotFoundError if isinstance(error, tf.errors.NotFoundError) else OSError)(error.message) from None


def _dispatch(path: str, local_function: Callable[..., Result], gfile_name: str, *arguments: str) -> Result:
    """Calls `local_function` with `path` and `arguments`, or for a remote `path` the gfile function `gfile_name`."""
    if not is_remote(os.fspath(path)):
        return local_function(path, *arguments)
    with _use_gfile() as gfile:
        return getattr(gfile, gfile_name)(path, *arguments)


def exists(path: str) -> bool:
    return _dispatch(path, os.path.exists, "exists")


def is_directory(path: str) -> bool:
    return _dispatch(path, os.path.isdir, "isdir")


def get_size(path: str) -> int:
    """Returns the length of a file in bytes."""
    status = _dispatch(path, os.stat, "stat")
    return status.st_size if isinstance(status, os.stat_result) else status.length


def list_directory(directory: str) -> list[str]:
    """Returns the sorted names of the entries of `directory`."""
    # Object stores list a directory with a trailing slash.
    return sorted({name.rstrip("/") for name in _dispatch(directory, os.listdir, "listdir")})


def make_directories(directory: str) -> None:
    """Creates `directory` and its parents, unless they exist."""
    _dispatch(directory, functools.partial(os.makedirs, exist_ok=True), "makedirs")


def replace_path(source: str, target: str) -> None:
    """Renames `source` to `target`, which is overwritten if it is a file."""
    if not is_remote(source):
        os.replace(source, target)
        return
    with _use_gfile() as gfile:
        gfile.rename(source, target, overwrite=True)


def list_matching_files(directory: str, pattern: str) -> list[str]:
    """Returns the sorted paths in `directory` that match the shell pattern `pattern`. `directory` is literal."""
    first, _, remainder = pattern.partition("/")
    if os.path.isabs(pattern) or is_remote(pattern):
        with _use_gfile() as gfile:  # for its pattern syntax, which `escape_glob` writes
            return sorted(gfile.glob(pattern))
    matches = [first] if first in (os.curdir, os.pardir) else fnmatch.filter(list_directory(directory), first)
    paths = [os.path.join(directory, name) for name in matches]
    if not remainder:
        return paths
    return [match for path in paths if is_directory(path) for match in list_matching_files(path, remainder)]


@contextlib.contextmanager
def open_file(path: str, mode: Literal["rb", "wb"]) -> Iterator[IO[bytes]]:
    """Yields a binary file object."""
    if is_remote(os.fspath(path)):
        with _use_gfile() as gfile, gfile.GFile(path, mode) as file:
            yield file
    else:
        with open(path, mode) as file:
            yield file


def read_bytes(path: str) -> bytes:
    with open_file(path, "rb") as file:
        return file.read()


def write_bytes(path: str, data: bytes) -> None:
    with open_file(path, "wb") as file:
        file.write(data)


@contextlib.contextmanager
def write_atomically(
    directory: str, publish_last: Sequence[str] = (), staging_name: str | None = None, keep_on_error: bool = False
) -> Iterator[str]:
    """Yields an empty staging directory. If the block succeeds, moves each of its entries into `directory`.

    Local files are flushed to disk before the first rename. An entry (a file or a directory tree) replaces the
    entry of the same name. If the block raises, nothing is published.

    Args:
        directory: The destination, a local or remote path. It is created if necessary.
        publish_last: Names of staged entries to publish after all others, in this order.
        staging_name: A fixed name for the staging directory inside `directory`, for a single writer. What a killed
            process left under that name is deleted first. The default is a unique name.
        keep_on_error: Whether the staging directory remains after an error, to mark `directory` as incomplete.

    Raises:
        OSError: The file system refused an operation.
    """
    parent = directory = make_absolute(directory)
    while not (staging_name or is_remote(parent) or os.path.exists(parent)):  # A failure then creates no directory.
        parent = os.path.dirname(parent)
    staging_directory = os.path.join(parent, staging_name or f".staging-{uuid.uuid4().hex}")
    _remove_tree(staging_directory)
    make_directories(staging_directory)
    with contextlib.ExitStack() as cleanup:
        if not keep_on_error:
            cleanup.callback(_remove_tree, staging_directory)
        yield staging_directory
        _publish_entries(staging_directory, directory, publish_last)
    _remove_tree(staging_directory)


def _publish_entries(staging_directory: str, directory: str, publish_last: Sequence[str]) -> None:
    if not is_remote(directory):
        for path in filter(pathlib.Path.is_file, pathlib.Path(staging_directory).rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file)
    make_directories(directory)
    names = [name for name in list_directory(staging_directory) if name not in publish_last]
    for name in [*names, *publish_last]:
        source, target = os.path.join(staging_directory, name), os.path.join(directory, name)
        if is_directory(source) and exists(target):  # A rename cannot replace a non-empty directory.
            replace_path(target, f"{source}.{uuid.uuid4().hex}")
        replace_path(source, target)


def _remove_tree(directory: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        _dispatch(directory, shutil.rmtree, "rmtree")


@contextlib.contextmanager
def convert_io_errors() -> Iterator[None]:
    """Converts I/O errors (permission denied, disk full, unknown scheme) to UserError. Also a decorator."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(str(error)) from None
    except get_tensorflow_errors() as error:
        raise UserError(error.message) from None
