"""DICOM, HEIC and AVIF."""

import io
import pathlib
import sys

import numpy as np
import pillow_heif
import pydicom
import pytest
from PIL import Image
from pydicom import pixels as reference

import densenet_slim
from densenet_slim.data.images import decoding
from densenet_slim.utils.errors import UserError
from tests.helpers.data import decode_images, encode_image, open_split, private_cache, write_file  # noqa: F401
from tests.helpers.layouts import write_dicom

SHIPPED_FILES = sorted((pathlib.Path(pydicom.__file__).parent / "data/test_files").glob("*.dcm"))
RAMP = np.linspace(0, 4095, 32 * 32).astype(np.uint16).reshape(32, 32)


def render_with_pydicom(path):
    """Returns float [height, width, channels] in 0..255, and the window to read a deep file without a VOI with."""
    dataset = pydicom.dcmread(path)
    stored, bit_count = dataset.pixel_array.reshape(dataset.Rows, dataset.Columns, -1), dataset.BitsStored
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colors = reference.apply_color_lut(stored[..., 0], dataset)
        return colors * (255 / np.iinfo(colors.dtype).max), None
    values = reference.apply_modality_lut(stored, dataset)
    if "WindowCenter" in dataset and stored.shape[2] == 1:
        low = -(2 ** (bit_count - 1)) * dataset.PixelRepresentation
        limits = reference.apply_modality_lut(np.array([low, low + 2**bit_count - 1]), dataset)
        return np.interp(reference.apply_voi_lut(values, dataset), limits, [0, 255]), None
    if bit_count <= 8 or stored.shape[2] == 3:
        return stored * (255 / (2**bit_count - 1)), None
    window = float(values.min()), float(values.max())
    return np.interp(values, window, [0, 255]), window


@pytest.mark.filterwarnings("ignore")
def test_pydicoms_files_decode_as_in_pydicom_or_are_refused_by_name():
    decoded_count = 0
    for path in SHIPPED_FILES:
        try:
            decoding.read_image(str(path))
        except UserError as error:
            assert str(error).startswith(f"{path}: ")
            with pytest.raises(Exception):  # noqa: B017, PT011
                assert render_with_pydicom(path) and int(pydicom.dcmread(path).get("NumberOfFrames", 1)) == 1
            continue
        expected, window = render_with_pydicom(path)
        assert np.abs(decoding.read_image(str(path), intensity_range=window) - expected).max() <= 1, path
        decoded_count += 1
    assert decoded_count >= 40


@pytest.mark.parametrize("window", [None, (1000, 3095)])  # symmetric in the 12 bits
@pytest.mark.parametrize("center", [None, 1500])
def test_both_polarities_give_the_same_pixels(tmp_path, window, center):
    decoded = []
    for name, stored, offset in (("MONOCHROME2", RAMP // 2, center), ("MONOCHROME1", 4095 - RAMP // 2, 4096 - 1500)):
        elements = {"WindowCenter": offset, "WindowWidth": 1000} if center else {}
        path = write_dicom(tmp_path / name, stored, name, 12, **elements)
        decoded.append(decoding.read_image(str(path), intensity_range=window).astype(int))
    assert np.abs(decoded[0] - decoded[1]).max() <= 1
    assert decoded[0][0, 0] == 0 < decoded[0][-1, -1]


@pytest.mark.parametrize("bit_count", [8, 12])
def test_a_voi_lut(tmp_path, bit_count):
    table, item = np.rint(np.linspace(0, 1, 2000) ** 2 * (2**bit_count - 1)).astype(int), pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [2000, 1000, bit_count])
    item.add_new("LUTData", "US", table.tolist())
    path = write_dicom(tmp_path / "a.dcm", RAMP, bits=12, VOILUTSequence=[item], WindowCenter=5, WindowWidth=5)
    expected = table[(RAMP.astype(int) - 1000).clip(0, 1999)] * 255 / (2**bit_count - 1)
    assert np.abs(decoding.read_image(str(path))[..., 0] - expected).max() <= 0.51


def test_a_fixed_window_is_in_modality_units_and_overrides_the_files_own(tmp_path):
    rescale = {"bits": 12, "RescaleSlope": 1, "RescaleIntercept": -1024}
    paths = [
        write_dicom(tmp_path / "ct/a/IM0001", RAMP, **rescale, WindowCenter=0, WindowWidth=50),
        write_dicom(tmp_path / "ct/b/1.2.840.7", RAMP[::-1].copy(), **rescale, syntax=pydicom.uid.JPEG2000Lossless),
    ]
    with pytest.raises(UserError, match="a/IM0001 has a DICOM window, but b/1.2.840.7 has none; pass --intensity_w"):
        open_split(tmp_path / "ct")
    densenet_slim.convert_dataset(source=tmp_path / "ct", dataset_dir=tmp_path / "out", intensity_window="-160,240")
    dataset, expected = open_split(tmp_path / "out"), np.interp(RAMP - 1024.0, (-160, 240), (0, 255))
    assert dataset.intensity_range == (-160, 240)
    for label, image in zip(dataset.labels, decode_images(dataset), strict=True):
        assert np.abs(image[..., 0] - (expected[::-1] if label else expected)).max() <= 0.51
        np.testing.assert_array_equal(image, decoding.read_image(str(paths[label]), "", dataset.intensity_range))


def test_patient_id_is_the_group_and_is_stored_nowhere(tmp_path, tmp_path_factory, capsys):
    for index in range(14):
        patient = {"PatientID": f"MRN-77{index // 2}" if index < 12 else "Anonymous", "PatientName": "Roe^Jane"}
        path = tmp_path / f"in/{index % 2}/{index}.dcm"
        write_dicom(path, np.roll(RAMP, index), bits=12, WindowCenter=2000, WindowWidth=3000, **patient)
    train, validation = (open_split(tmp_path / "in", split) for split in ("train", "validation"))
    assert set(train.group_hashes) & set(validation.group_hashes) <= {0}
    assert (train.intensity_range, train.is_scaled_per_image) == (None, True)
    output = capsys.readouterr().err
    assert "Grouped by DICOM PatientID: 6 groups; 2 images have none" in output
    cache = pathlib.Path(train.data_sources[0]).parents[2]
    for data in [output.encode(), *(path.read_bytes() for path in cache.rglob("*") if path.is_file())]:
        assert b"MRN-77" not in data
        assert b"Roe^Jane" not in data


@pytest.mark.parametrize("image_format", ["HEIC", "AVIF"])
def test_heic_and_avif_are_upright(tmp_path, image_format):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:, :32, 0] = 200
    image, exif, buffer = Image.fromarray(pixels), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    if image_format == "HEIC":
        pillow_heif.from_pillow(image).save(buffer, quality=95, exif=exif.tobytes())
    data = buffer.getvalue() or encode_image(image, "AVIF", quality=95, exif=exif)
    path = write_file(tmp_path / f"a.{image_format}", data)
    stored = Image.open(io.BytesIO(decoding.read_canonical_bytes(str(path))))
    assert np.abs(np.asarray(stored, int) - np.rot90(pixels, -1)).mean() < 3
    with pytest.raises(UserError, match="^cut: "):
        decoding.read_image(data[: data.index(b"mdat") + 20], "cut")


@pytest.mark.parametrize(
    ("module", "data", "extra"),
    [("pydicom", bytes(128) + b"DICM", "dicom"), ("pillow_heif", b"\0\0\0\x10ftypheic\0\0\0\0", "heic")],
)
def test_a_missing_extra_is_named(monkeypatch, module, data, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"pip install 'densenet-slim\[{extra}\]'"):
        decoding.read_image(data)
