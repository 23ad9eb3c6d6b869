"""Scales images of more than 8 bits a sample to 8 bits. This module does not import TensorFlow."""

import io
import re
import sys
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

IntensityRange: TypeAlias = tuple[float, float]  # The sample values that map to 0 and to 255.

INTEGER_MAXIMA = (255, 1023, 4095, 16383, 65535)
MIN_LEVELS = 8  # An image with fewer gray levels is almost constant.
_MAX_MEASURED_SAMPLES = 1 << 16
_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?|LA|[RGBA]);16([BLN])")


def infer_range(samples: np.ndarray) -> IntensityRange:
    """Returns 0 and the maximum of the smallest bit depth that contains `samples`, or else their extremes.

    Floats have 0 to 1 as one more depth. The range always includes 0.
    """
    maxima = (1, *INTEGER_MAXIMA) if samples.dtype.kind == "f" else INTEGER_MAXIMA
    values = _convert_to_finite(samples)
    low, high = min(float(values.min()), 0.0), float(values.max())
    if low == 0:
        high = float(next((maximum for maximum in maxima if high <= maximum), high))
    return low, high


def measure_extent(samples: np.ndarray) -> IntensityRange | None:
    """Returns the range of the central 99.8% of `samples`, or None if that has fewer than MIN_LEVELS values."""
    values = np.sort(_convert_to_finite(samples.ravel()[:: samples.size // _MAX_MEASURED_SAMPLES | 1]))
    values = values[len(values) // 1000 : len(values) - len(values) // 1000]
    return (float(values[0]), float(values[-1])) if np.count_nonzero(np.diff(values)) + 1 >= MIN_LEVELS else None


def count_levels(extent: Any, intensity_range: IntensityRange) -> Any:
    """Returns the number of gray levels that `extent`, [2] or [2, N], spans after `scale_to_uint8`."""
    low, high = np.clip(extent, *intensity_range)
    return (high - low) * 255 / (intensity_range[1] - intensity_range[0]) + 1


def select_range(samples: np.ndarray) -> IntensityRange:
    """Returns `infer_range`, unless that leaves a varied image fewer than MIN_LEVELS: then its own extremes."""
    bit_depth_range, extent = infer_range(samples), measure_extent(samples)
    if extent is None or count_levels(extent, bit_depth_range) >= MIN_LEVELS:
        return bit_depth_range
    extremes = float(np.nanmin(samples)), float(np.nanmax(samples))
    return extremes if count_levels(extent, extremes) >= MIN_LEVELS else extent


def present_pixels(pixels: np.ndarray, is_inverted: bool, padding: np.ndarray | None) -> np.ndarray:
    """Returns uint8 `pixels`, inverted if `is_inverted`, and black where `padding` is true."""
    pixels = 255 - pixels if is_inverted else pixels
    return pixels if padding is None else pixels * ~padding


def scale_to_uint8(samples: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    """Maps `intensity_range` linearly to 0..255, and clips the values outside it."""
    low, high = intensity_range
    return np.rint((_convert_to_finite(samples) - low) * (255 / ((high - low) or 1))).clip(0, 255).astype(np.uint8)


def has_16_bit_color(image: Image.Image) -> bool:
    """Returns whether `image` is not loaded yet and has several 16-bit channels, of which Pillow keeps 8 bits."""
    tiles = getattr(image, "tile", None)
    return bool(tiles and image.format in ("PNG", "TIFF") and _16_BIT_RAW_MODE.fullmatch(_get_raw_mode(tiles[0].args)))


def open_low_bytes(data: bytes) -> Image.Image:
    """Opens an image that `has_16_bit_color` so that it decodes to the low byte of each color sample.

    Pillow has no mode for 16-bit color, but its decoders return the other byte if the byte order is reversed. The
    result has one channel for gray with alpha.
    """
    image = Image.open(io.BytesIO(data), formats=("PNG", "TIFF"))
    is_gray = _get_raw_mode(image.tile[0].args) == "LA;16B"
    image.tile = [tile._replace(args=_reverse_byte_order(tile.args)) for tile in image.tile]
    return image.getchannel(1) if is_gray else image


def _get_raw_mode(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else arguments[0]


def _reverse_byte_order(arguments: Any) -> Any:
    channels, order = _get_raw_mode(arguments).split(";16")
    is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    # Gray with alpha has one byte order only. Read as RGBA, its second channel is the gray sample's low byte.
    raw_mode = "RGBA" if channels == "LA" else f"{channels};16{'L' if is_big_endian else 'B'}"
    return raw_mode if isinstance(arguments, str) else (raw_mode, *arguments[1:])


def _convert_to_finite(samples: np.ndarray) -> np.ndarray:
    return np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0)
