"""MNIST and Fashion-MNIST, as idx files with or without gzip."""

import math
import struct

import numpy as np

from densenet_slim.data import catalog
from densenet_slim.data.manifest import Manifest
from densenet_slim.data.sources.public.arrays import build_array_manifest, map_files_by_name, read_array_file
from densenet_slim.utils.errors import UserError

_PREFIXES = {"train": "train", "test": "t10k"}


def read_manifest(name: str, path: str) -> Manifest:
    """Reads the four idx files of `name` from `path`. Raises UserError if one is missing or corrupt."""
    # Some extractors write train-images.idx3-ubyte.
    paths = {key.removesuffix(".gz").replace(".idx", "-idx"): file for key, file in map_files_by_name(path).items()}
    parts = []
    for split, prefix in _PREFIXES.items():
        filenames = f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"
        if missing := [filename for filename in filenames if filename not in paths]:
            raise UserError(f"{path} has no {missing[0]} or {missing[0]}.gz; expected a directory of four idx files")
        image_path, label_path = (paths[filename] for filename in filenames)
        parts.append((image_path, split, _read_array(image_path, 3)[..., None], _read_array(label_path, 1)))
    return build_array_manifest(catalog.KNOWN_DATASETS[name].get_class_names(), parts)


def _read_array(file_path: str, rank: int) -> np.ndarray:
    data, header_bytes = read_array_file(file_path), 4 + 4 * rank
    if len(data) < header_bytes or data[:4] != bytes([0, 0, 8, rank]):
        raise UserError(f"{file_path} is not an idx{rank} file of bytes")
    shape = struct.unpack(f">{rank}I", data[4:header_bytes])
    if len(data) - header_bytes != math.prod(shape) or not all(shape):
        raise UserError(f"{file_path} is corrupt: its header gives the shape {shape}, and it has {len(data):,} bytes")
    return np.frombuffer(data, np.uint8, offset=header_bytes).reshape(shape)
