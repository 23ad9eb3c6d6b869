"""Reproduces the splits of release 0.2.0 (format version 1), so that its runs resume on the same examples.

These splits depend on row indices. New runs and conversions use `splitting`.
"""

import contextlib
import os
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageOps

from densenet_slim.data import splitting
from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import Source
from densenet_slim.data.records import metadata
from densenet_slim.data.records.index import Index
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")


def select_trainer_validation(labels: np.ndarray, fraction: float) -> np.ndarray:
    """Returns bool [rows]: the trainer's version 1 hold-out. `labels` is [rows] or [rows, classes]."""
    return _select_stratified_rows(labels, np.arange(len(labels)), fraction, np.random.default_rng(0))


def select_converter_validation(
    labels: np.ndarray, image_info: np.ndarray, group_hashes: np.ndarray, fraction: float, rng: Generator
) -> np.ndarray:
    """Returns bool [rows]: the converter's version 1 hold-out. It advances `rng`, which then shuffles the splits."""
    # Version 1 distinguished a gray image from its RGB copy.
    digests = image_info["content_hash"] + image_info["shape"][:, 2].astype(np.uint64)
    return _select_stratified_rows(labels, splitting.find_linked_components(digests, group_hashes), fraction, rng)


def find_cached_conversion(run_fingerprint: str, split_names: Sequence[str]) -> str | None:
    """Returns the directory in the conversion cache whose `split_names` a run trained on, or None.

    `run_fingerprint` is the `fingerprint` in the run's settings. The entry outlives edits to its source.
    """
    cache = files.get_cache_directory("converted")
    for directory in files.list_matching_files(cache, "*") if os.path.isdir(cache) else ():
        with contextlib.suppress(UserError, OSError):  # The entry is corrupt, or lacks a split.
            if stored := metadata.read_metadata(directory):
                paths = [os.path.join(directory, metadata.INDEX_FILENAME.format(split)) for split in split_names]
                fingerprints = [Index.load(path).compute_fingerprint(len(stored.class_names)) for path in paths]
                if files.compute_digest(fingerprints) == run_fingerprint:
                    return directory
    return None


def find_rejected_rows(source: Source, rows: np.ndarray) -> list[int]:
    """Returns those of the readable `rows` that version 1 skipped, for their format or their EXIF data."""
    rejected_rows = []
    for row in rows.tolist():
        is_accepted = False
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(*decoding.DECODER_ERRORS, AttributeError):
            with Image.open(source.names[row], formats=_FORMATS) as image:
                ImageOps.exif_transpose(image, in_place=True)
            is_accepted = True
        if not is_accepted:
            rejected_rows.append(row)
    return rejected_rows


def _select_stratified_rows(
    labels: np.ndarray, component_ids: np.ndarray, fraction: float, rng: Generator
) -> np.ndarray:
    """Returns a boolean mask [rows] that selects about `fraction` of each class, in whole components.

    `labels` is [rows] or [rows, classes], and `component_ids` is [rows]. A component is stratified by its rarest class.
    A class with two or more components keeps at least one in each split.
    """
    sizes = np.bincount(component_ids)
    strata = np.full(len(sizes), np.iinfo(np.int64).max)
    np.minimum.at(strata, component_ids, _rank_class_rarity(labels))
    order = rng.permutation(len(sizes))
    order = order[np.argsort(strata[order], kind="stable")]
    is_validation = np.zeros(len(sizes), bool)
    remaining_quota = 0.0  # The rounding error carries over between classes, so the total matches `fraction`.
    for components in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        remaining_quota += fraction * sizes[components].sum()
        selected: list[int] = []
        for component in components:
            if sizes[component] < 2 * remaining_quota and len(selected) < len(components) - 1:
                selected.append(component)
                remaining_quota -= sizes[component]
        if not selected and len(components) > 1:
            selected.append(components[np.argmin(sizes[components])])
            remaining_quota -= sizes[selected[0]]
        is_validation[selected] = True
        remaining_quota = float(np.clip(remaining_quota, -1, 1))
    return is_validation[component_ids]


def _rank_class_rarity(labels: np.ndarray) -> np.ndarray:
    """Returns the frequency rank of each row's rarest class, from 0. Rows with no positive label rank last."""
    counts = np.bincount(labels) if labels.ndim == 1 else (labels == 1).sum(axis=0)
    order = np.argsort(counts, kind="stable")
    if labels.ndim == 1:
        return np.argsort(order)[labels]
    positive = labels[:, order] == 1
    return np.where(positive.any(axis=1), positive.argmax(axis=1), len(counts))
