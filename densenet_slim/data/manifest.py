"""The common representation of the converter's inputs, and helpers for their readers."""

import bisect
import dataclasses
import gzip
import itertools
import os
import zlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from densenet_slim.data import identity
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

MAX_ARRAY_BYTES = 2 << 30  # Of one CIFAR or idx file, decompressed.
CHUNK_SIZE = 8  # Rows per task of the thread pool.


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A table with one row per image. `read_row` must be thread-safe."""

    class_names: list[str]
    names: Sequence[str]  # The path of each image, or '' where it has none.
    labels: np.ndarray  # [rows] of class ids, or [rows, classes] of 1, 0 and -1.
    splits: Sequence[str]
    read_row: Callable[[int], str | bytes | np.ndarray]  # A row's path, encoded bytes, or pixels.
    groups: Sequence[str] | None = None  # Rows of one group stay in one split. '' is no group.
    digest: str = ""  # A hash of the files' listing or contents.
    messages: Sequence[str] = ()  # Exclusions and assumptions, printed during conversion.
    root: str = ""  # The directory that stored names are relative to.
    # The `files.stat_files` of the files whose contents `digest` does not cover.
    file_status: np.ndarray = dataclasses.field(default_factory=lambda: files.stat_files([]))
    group_origin: str = ""  # What `groups` were read from, for the summary.
    uses_patient_ids: bool = True  # Whether a DICOM image without a group gets its PatientID as one.
    group_namespace: str | None = None
    ambiguities: Sequence[str] = ()  # Assumptions that need a flag. A new conversion raises the first as an error.

    def get_relative_name(self, row: int) -> str:
        """Returns the path of `row` relative to `root`, or '' if it has none."""
        return self.names[row].removeprefix(os.path.join(self.root, ""))

    def compute_group_hashes(self) -> np.ndarray:
        """Returns uint64 [rows], the hash of each row's group."""
        if not (groups := self.groups):
            return np.full(len(self.labels), identity.NO_GROUP, np.uint64)
        hashes = {group: identity.hash_group(group, self.group_namespace) for group in set(groups)}
        return np.array([hashes[group] for group in groups], np.uint64)

    def describe_row(self, row: int) -> str:
        """Returns the path of `row`, or its split and index if it has no path."""
        return self.get_relative_name(row) or f"{self.splits[row]} image {row - self.splits.index(self.splits[row])}"


def build_file_source(
    class_names: list[str], paths: list[str], labels: np.ndarray, splits: Sequence[str], root: str
) -> Source:
    """Returns the source of the image files `paths`, whose stored names are relative to `root`."""
    status = files.stat_files(paths)
    digest = files.compute_listing_digest(paths, root, status)
    return Source(class_names, paths, labels, splits, paths.__getitem__, digest=digest, root=root, file_status=status)


def build_array_source(class_names: list[str], parts: Sequence[tuple[str, str, np.ndarray, np.ndarray]]) -> Source:
    """Concatenates `parts`, each (filename, split, uint8 images [N, height, width, channels], labels [N]).

    Raises UserError if a part has the wrong number of labels or a label out of range.
    """
    for file, _, pixels, labels in parts:
        if labels.shape != (len(pixels),):
            raise UserError(f"{file}: {len(pixels):,} images but {labels.size:,} labels")
        if len(invalid := np.flatnonzero((labels < 0) | (labels >= len(class_names)))):
            raise UserError(
                f"{file}, image {invalid[0]}: label {labels[invalid[0]]} is out of range for {len(class_names)} classes"
            )
    starts = [0, *itertools.accumulate(len(labels) for *_, labels in parts)]

    def read_row(row: int) -> np.ndarray:
        part = bisect.bisect_right(starts, row) - 1
        return parts[part][2][row - starts[part]]

    return Source(
        class_names,
        names=[""] * starts[-1],
        labels=np.concatenate([labels for *_, labels in parts]).astype(np.int64),
        splits=[split for _, split, _, labels in parts for _ in labels],
        read_row=read_row,
        digest=files.compute_digest(image.tobytes() for _, _, pixels, _ in parts for image in pixels),
    )


def map_class_ids(class_names: Sequence[str]) -> Mapping[str, int]:
    """Returns the id of each class name."""
    return {name: class_id for class_id, name in enumerate(class_names)}


def map_files_by_name(path: str) -> dict[str, str]:
    """Maps base names to paths, for the file `path` or the files in the directory `path` and its subdirectories."""
    if not os.path.isdir(path):
        return {os.path.basename(path): path}
    entries = sorted(entry.path for entry in os.scandir(path))
    directories = [entry for entry in entries if os.path.isdir(entry) and os.access(entry, os.R_OK)]
    nested_entries = sorted(entry.path for directory in directories for entry in os.scandir(directory))
    return {os.path.basename(file): file for file in nested_entries + entries if os.path.isfile(file)}


def read_array_file(path: str) -> bytes:
    """Returns the contents of `path`, decompressed if it ends in .gz. Raises UserError if truncated or too large."""
    try:
        with gzip.open(path) if path.endswith(".gz") else open(path, "rb") as file:
            data = bytearray()
            while len(data) <= MAX_ARRAY_BYTES and (block := file.read(1 << 20)):
                data += block
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise UserError(f"{path} is not a valid gzip file; download it again") from None
    if len(data) > MAX_ARRAY_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_ARRAY_BYTES >> 30} GiB")
    return bytes(data)
