"""Decodes a JPEG or PNG with TensorFlow ops to the pixels of `images.read_image`, for a SavedModel's image_bytes.

TensorFlow's decoders ignore orientation and transparency, so this module reads them from the file's headers. A file
whose pixels it cannot reproduce fails an assertion.
"""

from typing import NamedTuple

import tensorflow as tf

from densenet_slim.data.images import intensity
from densenet_slim.transforms import transform

_PNG_SIGNATURE, _JPEG_SIGNATURE = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_PNG_DEPTH_OFFSET, _PNG_COLOR_TYPE_OFFSET = 24, 25
_PNG_COLOR_BIT, _PNG_ALPHA_BIT = 2, 4  # of the color type
_JPEG_APP1, _JPEG_START_OF_SCAN, _JPEG_FRAMES = 0xE1, 0xDA, (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
_EXIF_PREFIX, _JPEG_XMP_PREFIX, _PNG_XMP_PREFIX = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0", b"XML:com.adobe.xmp\0"
_XMP_ORIENTATION = r'\C*?tiff:Orientation(?:="|>)([0-9])\C*'
_ORIENTATION_TAG, _TIFF_SHORT, _TIFF_LONG, _TIFF_ENTRY_BYTES = 0x0112, 3, 4, 12


class _Metadata(NamedTuple):
    exif: tf.Tensor  # a TIFF structure, or empty
    xmp: tf.Tensor


def decode_upright_image(encoded: tf.Tensor, intensity_range: intensity.IntensityRange | None) -> tf.Tensor:
    """Decodes the scalar string `encoded` to upright uint8 [height, width, 3].

    `intensity_range` is as in `images.read_image`. The graph raises InvalidArgumentError for another format, a CMYK
    JPEG, a 16-bit PNG with transparency, and a PNG whose orientation may be in a compressed or hexadecimal text chunk.
    """
    is_png = _starts_with(encoded, _PNG_SIGNATURE)
    _require(is_png | _starts_with(encoded, _JPEG_SIGNATURE), "a file that is not a JPEG or PNG")
    pixels, metadata = tf.cond(is_png, lambda: _decode_png(encoded, intensity_range), lambda: _decode_jpeg(encoded))
    orientation = _read_orientation(metadata)
    for orientations, apply in (
        ((5, 6, 7, 8), tf.image.transpose),
        ((2, 3, 6, 7), tf.image.flip_left_right),
        ((3, 4, 7, 8), tf.image.flip_up_down),
    ):
        pixels = tf.ensure_shape(pixels, [None, None, 3])
        pixels = tf.cond(_is_any(orientation, orientations), lambda: apply(pixels), lambda: pixels)  # noqa: B023
    return tf.ensure_shape(pixels, [None, None, 3])


def _decode_jpeg(encoded: tf.Tensor) -> tuple[tf.Tensor, _Metadata]:
    def has_segment(offset: tf.Tensor, _: _Metadata) -> tf.Tensor:
        return (offset < _get_length(encoded)) & (_read_integer(encoded, offset, 2) != 0xFF00 + _JPEG_START_OF_SCAN)

    def read_segment(offset: tf.Tensor, metadata: _Metadata) -> tuple[tf.Tensor, _Metadata]:
        marker, length = _read_integer(encoded, offset, 2) - 0xFF00, _read_integer(encoded, offset + 2, 2)
        is_padding = (marker <= 0) | (marker == 0xFF)
        is_cmyk = _is_any(marker, _JPEG_FRAMES) & (_read_integer(encoded, offset + 9, 1) == 4)
        _require(~is_cmyk, "a CMYK JPEG")
        payload = _slice(encoded, offset + 4, tf.cast(marker == _JPEG_APP1, tf.int64) * (length - 2))
        exif = tf.where(_starts_with(payload, _EXIF_PREFIX) & (metadata.exif == ""), payload, metadata.exif)
        xmp = tf.where(_starts_with(payload, _JPEG_XMP_PREFIX), payload, metadata.xmp)
        return tf.where(is_padding, offset + 1, offset + 2 + length), _Metadata(exif, xmp)

    empty = _Metadata(tf.constant(""), tf.constant(""))
    _, metadata = tf.while_loop(has_segment, read_segment, (tf.constant(2, tf.int64), empty))
    return transform.decode_image(encoded), metadata


def _decode_png(encoded: tf.Tensor, intensity_range: intensity.IntensityRange | None) -> tuple[tf.Tensor, _Metadata]:
    def read_chunk(offset: tf.Tensor, metadata: _Metadata, has_alpha: tf.Tensor, is_encoded: tf.Tensor) -> tuple:
        length, kind = _read_integer(encoded, offset, 4), _slice(encoded, offset + 4, 4)
        is_text = _is_any(kind, (b"tEXt", b"zTXt", b"iTXt"))
        payload = _slice(encoded, offset + 8, tf.cast(is_text | (kind == b"eXIf"), tf.int64) * length)
        is_xmp = is_text & _starts_with(payload, _PNG_XMP_PREFIX)
        is_encoded |= is_xmp & (kind == b"iTXt") & ~_starts_with(payload, _PNG_XMP_PREFIX + b"\0")
        is_encoded |= (is_xmp & (kind == b"zTXt")) | _starts_with(payload, b"Raw profile type exif\0")
        is_encoded |= _starts_with(payload, b"exif\0")
        exif, xmp = tf.where(kind == b"eXIf", payload, metadata.exif), tf.where(is_xmp, payload, metadata.xmp)
        next_offset = tf.where(kind == b"IEND", _get_length(encoded), offset + 12 + length)
        return next_offset, _Metadata(exif, xmp), has_alpha | (kind == b"tRNS"), is_encoded

    color_type = _read_integer(encoded, _PNG_COLOR_TYPE_OFFSET, 1)
    has_alpha, is_color = (tf.bitwise.bitwise_and(color_type, bit) > 0 for bit in (_PNG_ALPHA_BIT, _PNG_COLOR_BIT))
    state = tf.constant(8, tf.int64), _Metadata(tf.constant(""), tf.constant("")), has_alpha, tf.constant(False)
    _, metadata, has_alpha, is_encoded = tf.while_loop(lambda at, *_: at < _get_length(encoded), read_chunk, state)
    _require(~is_encoded | (metadata.exif != ""), "a PNG with EXIF or compressed XMP data in a text chunk")
    is_16_bit = _read_integer(encoded, _PNG_DEPTH_OFFSET, 1) == 16
    _require(~(is_16_bit & has_alpha), "a 16-bit PNG with transparency")
    branches = [
        (has_alpha, lambda: _remove_alpha(tf.io.decode_png(encoded, 4))),
        (is_16_bit, lambda: _scale_samples(tf.io.decode_png(encoded, 3, tf.uint16), is_color, intensity_range)),
    ]
    return tf.case(branches, lambda: transform.decode_image(encoded)), metadata


def _remove_alpha(pixels: tf.Tensor) -> tf.Tensor:
    """Composites uint8 RGBA onto white."""
    colors, alpha = tf.split(tf.cast(pixels, tf.int32), [3, 1], 2)
    return tf.cast((colors * alpha + 255 * (255 - alpha) + 127) // 255, tf.uint8)


def _scale_samples(samples: tf.Tensor, is_color: tf.Tensor, card_range: intensity.IntensityRange | None) -> tf.Tensor:
    values = tf.cast(samples, tf.float32)
    if card_range:
        scaled = tf.math.rint((values - card_range[0]) * (255 / (card_range[1] - card_range[0])))
    else:
        is_too_low = tf.constant(intensity.INTEGER_MAXIMA, tf.float32) < tf.reduce_max(values)
        scale = tf.gather([255 / high for high in intensity.INTEGER_MAXIMA], tf.math.count_nonzero(is_too_low))
        scaled = tf.where(is_color, values // 256, tf.math.rint(values * scale))
    return tf.saturate_cast(scaled, tf.uint8)


def _read_orientation(metadata: _Metadata) -> tf.Tensor:
    """Returns the orientation in the first EXIF directory, else that in the XMP data, else 1."""
    tiff = _slice(metadata.exif, tf.where(_starts_with(metadata.exif, _EXIF_PREFIX), 6, 0), _get_length(metadata.exif))
    is_big_endian = _starts_with(tiff, b"MM\0*")
    is_valid = is_big_endian | _starts_with(tiff, b"II*\0")

    def read_field(offsets: tf.Tensor | int, size: int) -> tf.Tensor:
        return tf.where(is_big_endian, _read_integer(tiff, offsets, size), _read_integer(tiff, offsets, size, True))

    directory = read_field(4, 4)
    stored_count = tf.maximum(_get_length(tiff) - directory - 2, 0) // _TIFF_ENTRY_BYTES
    entry_count = tf.cast(is_valid, tf.int64) * tf.minimum(read_field(directory, 2), stored_count)
    entries = directory + 2 + _TIFF_ENTRY_BYTES * tf.range(entry_count)
    entries = tf.boolean_mask(entries, read_field(entries, 2) == _ORIENTATION_TAG)
    types = read_field(entries + 2, 2)
    _require(tf.reduce_all((types == _TIFF_SHORT) | (types == _TIFF_LONG)), "an EXIF orientation that is no integer")
    values = tf.where(types == _TIFF_SHORT, read_field(entries + 8, 2), read_field(entries + 8, 4))
    digit = tf.strings.regex_replace(metadata.xmp, f"^{_XMP_ORIENTATION}", r"\1", replace_global=False)
    digit = tf.where(tf.strings.regex_full_match(metadata.xmp, _XMP_ORIENTATION), digit, "1")
    return tf.concat([[tf.strings.to_number(digit, tf.int64)], values], 0)[-1]


def _read_integer(data: tf.Tensor, offsets: tf.Tensor | int, size: int, is_little_endian: bool = False) -> tf.Tensor:
    """Returns the unsigned integer of `size` bytes at each of `offsets`, as int64. Bytes past the end are zero."""
    fields = _slice(data, offsets, size)
    digits = tf.cast(tf.io.decode_raw(fields, tf.uint8, fixed_length=size), tf.int64)
    weights = [256**index for index in range(size)]
    return tf.reduce_sum(digits * (weights if is_little_endian else weights[::-1]), -1)


def _slice(data: tf.Tensor, offsets: tf.Tensor | int, length: tf.Tensor | int) -> tf.Tensor:
    offsets = tf.minimum(tf.cast(offsets, tf.int64), _get_length(data))
    return tf.strings.substr(data, offsets, tf.zeros_like(offsets) + tf.maximum(tf.cast(length, tf.int64), 0))


def _get_length(data: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.strings.length(data), tf.int64)


def _starts_with(data: tf.Tensor, prefix: bytes) -> tf.Tensor:
    return tf.strings.substr(data, 0, len(prefix)) == prefix


def _is_any(value: tf.Tensor, candidates: tuple) -> tf.Tensor:
    return tf.reduce_any(value == tf.constant(candidates, value.dtype))


def _require(condition: tf.Tensor, description: str) -> None:
    message = f"image_bytes cannot decode {description} as training does; send an upright 8-bit RGB JPEG or PNG"
    tf.debugging.Assert(condition, [message])
