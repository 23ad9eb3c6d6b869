import numpy as np
import pytest

from densenet_slim.data import factory
from densenet_slim.data.settings import DatasetOptions
from densenet_slim.training.inputs import examples
from densenet_slim.training.inputs.examples import JoinedSplits
from tests.helpers.data import encode_image, make_noise, make_slim_example, write_records


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(examples, "MIN_STORED_IMAGES", 2)
    return tmp_path / "cache" / "densenet-slim" / "pixels"


def write_images(directory, seeds):
    images = [make_noise(seed) for seed in seeds]
    examples = [make_slim_example(encode_image(image), 0, size=image.shape[:2]) for image in images]
    write_records(directory / "svhn_train.tfrecord", examples)
    return images


def read_images(directory):
    return JoinedSplits(
        factory.open_reader(DatasetOptions(dataset_name="svhn", dataset_dir=directory)), "train"
    ).pixels.result()


def test_a_second_run_decodes_nothing_until_the_records_change(tmp_path, monkeypatch):
    expected = write_images(tmp_path, range(3))
    np.testing.assert_array_equal(read_images(tmp_path), expected)
    with monkeypatch.context() as patch:
        patch.delattr(JoinedSplits, "_decode_images")
        np.testing.assert_array_equal(read_images(tmp_path), expected)
    expected = write_images(tmp_path, range(3, 6))
    np.testing.assert_array_equal(read_images(tmp_path), expected)
