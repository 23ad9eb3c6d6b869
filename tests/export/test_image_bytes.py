"""A SavedModel's image_bytes gives the pixels of the image reader that training uses, or an error."""

import io

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from densenet_slim.data.images import decoding
from densenet_slim.export.formats import image_decoding

RGBA = np.random.default_rng(0).integers(0, 256, (9, 14, 4), np.uint8)
COLOR = Image.fromarray(RGBA).convert("RGB")
SAMPLES_16_BIT = np.random.default_rng(1).integers(0, 4000, (9, 14, 3), np.uint16)
XMP = '<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def encode(image, format="PNG", **keywords):
    image.save(file := io.BytesIO(), format, **keywords)
    return file.getvalue()


def make_exif(orientation, endian=">"):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = endian, "camera", orientation
    return exif.tobytes()


def make_text_chunk(key, value, compress=False):
    (info := PngImagePlugin.PngInfo()).add_itxt(key, value, zip=compress)
    return info


def encode_16_bit_color(samples):
    return tf.io.encode_png(samples).numpy()


@pytest.fixture(scope="module", params=[None, (100.0, 3000.0)])
def decoders(request):
    decode = tf.function(lambda data: image_decoding.decode_upright_image(data, request.param), autograph=False)
    traced = decode.get_concrete_function(tf.TensorSpec([], tf.string))

    def read_expected(data):
        pixels = decoding.read_image(data, "image", request.param)
        return np.broadcast_to(pixels, (*pixels.shape[:2], 3))

    return lambda data: traced(tf.constant(data)).numpy(), read_expected


def test_every_orientation(decoders):
    files = [
        encode(COLOR, format, exif=make_exif(orientation, endian))
        for format in ("JPEG", "PNG")
        for orientation in range(10)
        for endian in "<>"
    ]
    files += [encode(COLOR, "JPEG", xmp=XMP.encode(), exif=exif) for exif in (b"", make_exif(3))]
    files += [encode(COLOR, pnginfo=make_text_chunk("XML:com.adobe.xmp", XMP))]
    files += [encode(COLOR, "JPEG", exif=b"Exif\0\0invalid"), encode(COLOR, "JPEG", comment=make_exif(6))]
    for index, data in enumerate(files):
        np.testing.assert_array_equal(*(decode(data) for decode in decoders), err_msg=f"file {index}")


def test_every_png_mode_and_bit_depth(decoders):
    rgba, gray = Image.fromarray(RGBA), COLOR.convert("L")
    files = [encode(rgba.convert(mode)) for mode in ("1", "L", "LA", "RGB", "RGBA")]
    files += [encode(image.quantize(count)) for image in (COLOR, rgba) for count in (2, 16, 200)]
    files += [encode(image, transparency=image.getpixel((0, 0))) for image in (COLOR, gray, gray.convert("1"))]
    files += [encode(Image.fromarray(SAMPLES_16_BIT[..., 0] // divisor)) for divisor in (1, 4, 20)]
    files += [encode_16_bit_color(SAMPLES_16_BIT), encode(gray, "JPEG"), encode(COLOR, "JPEG", progressive=True)]
    for index, data in enumerate(files):
        np.testing.assert_array_equal(*(decode(data) for decode in decoders), err_msg=f"file {index}")


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(0, len(make_exif(6))))
def test_truncated_exif_data(decoders, length):
    data = encode(COLOR, "JPEG", exif=make_exif(6)[:length])
    np.testing.assert_array_equal(*(decode(data) for decode in decoders))


def test_other_files_are_rejected(decoders):
    for data, message in [
        (encode(COLOR, "BMP"), "not a JPEG or PNG"),
        (b"", "not a JPEG or PNG"),
        (encode(COLOR.convert("CMYK"), "JPEG"), "CMYK"),
        (encode_16_bit_color(RGBA.astype(np.uint16)), "16-bit PNG with transparency"),
        (encode(COLOR, pnginfo=make_text_chunk("XML:com.adobe.xmp", XMP, compress=True)), "text chunk"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            decoders[0](data)
