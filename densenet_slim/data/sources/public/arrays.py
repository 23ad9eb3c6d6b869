"""Shared by the readers of public data sets whose images are arrays."""

import bisect
import gzip
import itertools
import os
import zlib
from collections.abc import Sequence

import numpy as np

from densenet_slim import tasks
from densenet_slim.data.manifest import Manifest
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

MAX_ARRAY_BYTES = 2 << 30  # of one CIFAR or idx file, decompressed


def build_array_manifest(class_names: list[str], parts: Sequence[tuple[str, str, np.ndarray, np.ndarray]]) -> Manifest:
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

    return Manifest(
        tasks.create_task(class_names),
        names=[""] * starts[-1],
        labels=np.concatenate([labels for *_, labels in parts]).astype(np.int64),
        splits=[split for _, split, _, labels in parts for _ in labels],
        read_row=read_row,
        digest=files.compute_digest(image.tobytes() for _, _, pixels, _ in parts for image in pixels),
    )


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
