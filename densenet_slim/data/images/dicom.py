"""Decodes single-frame DICOM images, in the order of PS3.3 C.11: modality LUT, VOI LUT or window, then inversion."""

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
# A first element of group 2 or 8, in either byte order, followed by a value representation or a short length.
_FIRST_ELEMENT = re.compile(rb"(?s)([\x02\x08]\0[\0-\x20]\0|\0[\x02\x08]\0[\0-\x20])([A-Z]{2}|.\0\0\0|\0\0\0.)")
_PLACEHOLDER_ID = re.compile(r"anon(ymous|ymi[sz]ed)?|unknown|none|null|n/?a|removed|[0\W_]*", re.I)
_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


@dataclasses.dataclass(frozen=True, eq=False)
class DicomImage:
    """The pixels of a DICOM file. Every array is [height, width, 1 or 3].

    Attributes:
        pixels: The uint8 picture that the file describes, or None for `samples` without a usable VOI LUT or window.
        stored: The stored values.
        samples: The values after the modality LUT, for a gray image of a high bit depth.
        identity_samples: The values that such an image's content hash is computed from. They never change.
        is_inverted: Whether low `samples` are white.
        padding: bool, the pixels that are outside the image, or None.
        window_error: Why the file's own window is unusable, or ''.
        patient_id: PatientID, or '' if it is absent or an anonymizer's placeholder.
    """

    pixels: np.ndarray | None
    stored: np.ndarray
    samples: np.ndarray | None = None
    identity_samples: np.ndarray | None = None
    is_inverted: bool = False
    padding: np.ndarray | None = None
    window_error: str = ""
    patient_id: str = ""


def is_dicom(data: bytes) -> bool:
    """Returns whether `data` starts like a DICOM file, with its preamble or without."""
    return data[_HEADER_BYTES - 4 : _HEADER_BYTES] == b"DICM" or bool(_FIRST_ELEMENT.match(data))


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
    if data[_HEADER_BYTES - 4 : _HEADER_BYTES] != b"DICM":
        raise UserError(f"{name}: DICOM file without the preamble that states its encoding; DCMTK's dcmconv adds it")
    try:
        import pydicom
    except ImportError:
        raise UserError(f"{name}: DICOM requires the extra: pip install 'densenet-slim[dicom]'") from None
    try:
        dataset = pydicom.dcmread(io.BytesIO(data))
        if not any(map(dataset.get, _PIXEL_KEYWORDS)):
            raise UserError(f"{name}: DICOM file without pixel data")
        if (frame_count := int(dataset.get("NumberOfFrames") or 1)) > 1:
            raise UserError(f"{name}: DICOM file with {frame_count} frames; only single-frame files are supported")
        if dataset.Rows * dataset.Columns > max_pixels:
            raise UserError(f"{name}: larger than the limit of {max_pixels:,} pixels; scale it down")
        stored = pydicom.pixels.pixel_array(dataset, index=0).reshape(dataset.Rows, dataset.Columns, -1)
        is_gray = dataset.PhotometricInterpretation.startswith("MONOCHROME") and stored.shape[2] == 1
        image = _convert_gray(stored, dataset) if is_gray else DicomImage(_convert_color(stored, dataset), stored)
        patient_id = str(dataset.get("PatientID") or "").strip()
    except UserError:
        raise
    except Exception as error:  # pydicom and its codecs have no common exception type.
        raise UserError(f"{name}: DICOM file is corrupt or unsupported ({' '.join(str(error).split())})") from None
    window_error = (
        image.window_error and f"{name}: its window is unusable ({image.window_error}); pass --intensity_window"
    )
    return dataclasses.replace(
        image, window_error=window_error, patient_id="" if _PLACEHOLDER_ID.fullmatch(patient_id) else patient_id
    )


