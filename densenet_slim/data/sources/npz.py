"""A NumPy .npz archive with an array of images and an array of labels, for all data or for each split."""

import functools
import threading
import zipfile
import zlib
from collections.abc import Sequence

import numpy as np

from densenet_slim import tasks
from densenet_slim.data import catalog
from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import Manifest
from densenet_slim.data.settings import DataSettings
from densenet_slim.data.sources import split_names
from densenet_slim.tasks.label_parsing import LabelCells
from densenet_slim.utils import files
from densenet_slim.utils.errors import InapplicableSettingError, UserError

_IMAGE_KEYS = ("images", "image", "imgs", "x", "data")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target")


def read_manifest(path: str, settings: DataSettings) -> Manifest:
    """Reads the labels of the archive at `path`. Its images are read into memory on first use. No pickle is loaded.

    Raises UserError if the arrays are missing, ambiguous or corrupt, or are not 2D images and their labels.
    """
    status = files.stat_files([path])
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is not an .npz archive, or is truncated")
    with zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    image_keys = _select_keys(path, keys, settings.image_key, _IMAGE_KEYS, "image_key")
    label_keys = _select_keys(path, keys, settings.label_key, _LABEL_KEYS, "label_key")
    arrays = {split: np.atleast_1d(_load_array(path, key)) for split, key in label_keys.items() if split in image_keys}
    if len({array.shape[1:] for array in arrays.values()}) != 1:
        raise UserError(f"{path}: each split needs images and labels of one shape; set --image_key and --label_key")
    task, labels, is_labeled, messages = tasks.parse_labels(_format_cells(path, arrays), settings.label_mode)
    if not is_labeled.all():
        raise UserError(f"{path}: image {int(is_labeled.argmin())} has no label")
    messages = list(messages) + [
        f"Excluded {key!r}, which has no labels." for split, key in image_keys.items() if split not in arrays
    ]
    if unused_keys := [key for key in keys if key not in (*image_keys.values(), *label_keys.values())]:
        messages.append(f"Not used: {', '.join(unused_keys)}")
    splits = [split for split, array in arrays.items() for _ in range(len(array))]
    starts, lock = {split: splits.index(split) for split in set(splits)}, threading.Lock()

    @functools.cache
    def load_images(split: str) -> np.ndarray | UserError:
        try:
            return _load_images(path, image_keys[split], len(arrays[split]))
        except UserError as error:
            return error

    def read_row(row: int) -> np.ndarray:
        with lock:
            pixels = load_images(splits[row])
        if isinstance(pixels, UserError):
            raise pixels
        return pixels[row - starts[splits[row]]]

    digest = files.compute_digest([files.compute_listing_digest([path], path, status), image_keys])
    return Manifest(
        task,
        [""] * len(splits),
        labels,
        splits,
        read_row,
        None,
        digest,
        messages,
        file_status=status,
        settings=settings,
    )


def _select_keys(
    path: str, keys: list[str], requested: str | None, defaults: Sequence[str], flag: str
) -> dict[str, str]:
    """Maps each split to its key: `requested` or one of `defaults`, with or without the split's name."""
    names = [split_names.remove_split(requested)] if requested else defaults
    matches = [key for key in keys if split_names.remove_split(key) in names]
    key_by_split = {split_names.find_split(key) or "train": key for key in matches}
    if not matches or len(key_by_split) < len(matches):
        raise InapplicableSettingError(
            flag, f"{path}: set --{flag} to the name of an array, without its split; it has {', '.join(keys)}"
        )
    return {split: key_by_split[split] for split in catalog.SPLITS if split in key_by_split}


def _load_array(path: str, key: str) -> np.ndarray:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return np.asarray(archive[key])
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path}: cannot read the array {key!r} ({error})") from None


def _load_images(path: str, key: str, label_count: int) -> np.ndarray:
    """Returns [label_count, height, width, 1 or 3]."""
    stored = _load_array(path, key)
    pixels = stored[..., None] if stored.ndim == 3 else stored
    if pixels.ndim == 4 and pixels.shape[3] not in (1, 3) and pixels.shape[1] in (1, 3):
        pixels = pixels.transpose(0, 2, 3, 1)
    has_valid_shape = pixels.ndim == 4 and len(pixels) == label_count and pixels.shape[3] in (1, 3)
    if (
        not has_valid_shape
        or pixels.dtype.kind not in "uif"
        or not 0 < np.prod(pixels.shape[1:3]) <= decoding.MAX_PIXELS
    ):
        raise UserError(
            f"{path}: {key!r} is {stored.dtype} {list(stored.shape)}, not {label_count:,} numeric 2D images with "
            "1 or 3 channels, one for each label"
        )
    return pixels


def _format_cells(path: str, arrays: dict[str, np.ndarray]) -> LabelCells:
    values = np.concatenate(list(arrays.values()))
    if values.ndim > 2 or values.dtype.kind not in "buifU" or not values.size:
        raise UserError(f"{path}: the labels must be one number or string per image, or one row of numbers")
    columns = values.reshape(len(values), -1).T.astype(str).tolist()
    names = ["label"] if len(columns) == 1 else map(str, range(len(columns)))
    class_names = sorted(set(columns[0])) if values.dtype.kind == "U" and len(columns) == 1 else ()
    return LabelCells(path, dict(zip(names, columns, strict=True)), lambda row: f"{path}, label {row}", class_names)
