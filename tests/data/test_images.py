"""The image reader: every supported encoding of an image decodes to that image."""

import io
import struct

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from densenet_slim.data.images import decoding
from densenet_slim.utils.errors import UserError
from tests.helpers.data import encode_image, make_lossless_jpeg, make_noise, write_file

ROWS, COLUMNS = np.mgrid[:32, :48]
PHOTO = np.stack([ROWS * 8, COLUMNS * 5, 250 - ROWS * 3 - COLUMNS * 3], -1).astype(np.uint8)
RGB = Image.fromarray(PHOTO)
RAMP = np.arange(256).reshape(16, 16)

# What a camera stores for each EXIF orientation, from the upright image.
STORED_ORIENTATIONS = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


def assert_reads_as(data, expected, tolerance=0):
    """Both for the reader itself, and for TensorFlow on what a conversion stores."""
    expected = np.atleast_3d(expected)
    for pixels in (decoding.read_image(data), tf.io.decode_image(decoding.read_canonical_bytes(data)).numpy()):
        assert (pixels.dtype, pixels.shape) == (np.uint8, expected.shape)
        assert np.abs(pixels.astype(int) - expected).mean() <= tolerance


@pytest.mark.parametrize(
    ("image", "image_format", "options", "tolerance"),
    [
        (RGB, "PNG", {}, 0),
        (RGB, "BMP", {}, 0),
        (RGB, "PPM", {}, 0),
        (RGB, "TIFF", {"compression": "tiff_lzw"}, 0),
        (RGB, "WEBP", {"lossless": True}, 0),
        (RGB, "WEBP", {"quality": 95}, 3),
        (RGB, "JPEG", {"quality": 95}, 3),
        (RGB, "JPEG", {"quality": 95, "progressive": True}, 3),
        (RGB, "MPO", {"quality": 95, "save_all": True, "append_images": [RGB.rotate(180)]}, 3),
        (RGB, "GIF", {}, 6),
        (RGB.convert("CMYK"), "JPEG", {"quality": 95}, 3),
        (RGB.convert("CMYK"), "TIFF", {}, 0),
        (RGB.convert("RGBA"), "PNG", {}, 0),
        (RGB.quantize(), "PNG", {}, 6),
    ],
    ids=lambda value: getattr(value, "mode", str(value)[:20]),
)
def test_color_encodings(image, image_format, options, tolerance):
    assert_reads_as(encode_image(image, image_format, **options), PHOTO, tolerance)


@pytest.mark.parametrize(("image_format", "tolerance"), [("PNG", 0), ("BMP", 0), ("TIFF", 0), ("JPEG", 2)])
def test_gray_has_one_channel(image_format, tolerance):
    assert_reads_as(encode_image(PHOTO[..., 0], image_format), PHOTO[..., 0], tolerance)


def test_one_bit():
    assert_reads_as(encode_image(RAMP > 100), 255 * (RAMP > 100))


@pytest.mark.parametrize(("image_format", "tolerance"), [("JPEG", 3), ("PNG", 0), ("TIFF", 0), ("WEBP", 3)])
@pytest.mark.parametrize("orientation", STORED_ORIENTATIONS)
def test_exif_orientations_come_out_upright(orientation, image_format, tolerance):
    exif = Image.Exif()
    exif[0x0112] = orientation
    quality = {"quality": 95} if tolerance else {}
    assert_reads_as(
        encode_image(STORED_ORIENTATIONS[orientation](PHOTO), image_format, exif=exif, **quality), PHOTO, tolerance
    )


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_high_bit_depth_ramps_keep_their_contrast(bits, image_format):
    assert_reads_as(encode_image(np.rint(RAMP / 255 * (2**bits - 1)).astype(np.uint16), image_format), RAMP)


def test_sixteen_bit_color():
    assert_reads_as(tf.io.encode_png(PHOTO.astype(np.uint16) * 257).numpy(), PHOTO)


def test_float_and_signed_values():
    assert_reads_as(encode_image((RAMP / 255).astype(np.float32), "TIFF"), RAMP)
    assert_reads_as(encode_image((RAMP * 8 - 1000).astype(np.int32), "TIFF"), RAMP)


def test_high_bit_depth_tiff_whose_zero_is_white():
    data = encode_image(((255 - RAMP) * 257).astype(np.uint16), "TIFF")
    photometric = b"\x06\x01\x03\x00\x01\x00\x00\x00"  # Tag 262, holding one short.
    assert_reads_as(data.replace(photometric + b"\x01", photometric + b"\x00"), RAMP)


@pytest.mark.parametrize("color", [PHOTO, PHOTO[..., :1]], ids=["RGBA", "LA"])
def test_alpha_blends_onto_white(color):
    alpha = (COLUMNS * 5).astype(np.uint8)[..., None]
    expected = color * (alpha / 255) + 255 - alpha
    assert_reads_as(encode_image(np.concatenate([color, alpha], -1)), expected, 0.5)


def test_transparent_palette_entry_is_white():
    image = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 200, 0, 0])
    assert_reads_as(encode_image(image, transparency=0), np.array([[[255, 255, 255], [200, 0, 0]]]))