def _convert_color(stored: np.ndarray, dataset: Any) -> np.ndarray:
    from pydicom.pixels import apply_color_lut

    if dataset.PhotometricInterpretation != "PALETTE COLOR":
        if stored.shape[2] != 3:
            raise ValueError(f"{dataset.PhotometricInterpretation} with {stored.shape[2]} samples per pixel")
        low = -(2 ** (dataset.BitsStored - 1)) if stored.dtype.kind == "i" else 0
        return intensity.scale_to_uint8(stored, (low, low + 2**dataset.BitsStored - 1))
    if "RedPaletteColorLookupTableData" not in dataset:  # a segmented or a well-known palette
        colors = apply_color_lut(stored[..., 0], dataset)[..., :3]
        return intensity.scale_to_uint8(colors, (0, 255 if colors.dtype == np.uint8 else 65535))
    keywords, is_signed = (
        [f"{color}PaletteColorLookupTable" for color in ("Red", "Green", "Blue")],
        stored.dtype.kind == "i",
    )
    tables = [_read_table(dataset, f"{each}Descriptor", f"{each}Data", dataset, is_signed) for each in keywords]
    # Devices declare 16 bits for entries of 8, and 8 bits for entries of 16.
    maximum = 255 if max(entries.max() for entries, _, _ in tables) <= 255 else 65535
    return np.dstack([intensity.scale_to_uint8(_look_up(stored, *table[:2]), (0, maximum)) for table in tables])


def _read_table(item: Any, descriptor: str, keyword: str, dataset: Any, is_signed: bool) -> tuple[np.ndarray, int, int]:
    """Returns a lookup table's entries, the input value of its first entry, and its declared bits per entry."""
    count, first_value, bit_count = item[descriptor].value
    count, first_value, data = count % 2**16 or 2**16, first_value % 2**16, item[keyword].value
    if isinstance(data, bytes):
        data = np.frombuffer(data, "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2")
    entries = np.atleast_1d(np.array(data).astype("<u2"))
    if len(entries) == (count + 1) // 2 < count:  # two entries in each word
        entries = entries.view(np.uint8)
    return entries[:count], first_value - 2**16 * (is_signed and first_value >= 2**15), bit_count


def _look_up(values: np.ndarray, entries: np.ndarray, first_value: int) -> np.ndarray:
    return entries.take(np.rint(values).astype(np.int64) - first_value, mode="clip")


def _find_item(dataset: Any, sequence: str) -> Any:
    """Returns the item of a functional group of an enhanced object, or else `dataset`."""
    groups = [
        *dataset.get("PerFrameFunctionalGroupsSequence", ())[:1],
        *dataset.get("SharedFunctionalGroupsSequence", ()),
    ]
    return next((group[sequence][0] for group in groups if group.get(sequence)), dataset)


def _apply_modality_lut(stored: np.ndarray, item: Any, dataset: Any) -> np.ndarray:
    if item.get("ModalityLUTSequence"):
        table = _read_table(
            item.ModalityLUTSequence[0], "LUTDescriptor", "LUTData", dataset, bool(dataset.PixelRepresentation)
        )
        return _look_up(stored, *table[:2])
    slope, intercept = item.get("RescaleSlope"), item.get("RescaleIntercept")
    return stored if slope is None and intercept is None else stored * float(slope or 1) + float(intercept or 0)


