"""Decodes single-frame DICOM images with pydicom. This module does not import TensorFlow."""

import dataclasses
import io
import os
import re
from typing import Any

import numpy as np

from densenet_slim.data.images import intensity
from densenet_slim.utils.errors import UserError

_HEADER_BYTES = 132
# Scanners write files with no extension, or named by a UID.
_UNTYPED_FILENAME = re.compile(r"(?!DICOMDIR\Z)([^.]+|.*\.\d+)", re.I)
_PLACEHOLDER_ID = re.compile(r"anon(ymous|ymi[sz]ed)?|unknown|none|null|n/?a|removed|[0\W_]*", re.I)
_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


@dataclasses.dataclass(frozen=True, eq=False)
class DicomImage:
    """The pixels of a DICOM file. In both arrays, larger values are brighter.

    Attributes:
        pixels: uint8 [height, width, 1 or 3], or None for a deep image without a VOI LUT or window.
        samples: [height, width, 1] after the modality LUT for a deep gray image, else None.
        patient_id: PatientID, or '' if it is absent or an anonymizer's placeholder.
    """

    pixels: np.ndarray | None
    samples: np.ndarray | None
    patient_id: str


def is_dicom(data: bytes) -> bool:
    """Returns whether `data` starts with the preamble and the prefix of a DICOM file."""
    return data[_HEADER_BYTES - 4 : _HEADER_BYTES] == b"DICM"


def is_untyped_dicom_file(entry: os.DirEntry[str]) -> bool:
    """Returns whether `entry` is a readable DICOM file whose name has no extension."""
    if not (_UNTYPED_FILENAME.fullmatch(entry.name) and entry.is_file() and os.access(entry, os.R_OK)):
        return False
    with open(entry, "rb") as file:
        return is_dicom(file.read(_HEADER_BYTES))


def decode_dicom(data: bytes, name: str, max_pixels: int) -> DicomImage:
    """Decodes the contents of a DICOM file.

    Raises:
        UserError: pydicom is not installed, or the file is corrupt, is not one image, or has over `max_pixels` pixels.
            The message starts with `name`.
    """
    try:
        import pydicom
    except ImportError:
        raise UserError(f"{name}: DICOM requires the extra: pip install 'densenet-slim[dicom]'") from None
    try:
        dataset = pydicom.dcmread(io.BytesIO(data))
        if not any(keyword in dataset for keyword in _PIXEL_KEYWORDS):
            raise UserError(f"{name}: DICOM file without pixel data")
        if (frame_count := int(dataset.get("NumberOfFrames") or 1)) > 1:
            raise UserError(f"{name}: DICOM file with {frame_count} frames; only single-frame files are supported")
        if dataset.Rows * dataset.Columns > max_pixels:
            raise UserError(f"{name}: larger than the limit of {max_pixels:,} pixels; scale it down")
        stored = dataset.pixel_array.reshape(dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
        is_gray = dataset.PhotometricInterpretation.startswith("MONOCHROME") and stored.shape[2] == 1
        pixels, samples = _convert_gray(stored, dataset) if is_gray else (_convert_color(stored, dataset), None)
        patient_id = str(dataset.get("PatientID") or "").strip()
    except UserError:
        raise
    except Exception as error:  # pydicom and its codecs have no common exception type.
        raise UserError(f"{name}: DICOM file is corrupt or unsupported ({' '.join(str(error).split())})") from None
    return DicomImage(pixels, samples, "" if _PLACEHOLDER_ID.fullmatch(patient_id) else patient_id)


def _convert_color(stored: np.ndarray, dataset: Any) -> np.ndarray:
    from pydicom.pixels import apply_color_lut

    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colors = apply_color_lut(stored[..., 0], dataset)[..., :3]
        return intensity.scale_to_uint8(colors, (0, 255 if colors.dtype == np.uint8 else 65535))
    if stored.shape[2] != 3:
        raise ValueError(f"{dataset.PhotometricInterpretation} with {stored.shape[2]} samples per pixel")
    return intensity.scale_to_uint8(stored, (0, 2**dataset.BitsStored - 1))


def _convert_gray(stored: np.ndarray, dataset: Any) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Returns the `pixels` and the `samples` of `DicomImage`."""
    from pydicom.pixels import apply_modality_lut

    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    if stored.dtype.kind == "f":
        return None, apply_modality_lut(-stored if is_inverted else stored, dataset)
    stored, bit_count = stored.astype(np.int64), dataset.BitsStored
    low = -(2 ** (bit_count - 1)) if dataset.PixelRepresentation else 0
    high = low + 2**bit_count - 1
    pixels = _apply_voi(apply_modality_lut(stored, dataset), dataset)
    if is_inverted:
        # The samples are mirrored within the stored range, so that one fixed window suits both polarities.
        pixels, stored = None if pixels is None else 255 - pixels, low + high - stored
    samples = apply_modality_lut(stored, dataset)
    if bit_count > 8 or not np.array_equal(samples, stored):
        return pixels, samples
    return intensity.scale_to_uint8(stored, (low, high)) if pixels is None else pixels, None


def _apply_voi(values: np.ndarray, dataset: Any) -> np.ndarray | None:
    """Returns uint8 pixels by the file's first VOI LUT, else by its first window, or None if it has neither."""
    from pydicom.pixels import apply_voi, apply_windowing

    table = (dataset.get("VOILUTSequence") or [{}])[0]
    if table.get("LUTDescriptor") and table.get("LUTData"):
        entry_count, first_value, bit_count = table.LUTDescriptor
        # pydicom indexes the table in the integer type of its entries, which larger inputs would overflow.
        table.LUTDescriptor = [entry_count, first_value, 16]
        inputs = np.rint(values).astype(np.int64).clip(first_value, first_value + (entry_count or 2**16) - 1)
        return intensity.scale_to_uint8(apply_voi(inputs, dataset), (0, 2**bit_count - 1))
    if dataset.get("WindowCenter") is None or not dataset.get("WindowWidth"):
        return None
    with np.errstate(over="ignore"):
        black, white = apply_windowing(np.array([-np.inf, np.inf]), dataset)
        return intensity.scale_to_uint8(apply_windowing(values, dataset), (black, white))
