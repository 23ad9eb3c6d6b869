"""The converter's first pass: decodes every image to find corrupt files, shapes and duplicates."""

import dataclasses
import functools
import itertools
import os

import numpy as np

from densenet_slim.data import catalog, identity
from densenet_slim.data.images import decoding, intensity
from densenet_slim.data.manifest import CHUNK_SIZE, Manifest
from densenet_slim.data.settings import PER_IMAGE, IntensitySetting, format_intensity_range
from densenet_slim.utils import progress
from densenet_slim.utils.errors import UserError

# `bytes` estimates the stored size, and is 0 for an image that cannot be read.
# `range` is the `select_range` of an image of a high bit depth, and `extent` its `measure_extent`. Both can be NaN.
# `has_dicom_window` and `has_hidden_content` are those of `DecodedImage`.
IMAGE_INFO_DTYPE = np.dtype(
    [
        *[("content_hash", np.uint64), ("shape", np.int32, 3), ("bytes", np.int64), ("patient_hash", np.uint64)],
        *[
            ("range", np.float64, 2),
            ("extent", np.float64, 2),
            ("has_dicom_window", bool),
            ("has_hidden_content", bool),
        ],
    ]
)
_NO_RANGE = (np.nan, np.nan)


@dataclasses.dataclass(frozen=True, eq=False)
class ValidatedManifest:
    """A manifest with the results of the first pass. `image_info` and `group_hashes` have one entry per row."""

    manifest: Manifest
    image_info: np.ndarray
    group_hashes: np.ndarray
    intensity_range: IntensitySetting

    def group_rows_by_split(self) -> dict[str, np.ndarray]:
        """Returns the readable rows that the manifest puts in each split."""
        splits = np.array(self.manifest.splits, object)
        return {split: np.flatnonzero((self.image_info["bytes"] > 0) & (splits == split)) for split in catalog.SPLITS}


def validate_images(manifest: Manifest, known_info: np.ndarray | None = None) -> tuple[np.ndarray, list[str]]:
    """Returns [rows] of IMAGE_INFO_DTYPE, and one error message per unreadable image.

    `known_info` is an earlier result, which is completed in place: its readable rows are not decoded again.

    Raises UserError if no image is readable.
    """
    row_count = len(manifest.labels)
    image_info = np.zeros(row_count, IMAGE_INFO_DTYPE) if known_info is None else known_info
    errors, rows = [], np.flatnonzero(image_info["bytes"] == 0)
    results = progress.parallel_map(functools.partial(_inspect_image, manifest), map(int, rows), CHUNK_SIZE)
    for row, result in zip(rows, progress.show_progress(results, len(rows), "Checking images"), strict=True):
        if isinstance(result, str):
            errors.append(result)
        else:
            image_info[row] = result
    if len(errors) == row_count:
        raise UserError(". The first error: ".join([f"none of the {row_count:,} images can be read", *errors[:1]]))
    return image_info, errors


def compute_group_hashes(manifest: Manifest, image_info: np.ndarray) -> np.ndarray:
    """Returns uint64 [rows]: the hash of each row's group in `manifest`, or else of its DICOM PatientID."""
    hashes = manifest.compute_group_hashes()
    return np.where(
        (hashes == identity.NO_GROUP) & manifest.settings.detects_groups, image_info["patient_hash"], hashes
    )


