"""Small images, directories and slim-style records for the data tests, made without the code under test."""

import io
import os

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from densenet_slim.data import factory
from densenet_slim.data.conversion.converter import convert_dataset
from densenet_slim.data.settings import ConvertOptions, DatasetOptions, DataSettings
from tests.helpers.caches import create_cache


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Keeps a test's data out of the user's cache. It applies to each module that imports it."""
    cache = create_cache(tmp_path_factory.mktemp("cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setenv("TFDS_DATA_DIR", str(cache / "tfds"))


def make_noise(seed, shape=(8, 8, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encode_image(pixels, image_format="PNG", **settings):
    if isinstance(pixels, np.ndarray):
        pixels = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    buffer = io.BytesIO()
    pixels.save(buffer, image_format, **settings)
    return buffer.getvalue()


def make_lossless_jpeg():
    """An 8x8 gray JPEG of the lossless process (SOF3). Every difference is 0, so every sample is 128."""
    frame, table = "ffc3 000b 08 0008 0008 01 011100", "ffc4 0014 00 01" + "00" * 16
    return bytes.fromhex(f"ffd8 {frame} {table} ffda 0008 01 0100 010000 {'00' * 8} ffd9")


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def make_image_directories(root, counts):
    """Fills each directory of `counts` with that many different images, and returns the pixels of each path."""
    pixels = {}
    for directory, count in counts.items():
        for index in range(count):
            image = make_noise(len(pixels))
            pixels[str(write_file(root / directory / f"{index}.png", encode_image(image)))] = image
    return pixels


def make_slim_example(encoded, label=None, image_format=b"png", size=(8, 8)):
    """A record with the features of slim's dataset_utils.image_to_tfexample. None leaves one out."""
    texts = {"image/encoded": encoded, "image/format": image_format}
    integers = {"image/class/label": label, "image/height": size and size[0], "image/width": size and size[1]}
    feature = {key: {"bytes_list": {"value": [value]}} for key, value in texts.items() if value is not None}
    feature |= {key: {"int64_list": {"value": [value]}} for key, value in integers.items() if value is not None}
    return tf.train.Example(features={"feature": feature}).SerializeToString()


def write_records(path, records):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            writer.write(record)
    return path


def run_convert(source, output_directory, name=None, fraction=None, seed=0, **settings):
    settings |= {"dataset_name": name, "validation_fraction": fraction, "seed": seed}
    convert_dataset(ConvertOptions(source=source, dataset_dir=output_directory, **settings))
    return output_directory


def list_split_names(name, directory, settings=None):
    options = (settings or DataSettings()).extract(DatasetOptions, dataset_name=name, dataset_dir=directory)
    return factory.open_reader(options).split_names


def open_split(directory, split="train", name=None):
    return factory.get_dataset(name, split, str(directory))


def count_pooled_examples(directory, name=None):
    return sum(open_split(directory, split, name).num_samples for split in ("train", "validation"))


def replace_keeping_size_and_mtime(path, data):
    before = os.stat(path)
    assert len(data) == before.st_size
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def decode_images(dataset):
    """Each record's pixels, as TensorFlow decodes them."""
    return [tf.io.decode_image(data).numpy() for data in dataset.all_encoded()]


def read_examples(dataset):
    """Label and pixels of each record, in a form that compares without regard to order."""
    return sort_examples(dataset.labels, decode_images(dataset))


def sort_examples(labels, images):
    return sorted((int(label), image.shape, image.tobytes()) for label, image in zip(labels, images, strict=True))