def test_a_pil_image_is_read_like_its_file_and_is_not_modified():
    exif = Image.Exif()
    exif[0x0112] = 6
    for data in (
        encode_image(np.rot90(PHOTO), exif=exif),
        encode_image(make_noise(0, (4, 5, 4))),
        encode_image(np.uint16(RAMP * 257), "TIFF"),
    ):
        image = Image.open(io.BytesIO(data))
        for _ in range(2):
            np.testing.assert_array_equal(decoding.read_image(image), decoding.read_image(data))
        np.testing.assert_array_equal(image, Image.open(io.BytesIO(data)))
    for image in (Image.open(io.BytesIO(encode_image(make_noise(0, (64, 64, 3)))[:1500])), Image.new("RGB", (0, 4))):
        with pytest.raises(UserError, match="input 3: corrupt image"):
            decoding.read_image(image, "input 3")


def insert_exif(jpeg, payload):
    return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(payload) + 8) + b"Exif\0\0" + payload + jpeg[2:]


@pytest.mark.parametrize(
    "entry",
    [(0x010F, 11, 1, struct.pack("<f", 1.5)), (0x011A, 2, 3, b"72\0\0"), (0x011A, 2, 2, b"7\0\0\0")],
    ids=["float Make", "text XResolution", "short text XResolution"],
)
def test_a_mistyped_exif_tag_does_not_affect_the_orientation(entry):
    entries = sorted([entry, (0x0112, 3, 1, b"\x06\0\0\0"), (0x0128, 3, 1, b"\x02\0\0\0")])
    directory = b"II*\0\x08\0\0\0\x03\0" + b"".join(struct.pack("<HHI4s", *row) for row in entries) + bytes(4)
    assert_reads_as(insert_exif(encode_image(np.rot90(PHOTO), "JPEG", quality=95), directory), PHOTO, 3)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_an_invalid_exif_header_is_ignored(image_format):
    data = encode_image(PHOTO, image_format, exif=b"Exif\0\0not a TIFF header", quality=95, dpi=(72, 72))
    assert_reads_as(data, PHOTO, 3)


def test_a_lossless_jpeg_is_stored_in_a_form_that_tensorflow_reads():
    assert_reads_as(make_lossless_jpeg(), np.full((8, 8), 128))


def test_png_named_jpg(tmp_path):
    np.testing.assert_array_equal(decoding.read_image(str(write_file(tmp_path / "a.jpg", encode_image(PHOTO)))), PHOTO)


@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("PNG", {}),
        ("JPEG", {}),
        ("JPEG", {"progressive": True}),
        ("JPEG", {"restart_marker_blocks": 1}),
        ("MPO", {"save_all": True, "append_images": [RGB]}),
    ],
)
def test_canonical_files_are_stored_unchanged(image_format, options):
    data = encode_image(PHOTO, image_format, **options)
    assert decoding.read_canonical_bytes(data) == data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a readable"),
        (b"<html>Not found</html>", "not a readable"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not a readable"),
        (encode_image(make_noise(0, (64, 64, 3)), "JPEG")[:1500], "corrupt image"),
        (encode_image(make_noise(0, (64, 64, 3)))[:1500], "corrupt image"),
        (bytes(128) + b"DICM" + bytes(64), "DICOM file"),
        (b"P5 9000 9000 255 ", "larger than the limit of 80,000,000 pixels"),
        (b"P5 90000 90000 255 ", "larger than the limit of 80,000,000 pixels"),
    ],
    ids=["empty", "html", "eps", "cut jpeg", "cut png", "dicom", "large", "huge"],
)
def test_unreadable_files_are_named(tmp_path, data, message):
    with pytest.raises(UserError, match=f"scan.jpg: {message}"):
        decoding.read_image(str(write_file(tmp_path / "scan.jpg", data)))


def assert_rejected_or_decodable(data):
    try:
        pixels = decoding.read_image(data)
    except UserError:
        return
    assert tf.io.decode_image(decoding.read_canonical_bytes(data)).shape == pixels.shape


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    image_format=st.sampled_from(["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"]),
    offset=st.floats(0, 1, exclude_max=True),
    byte=st.none() | st.integers(0, 255),
)
def test_a_corrupt_file_is_rejected_or_stored_in_a_form_that_tensorflow_reads(image_format, offset, byte):
    data = encode_image(PHOTO, image_format)
    cut = int(offset * len(data))
    assert_rejected_or_decodable(data[:cut] if byte is None else data[:cut] + bytes([byte]) + data[cut + 1 :])


def test_a_stray_marker_in_a_jpeg_does_not_reach_tensorflow():
    data = encode_image(PHOTO, "JPEG")
    for offset in range(data.index(b"\xff\xda"), len(data)):
        assert_rejected_or_decodable(data[:offset] + b"\xff" + data[offset + 1 :])


def test_find_images_ignores_hidden_files_and_symlink_cycles(tmp_path):
    expected = ["A.JPG", "deep/b.Png", "猫/кот.webp"]
    for name in [*expected, ".DS_Store", "._A.JPG", "Thumbs.db", "notes.txt", "__MACOSX/a.jpg", ".git/a.png"]:
        write_file(tmp_path / name, b"")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    assert decoding.find_images([tmp_path, tmp_path / "A.JPG"]) == [str(tmp_path / name) for name in expected]
    with pytest.raises(UserError, match="absent: no such file"):
        decoding.find_images([tmp_path / "absent"])
