"""The intensity scale of high-bit-depth images."""

import io

import cv2
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import densenet_slim
from densenet_slim.data import factory
from densenet_slim.data.images import decoding
from densenet_slim.data.settings import DataSettings
from densenet_slim.utils.errors import UserError
from tests.helpers.data import decode_images, encode_image, open_split, private_cache, write_file  # noqa: F401

SAMPLES = np.random.default_rng(0).integers(0, 4096, (6, 9, 3), np.uint16)
EXPECTED = np.rint(SAMPLES / 4095 * 255)


@pytest.mark.parametrize(
    ("extension", "flags"),
    [(".png", []), (".tiff", [cv2.IMWRITE_TIFF_COMPRESSION, 1]), (".tiff", [cv2.IMWRITE_TIFF_COMPRESSION, 5])],
)
def test_sixteen_bit_color_keeps_its_low_bits(extension, flags):
    data = cv2.imencode(extension, SAMPLES[..., ::-1], flags)[1].tobytes()
    pil_image = Image.open(io.BytesIO(data))
    for source in (data, pil_image, pil_image):
        np.testing.assert_array_equal(decoding.read_image(source, intensity_range=(0, 4095)), EXPECTED)
    np.testing.assert_array_equal(decoding.read_image(data), SAMPLES >> 8)  # As in release 0.2.0.


@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bit_alpha_blends_onto_white(channels):
    alpha = np.uint16(65535) * (np.arange(9) % 2).astype(np.uint16) * np.ones((6, 1), np.uint16)
    data = tf.io.encode_png(np.dstack([SAMPLES[..., :channels], alpha])).numpy()
    expected = np.broadcast_to(np.where(alpha[..., None], EXPECTED[..., :channels], 255), SAMPLES.shape)
    np.testing.assert_array_equal(decoding.read_image(data, intensity_range=(0, 4095)), expected)


def test_other_data_is_scaled_with_the_models_range(tmp_path):
    paths = [write_file(tmp_path / "in" / str(n) / "0.png", encode_image(SAMPLES[..., 0] // n)) for n in (1, 8)]
    own = open_split(tmp_path / "in")
    assert own.intensity_range == (0, 4095)
    for model_range in ((0, 4095), (100, 2000), None):
        options = DataSettings(intensity_window=model_range or "per_image")
        dataset = factory.get_dataset(None, "train", str(tmp_path / "in"), options=options)
        assert dataset.intensity_range == model_range
        assert set(dataset.content_hashes) == set(own.content_hashes)
        for label, pixels in zip(dataset.labels, decode_images(dataset), strict=True):
            np.testing.assert_array_equal(pixels, decoding.read_image(str(paths[label]), intensity_range=model_range))


@pytest.mark.parametrize("flag", ["0,1023", "per_image"])
def test_records_with_another_range_than_the_models_are_rejected(tmp_path, flag):
    for index in range(2):
        write_file(tmp_path / "in" / str(index) / "0.png", encode_image(SAMPLES[..., index]))
    densenet_slim.convert_dataset(source=tmp_path / "in", dataset_dir=tmp_path / "out", intensity_window=flag)
    with pytest.raises(UserError, match=f"converted with --intensity_window={flag}, but --intensity_window=0,4095"):
        factory.get_dataset(None, "train", str(tmp_path / "out"), options=DataSettings(intensity_window=(0, 4095)))
    with pytest.raises(UserError, match="must be LOW,HIGH"):
        densenet_slim.convert_dataset(source=tmp_path / "in", dataset_dir=tmp_path / "new", intensity_window="5,1")