def _inspect_image(manifest: Manifest, row: int) -> tuple[object, ...] | str:
    """Returns the fields of IMAGE_INFO_DTYPE for `row`, or an error message."""
    image = manifest.read_row(row)
    if isinstance(image, np.ndarray):
        if image.dtype == np.uint8:
            return (
                identity.hash_pixels(image),
                image.shape,
                image.nbytes,
                identity.NO_GROUP,
                _NO_RANGE,
                _NO_RANGE,
                False,
                False,
            )
        decoded, byte_count = decoding.wrap_array(image), image.size
    else:
        try:
            decoded = decoding.decode_image(image, manifest.names[row] or f"image {row}")
        except UserError as error:
            return str(error).removeprefix(os.path.join(manifest.root, ""))
        byte_count = len(image) if isinstance(image, bytes) else os.path.getsize(image)
    samples, patient_id = decoded.samples, decoded.scan.patient_id if decoded.scan else ""
    ranges = (
        [_NO_RANGE] * 2
        if samples is None
        else [intensity.select_range(samples), intensity.measure_extent(samples) or _NO_RANGE]
    )
    shape = decoded.image.height, decoded.image.width, 3 if decoded.image.mode.startswith("RGB") else 1
    patient_hash = identity.hash_group(patient_id, manifest.settings.group_namespace)
    return (
        decoded.compute_hash(),
        shape,
        byte_count,
        patient_hash,
        *ranges,
        decoded.has_dicom_window,
        decoded.has_hidden_content(),
    )


def select_intensity_range(manifest: Manifest, image_info: np.ndarray, setting: IntensitySetting) -> IntensitySetting:
    """Returns None if no image has a high bit depth, and otherwise `setting` or the range that contains every image.

    Without `setting`, DICOM files that all have a window of their own get PER_IMAGE.

    Raises:
        UserError: If only some images have their own window, or a varied image would be almost constant. With
            `setting`, which may clip an image on purpose, that takes most of the images.
    """
    has_samples = (image_info["bytes"] > 0) & ~np.isnan(image_info["range"][:, 0])
    rows, selected = np.flatnonzero(has_samples), setting if has_samples.any() else None
    lows, highs = image_info["range"][rows].T
    if len(rows) and not setting:
        selected = float(lows.min()), float(highs.max())
        if (has_window := image_info["has_dicom_window"][rows]).all():
            selected = PER_IMAGE
        elif has_window.any():
            raise UserError(
                f"{manifest.describe_row(rows[np.argmax(has_window)])} has a DICOM window, but "
                f"{manifest.describe_row(rows[np.argmin(has_window)])} has none; pass --intensity_window=LOW,HIGH for "
                f"one scale (the images span {format_intensity_range(selected)}), or --intensity_window={PER_IMAGE}"
            )
    is_lost, extents = image_info["has_hidden_content"].copy(), image_info["extent"][rows]
    if isinstance(selected, tuple):
        is_lost[rows] = intensity.count_levels(extents.T, selected) < intensity.MIN_LEVELS
    if is_lost.sum() > (np.count_nonzero(image_info["bytes"]) / 2 if setting else 0):
        advice = f"correct or remove it, or pass --intensity_window={PER_IMAGE} to keep it"
        if (is_lost & has_samples).any() and np.isfinite(extents).any():
            typical = float(np.nanmedian(extents[:, 0])), float(np.nanmedian(extents[:, 1]))
            advice = f"pass --intensity_window={format_intensity_range(typical)} (a typical image's), or {PER_IMAGE}"
        cause = (
            f"--intensity_window={format_intensity_range(selected)}"
            if isinstance(selected, tuple)
            else "its window or a white background"
        )
        raise UserError(
            f"with {cause}, {manifest.describe_row(int(is_lost.argmax()))} would be almost constant, as would "
            f"{is_lost.sum() - 1:,} other images; {advice}"
        )
    return selected


def find_cross_split_duplicates(manifest: Manifest, image_info: np.ndarray, splits: dict[str, np.ndarray]) -> list[str]:
    """Returns one line per image whose pixels also occur in an earlier split. `splits` maps names to rows."""
    lines, digests = [], image_info["content_hash"]
    for (first_split, first_rows), (second_split, second_rows) in itertools.combinations(splits.items(), 2):
        first_rows = first_rows[np.argsort(digests[first_rows], kind="stable")]
        duplicate_rows = np.sort(second_rows[np.isin(digests[second_rows], digests[first_rows])])
        original_rows = first_rows[np.searchsorted(digests[first_rows], digests[duplicate_rows])]
        for row, original_row in zip(duplicate_rows, original_rows, strict=True):
            duplicate, original = manifest.describe_row(row), manifest.describe_row(original_row)
            lines.append(f"{duplicate} ({second_split}) is identical to {original} ({first_split})")
    return lines
