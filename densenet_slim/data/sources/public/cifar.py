"""CIFAR-10 and CIFAR-100 in the Python or the binary format, archived or extracted."""

import io
import os
import pickle
import tarfile
import zlib
from typing import Any

import numpy as np

from densenet_slim.data import catalog
from densenet_slim.data.manifest import Manifest
from densenet_slim.data.sources.public import arrays
from densenet_slim.utils.errors import UserError

_IMAGE_BYTES = 3 * 32 * 32
_BATCHES = {
    "cifar10": {**{f"data_batch_{number}": "train" for number in range(1, 6)}, "test_batch": "test"},
    "cifar100": {"train": "train", "test": "test"},
}
_LABEL_KEYS = {"cifar10": b"labels", "cifar100": b"fine_labels"}
_LABEL_BYTES = {"cifar10": 1, "cifar100": 2}  # CIFAR-100 has the coarse label first.


def read_manifest(name: str, path: str) -> Manifest:
    """Reads `name` ('cifar10' or 'cifar100') from `path`. Raises UserError for a missing or corrupt batch."""
    batches = _BATCHES[name]
    contents = _read_batch_files(name, path, {batch + suffix for batch in batches for suffix in ("", ".bin")})
    parts = []
    for batch, split in batches.items():
        if (filename := f"{batch}.bin") in contents:
            planes, labels = _parse_binary_batch(contents[filename], _LABEL_BYTES[name], f"{path}: {filename}")
        elif (filename := batch) in contents:
            planes, labels = _parse_pickle_batch(contents[filename], _LABEL_KEYS[name], f"{path}: {filename}")
        else:
            raise UserError(f"{path} has no {batch} or {batch}.bin; expected the {name} archive or its contents")
        parts.append((f"{path}: {filename}", split, planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels))
    return arrays.build_array_manifest(catalog.KNOWN_DATASETS[name].get_class_names(), parts)


def _read_batch_files(name: str, path: str, filenames: set[str]) -> dict[str, bytes]:
    """Returns the contents of `filenames` from a directory, an archive, or an archive in a directory."""
    if os.path.isdir(path):
        paths = arrays.map_files_by_name(path)
        prefix = name.replace("cifar", "cifar-") + "-"
        archives = [paths[filename] for filename in paths if filename.startswith(prefix) and ".tar" in filename]
        if filenames & set(paths) or not archives:
            return {filename: arrays.read_array_file(paths[filename]) for filename in filenames & set(paths)}
        path = archives[0]
    contents = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                filename = os.path.basename(member.name)
                if filename in filenames and member.isfile() and member.size <= arrays.MAX_ARRAY_BYTES:
                    contents[filename] = archive.extractfile(member).read()  # type: ignore[union-attr]
    except (tarfile.TarError, EOFError, OSError, zlib.error):
        raise UserError(f"{path} is not a valid tar archive; download it again, or pass its contents") from None
    return contents


def _parse_binary_batch(data: bytes, label_bytes: int, location: str) -> tuple[np.ndarray, np.ndarray]:
    record_bytes = label_bytes + _IMAGE_BYTES
    if len(data) % record_bytes:
        raise UserError(f"{location} is truncated: {len(data):,} bytes are not a whole number of images")
    rows = np.frombuffer(data, np.uint8).reshape(-1, record_bytes)
    return rows[:, label_bytes:], rows[:, label_bytes - 1]


def _parse_pickle_batch(data: bytes, label_key: bytes, location: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        batch = _RestrictedUnpickler(io.BytesIO(data), encoding="bytes").load()
        *_, column_major, pixels = batch[b"data"].state
        planes = np.frombuffer(pixels, np.uint8).reshape(-1, _IMAGE_BYTES, order="F" if column_major else "C")
        return planes, np.array(batch[label_key], np.int64)
    except Exception as error:  # A corrupt pickle can raise any exception type.
        raise UserError(f"{location} is not a CIFAR batch ({error})") from None


class _NumpyStub:
    """Replaces the NumPy classes in a pickle, and stores their state without interpreting it."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    """Never imports or calls a global that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _NumpyStub
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
