"""SVHN's cropped digits: train_32x32.mat, test_32x32.mat and extra_32x32.mat."""

import numpy as np

from densenet_slim.data import catalog
from densenet_slim.data.manifest import Manifest
from densenet_slim.data.sources.public.arrays import build_array_manifest, map_files_by_name
from densenet_slim.utils.errors import UserError


def read_manifest(path: str) -> Manifest:
    """Reads each file present under `path` as one split. Raises UserError if there is none or one is corrupt."""
    spec, paths = catalog.KNOWN_DATASETS["svhn"], map_files_by_name(path)
    parts = [(file, split, *_read_mat_file(file)) for split in spec.splits if (file := paths.get(f"{split}_32x32.mat"))]
    if not parts:
        raise UserError(f"{path} has no train_32x32.mat, test_32x32.mat or extra_32x32.mat")
    return build_array_manifest(spec.get_class_names(), parts)


def _read_mat_file(file: str) -> tuple[np.ndarray, np.ndarray]:
    import scipy.io  # slow to import

    try:
        arrays = scipy.io.loadmat(file, variable_names=("X", "y"))
        pixels, labels = arrays["X"], arrays["y"].ravel().astype(np.int64)
    except Exception as error:  # SciPy raises several exception types for a corrupt file.
        raise UserError(f"{file} is not a valid MATLAB file with X and y ({error})") from None
    if pixels.ndim != 4 or pixels.shape[:3] != (32, 32, 3) or pixels.dtype != np.uint8:
        raise UserError(f"{file}: X is {pixels.dtype} {pixels.shape}, not uint8 (32, 32, 3, images)")
    return np.moveaxis(pixels, 3, 0), np.where(labels == 10, 0, labels)  # The files label the digit 0 as 10.
