"""Conversion keeps an image's contrast, and follows PS3.3 C.11. Expected pixels are computed from the standard."""

import numpy as np
import pydicom
import pytest
from PIL import Image

import densenet_slim
from tests.helpers.data import decode_images, encode_image, make_noise, open_split, write_file
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.layouts import write_image

RAMP = np.linspace(0, 1, 1024).reshape(32, 32)


def make_ramp(low, high, dtype=np.uint16):
    return (low + RAMP * (high - low)).round().astype(dtype)


def make_item(**elements):
    """An element is its value, or a pair of its value representation and its value."""
    item = pydicom.Dataset()
    for keyword, value in elements.items():
        item.add_new(keyword, *value) if isinstance(value, tuple) else setattr(item, keyword, value)
    return item


def encode_dicom(stored, is_big_endian=False, **elements):
    defaults = {"PhotometricInterpretation": "MONOCHROME2", "SamplesPerPixel": 1, "BitsAllocated": 8 * stored.itemsize}
    if stored.dtype.kind == "f":
        defaults["FloatPixelData"] = stored.tobytes()
    else:
        defaults |= {"BitsStored": 8 * stored.itemsize, "PixelRepresentation": int(stored.dtype.kind == "i")}
        defaults["PixelData"] = "OB" if stored.itemsize == 1 else "OW", stored.tobytes()
    dataset = make_item(Rows=len(stored), Columns=stored.shape[1], SOPInstanceUID="2.25.1", **defaults | elements)
    dataset.SOPClassUID, dataset.file_meta = pydicom.uid.SecondaryCaptureImageStorage, pydicom.FileMetaDataset()
    syntax = pydicom.uid.ExplicitVRBigEndian if is_big_endian else pydicom.uid.ExplicitVRLittleEndian
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(buffer := pydicom.filebase.DicomBytesIO(), enforce_file_format=True)
    return buffer.getvalue()


@pytest.fixture
def convert_file(tmp_path):
    """Converts a file beside two others. Returns its stored pixels, or else the lines that say why it was skipped."""

    def convert(content, name="scan.dcm", **flags):
        write_image(tmp_path / "source/a/other.png"), write_image(tmp_path / "source/b/other.png")
        write_file(tmp_path / "source/a" / name, content)
        result = densenet_slim.convert_dataset(source="source", dataset_dir="data", validation_fraction=0, **flags)
        dataset = open_split(result.dataset_dir)
        images = dict(zip(dataset.list_filenames(), decode_images(dataset), strict=True))
        return images[f"a/{name}"].squeeze().astype(int) if f"a/{name}" in images else result.skipped_files

    return convert


def assert_pixels(actual, expected):
    assert not isinstance(actual, list), actual
    np.testing.assert_allclose(actual, expected, atol=1.01)


def test_images_with_a_large_offset_keep_their_contrast_and_identity(tmp_path):
    for index in range(8):
        samples = 32800 + make_noise(index, (16, 16)).astype(np.uint16) % 160
        write_file(tmp_path / f"source/{'ab'[index % 2]}/{index}.png", encode_image(samples))
    for name, window in (("detected", None), ("windowed", "32800,32960")):
        densenet_slim.convert_dataset(source="source", dataset_dir=name, validation_fraction=0, intensity_window=window)
        dataset = open_split(name)
        assert min(np.ptp(image) for image in decode_images(dataset)) > 200
        assert len(set(dataset.content_hashes)) == 8


def test_a_tiny_rescale_slope_keeps_the_contrast(convert_file):
    content = encode_dicom(make_ramp(0, 32767, np.int16), RescaleSlope="6e-08", RescaleIntercept="0")
    assert_pixels(convert_file(content), 255 * RAMP)


def test_a_window_that_leaves_the_image_constant_stops_the_conversion(convert_file):
    with pytest.raises(densenet_slim.UserError, match="scan.dcm would be almost constant.*--intensity_window"):
        convert_file(encode_dicom(make_ramp(0, 1000), WindowCenter=30000, WindowWidth=100))


def test_padding_is_black_and_outside_the_range(convert_file):
    stored, is_padding = make_ramp(-1000, 1000, np.int16), np.eye(32, dtype=bool)[::-1]
    stored[is_padding] = -32768
    actual = convert_file(encode_dicom(stored, PixelPaddingValue=("SS", -32768)))
    assert_pixels(actual, 255 * RAMP * ~is_padding)


SQUARES = (RAMP.ravel() ** 2 * 1023).round().astype("<u2")
SQUARE_LUT = make_item(LUTDescriptor=("US", [1024, 0, 16]), LUTData=("OW", SQUARES.tobytes()))


