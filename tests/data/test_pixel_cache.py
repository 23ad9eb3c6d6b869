import os

import numpy as np
import pytest

from densenet_slim.data import pixel_cache
from densenet_slim.training.examples import JoinedSplits
from tests.helpers.data import encode_image, make_noise, make_slim_example, write_records


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(pixel_cache, "MIN_IMAGE_COUNT", 2)
    return tmp_path / "cache" / "densenet-slim" / "pixels"


def write_images(directory, seeds):
    images = [make_noise(seed) for seed in seeds]
    examples = [make_slim_example(encode_image(image), 0, size=image.shape[:2]) for image in images]
    write_records(directory / "svhn_train.tfrecord", examples)
    return images


def read_images(directory):
    return JoinedSplits("svhn", "train", str(directory)).pixels.result()


def test_a_second_run_decodes_nothing_until_the_records_change(tmp_path, monkeypatch):
    expected = write_images(tmp_path, range(3))
    np.testing.assert_array_equal(read_images(tmp_path), expected)
    with monkeypatch.context() as patch:
        patch.delattr(JoinedSplits, "_decode_images")
        np.testing.assert_array_equal(read_images(tmp_path), expected)
    expected = write_images(tmp_path, range(3, 6))
    np.testing.assert_array_equal(read_images(tmp_path), expected)


def test_a_corrupt_entry_never_gives_other_pixels(cache_directory):
    generator = np.random.default_rng(0)
    expected = generator.integers(0, 256, (4, 8, 8, 3), np.uint8)
    pixel_cache.write_pixels("key", expected)
    path = cache_directory / "key.npz"
    contents = path.read_bytes()
    np.testing.assert_array_equal(pixel_cache.read_pixels("key"), expected)
    for index in generator.integers(0, len(contents), 100):
        for corrupt in (contents[:index], contents[:index] + bytes([contents[index] ^ 1]) + contents[index + 1 :]):
            path.write_bytes(corrupt)
            actual = pixel_cache.read_pixels("key")
            assert actual is None or np.array_equal(actual, expected)


def test_the_least_recently_used_entry_is_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(pixel_cache, "MAX_BYTES", 25_000)
    pixels = np.zeros((100, 10, 10, 1), np.uint8)
    for time, key in enumerate(("read", "unread")):
        pixel_cache.write_pixels(key, pixels)
        os.utime(cache_directory / f"{key}.npz", (time, time))
    pixel_cache.read_pixels("read")
    pixel_cache.write_pixels("new", pixels)
    assert sorted(os.listdir(cache_directory)) == ["new.npz", "read.npz"]


def test_an_unwritable_cache_is_skipped(tmp_path):
    (tmp_path / "cache").touch()
    pixel_cache.write_pixels("key", np.zeros((4, 8, 8, 3), np.uint8))
    assert pixel_cache.read_pixels("key") is None