def _convert_gray(stored: np.ndarray, dataset: Any) -> DicomImage:
    is_monochrome1, is_float = dataset.PhotometricInterpretation == "MONOCHROME1", stored.dtype.kind == "f"
    is_inverted = is_monochrome1 or dataset.get("PresentationLUTShape") == "INVERSE"
    stored, bit_count = (stored, 32) if is_float else (stored.astype(np.int64), dataset.BitsStored)
    low = -(2 ** (bit_count - 1)) if dataset.get("PixelRepresentation") else 0
    high, item = low + 2**bit_count - 1, _find_item(dataset, "PixelValueTransformationSequence")
    samples, padding, window_error = _apply_modality_lut(stored, item, dataset), _find_padding(stored, dataset), ""
    try:
        pixels = _apply_voi(
            samples, dataset, is_signed=_apply_modality_lut(np.array([low, high]), item, dataset).min() < 0
        )
    except (ValueError, TypeError) as error:
        pixels, window_error = None, str(error)
    is_low_bit_depth = bit_count <= 8 and not window_error and np.array_equal(samples, stored)
    if is_low_bit_depth and pixels is None:
        pixels = intensity.scale_to_uint8(stored, (low, high))
    pixels = None if pixels is None else intensity.present_pixels(pixels, is_inverted, padding)
    if is_low_bit_depth:
        return DicomImage(pixels, stored)
    mirrored = (0 if is_float else low + high) - stored if is_monochrome1 else stored
    identity_samples = (
        samples if mirrored is stored and item is dataset else _apply_modality_lut(mirrored, dataset, dataset)
    )
    if padding is not None:  # It must not extend the image's range.
        samples = np.where(padding, samples[~padding].min(), samples)
    return DicomImage(pixels, stored, samples, identity_samples, is_inverted, padding, window_error)


def _find_padding(stored: np.ndarray, dataset: Any) -> np.ndarray | None:
    prefix = {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    limits = [dataset.get(f"{prefix}PixelPadding{name}") for name in ("Value", "RangeLimit")]
    if not isinstance(limits[0], int | float):
        return None
    limits = [limit for limit in limits if isinstance(limit, int | float)]
    if not prefix:  # Devices write a signed value as an unsigned one, and conversely.
        limits = [(limit + 2**15) % 2**16 - 2**15 if dataset.PixelRepresentation else limit % 2**16 for limit in limits]
    padding = (stored >= min(limits)) & (stored <= max(limits))
    return padding if padding.any() and not padding.all() else None


def _apply_voi(values: np.ndarray, dataset: Any, is_signed: bool) -> np.ndarray | None:
    """Returns uint8 pixels by the file's first VOI LUT, else by its first window, or None if it has neither."""
    import pydicom

    item = _find_item(dataset, "FrameVOILUTSequence")
    if (table := (item.get("VOILUTSequence") or [{}])[0]).get("LUTDescriptor") and table.get("LUTData"):
        entries, first_value, bit_count = _read_table(table, "LUTDescriptor", "LUTData", dataset, is_signed)
        maximum = 2 ** max(bit_count, int(entries.max()).bit_length()) - 1
        return intensity.scale_to_uint8(_look_up(values, entries, first_value), (0, maximum))
    if item.get("WindowCenter") is None or not item.get("WindowWidth"):
        return None
    # pydicom derives its output range from these elements, which must be usable whatever the file has.
    window, is_rescaled = (
        pydicom.Dataset(),
        abs(dataset.get("RescaleSlope") or 0) >= 1e-3 and dataset.get("RescaleIntercept") is not None,
    )
    window.PhotometricInterpretation, window.BitsStored = "MONOCHROME2", dataset.get("BitsStored") or 16
    window.PixelRepresentation = dataset.get("PixelRepresentation") or 0
    if is_rescaled:
        window.RescaleSlope, window.RescaleIntercept = dataset.RescaleSlope, dataset.RescaleIntercept
    center, width = (float(np.ravel(item.get(name))[0]) for name in ("WindowCenter", "WindowWidth"))
    function = item.get("VOILUTFunction") or "LINEAR"
    # LINEAR is defined for widths of at least 1, which floats and small slopes do not have.
    window.VOILUTFunction = "LINEAR_EXACT" if function == "LINEAR" and width < 1 else function
    window.add_new("WindowCenter", "FD", center)
    window.add_new("WindowWidth", "FD", width)
    with np.errstate(over="ignore"):
        black, white = pydicom.pixels.apply_windowing(np.array([-np.inf, np.inf]), window)
        return intensity.scale_to_uint8(pydicom.pixels.apply_windowing(values, window), (black, white))