@pytest.mark.parametrize(
    ("high", "elements", "window", "expected"),
    [
        (1023, {"BitsStored": 10, "ModalityLUTSequence": [SQUARE_LUT]}, None, RAMP**2),
        (2000, {"RescaleSlope": 1, "RescaleIntercept": -1000}, "-500,500", (2 * RAMP - 0.5).clip(0, 1)),
        (4095, {}, None, RAMP),
    ],
    ids=["modality_lut", "window_in_modality_units", "twelve_bits_in_sixteen"],
)
def test_monochrome1_is_inverted_last(convert_file, high, elements, window, expected):
    content = encode_dicom(make_ramp(0, high), PhotometricInterpretation="MONOCHROME1", **elements)
    assert_pixels(convert_file(content, intensity_window=window), 255 * (1 - expected))


def test_an_enhanced_object_has_its_rescale_and_window_in_functional_groups(convert_file):
    groups = make_item(
        PixelValueTransformationSequence=[make_item(RescaleSlope=2, RescaleIntercept=-1000)],
        FrameVOILUTSequence=[make_item(WindowCenter=0.5, WindowWidth=1001)],
    )
    content = encode_dicom(make_ramp(0, 1000), NumberOfFrames=1, SharedFunctionalGroupsSequence=[groups])
    assert_pixels(convert_file(content), 255 * (2 * (make_ramp(0, 1000) / 1000) - 0.5).clip(0, 1))


@pytest.mark.parametrize(
    ("entry_dtype", "declared_bits", "scale", "is_big_endian"),
    [("<u2", 16, 257, False), (">u2", 16, 257, True), ("u1", 8, 1, False), ("<u2", 8, 1, False), ("<u2", 16, 1, False)],
)
def test_palettes_in_each_encoding(convert_file, entry_dtype, declared_bits, scale, is_big_endian):
    colors, indices, elements = make_noise(0, (256, 3)), make_ramp(0, 255, np.uint8), {}
    for name, column in zip(("Red", "Green", "Blue"), colors.T.astype(int), strict=True):
        entries = column * scale // 256 * 256 if scale > 1 else column  # The two bytes differ.
        elements[f"{name}PaletteColorLookupTableDescriptor"] = "US", [256, 0, declared_bits]
        elements[f"{name}PaletteColorLookupTableData"] = "OW", entries.astype(entry_dtype).tobytes()
    content = encode_dicom(indices, is_big_endian, PhotometricInterpretation="PALETTE COLOR", **elements)
    assert_pixels(convert_file(content), colors[indices])


@pytest.mark.parametrize("descriptor", [("SS", [1024, -512, 10]), ("US", [1024, 2**16 - 512, 10])])
def test_a_voi_lut_may_start_at_a_negative_value(convert_file, descriptor):
    table = make_item(LUTDescriptor=descriptor, LUTData=("OW", SQUARES.tobytes()))
    assert_pixels(convert_file(encode_dicom(make_ramp(-512, 511, np.int16), VOILUTSequence=[table])), 255 * RAMP**2)


def test_float_pixels_get_their_window(convert_file):
    content = encode_dicom((1000 * RAMP).astype(np.float32), WindowCenter=250.5, WindowWidth=501)
    assert_pixels(convert_file(content), 255 * (2 * RAMP).clip(0, 1))


@pytest.mark.parametrize("elements", [{"VOILUTFunction": ""}, {"RescaleSlope": None, "RescaleIntercept": None}])
def test_an_empty_element_has_its_default(convert_file, elements):
    content = encode_dicom(make_ramp(0, 4095), WindowCenter=2048, WindowWidth=4096, **elements)
    assert_pixels(convert_file(content), 255 * RAMP)


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_intensity_window_replaces_an_unusable_window(convert_file):
    content = encode_dicom(make_ramp(0, 4095), WindowCenter="2048.125", WindowWidth=4096)
    assert_pixels(convert_file(content.replace(b"2048.125", b"2048,125"), intensity_window="0,4095"), 255 * RAMP)


def test_a_tiff_of_several_pages_is_refused_by_name(convert_file):
    content = encode_image(make_noise(0), "TIFF", save_all=True, append_images=[Image.fromarray(make_noise(1))])
    assert "a/stack.tif: TIFF file with 2 pages" in str(convert_file(content, "stack.tif"))


def test_a_dicom_file_without_preamble_and_extension_is_refused_by_name(convert_file):
    content = encode_dicom(make_ramp(0, 4095))[132:]
    assert "a/IM0001: DICOM file without the preamble" in str(convert_file(content, "IM0001"))
