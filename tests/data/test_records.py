"""Reading records: slim's, corrupt ones, and the stored format of earlier releases."""

import ctypes
import json
import os
import pathlib
import shutil
import struct
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

from densenet_slim.data import factory
from densenet_slim.data.settings import DatasetOptions
from densenet_slim.utils.errors import UserError
from tests.helpers.data import (
    decode_images,
    encode_image,
    list_split_names,
    make_lossless_jpeg,
    make_noise,
    make_slim_example,
    open_split,
    private_cache,  # noqa: F401
    replace_keeping_size_and_mtime,
    write_records,
)

FIXTURE = pathlib.Path(__file__).parent.parent / "fixtures" / "records-v1"


def make_slim_records(labels):
    return [make_slim_example(encode_image(make_noise(index)), label) for index, label in enumerate(labels)]


def overwrite_bytes(path, offset, data):
    """Changes bytes as a failing disk would: size and time stay."""
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def converted(tmp_path):
    return shutil.copytree(FIXTURE / "classes", tmp_path / "classes")


@pytest.mark.parametrize(
    ("name", "split", "filename", "classes", "flip"),
    [
        ("cifar10", "test", "cifar10_test.tfrecord", 10, True),
        ("mnist", "train", "mnist_train.tfrecord", 10, False),
        ("svhn", "extra", "svhn_extra.tfrecord", 10, False),
        ("flowers", "validation", "flowers_validation_00000-of-00005.tfrecord", 5, True),
        ("imagenet", "validation", "validation-00000-of-00128", 1001, True),
    ],
)
def test_slim_records_load_without_conversion(tmp_path, name, split, filename, classes, flip):
    write_records(tmp_path / filename, make_slim_records([3, 1, 4]))
    dataset = open_split(tmp_path, split, name)
    assert (dataset.num_samples, dataset.num_classes, dataset.flip) == (3, classes, flip)
    assert (dataset.labels.tolist(), dataset.image_size, dataset.channels) == ([3, 1, 4], (8, 8), 3)
    np.testing.assert_array_equal(decode_images(dataset), [make_noise(index) for index in range(3)])
    assert list_split_names(name, str(tmp_path)) == (split,)
    assert os.listdir(tmp_path) == [filename]


def test_slims_data_provider_reads_a_dataset(tmp_path):
    write_records(tmp_path / "cifar10_train.tfrecord", make_slim_records([7]))
    with tf.Graph().as_default():
        provider = slim.dataset_data_provider.DatasetDataProvider(open_split(tmp_path, name="cifar10"), shuffle=False)
        items = provider.get(["image", "label"])
        with tf.compat.v1.train.MonitoredSession() as session:
            image, label = session.run(items)
    assert label == 7
    np.testing.assert_array_equal(image, make_noise(0))


def test_mnist_records_with_no_format_are_raw(tmp_path):
    pixels = make_noise(0, (28, 28, 1))
    write_records(tmp_path / "mnist_train.tfrecord", [make_slim_example(pixels.tobytes(), None, None, None)])
    dataset = open_split(tmp_path, name="mnist")
    assert (dataset.labels.tolist(), dataset.channels) == ([0], 1)
    np.testing.assert_array_equal(decode_images(dataset), [pixels])


def test_labels_file_and_file_pattern(tmp_path):
    write_records(tmp_path / "birds-dev.rec", make_slim_records([0, 1]))
    (tmp_path / "labels.txt").write_text("0:tit: blue\n1:wren\n")
    dataset = factory.get_dataset("flowers", "dev", str(tmp_path), "birds-%s.rec")
    assert (dataset.num_samples, dataset.labels_to_names) == (2, {0: "tit: blue", 1: "wren"})


def test_any_order_across_shards(tmp_path):
    records = make_slim_records([1] * 9)
    for shard, part in enumerate([records[:4], [], records[4:]]):
        write_records(tmp_path / f"train-{shard:05d}-of-00003", part)
    order = [8, 0, 4, 3, 3, 7]
    encoded = open_split(tmp_path).read_encoded(tf.data.Dataset.from_tensor_slices(np.array(order)))
    assert list(encoded.as_numpy_iterator()) == [encode_image(make_noise(index)) for index in order]


def test_reopening_many_shards_reads_only_the_first_record(tmp_path, monkeypatch):
    records = make_slim_records([1, 1000])
    shards = [str(write_records(tmp_path / f"train-{shard:05d}-of-00064", records)) for shard in range(64)]
    first = open_split(tmp_path, name="imagenet")
    opened, open_records = [], tf.data.TFRecordDataset
    monkeypatch.setattr(tf.data, "TFRecordDataset", lambda path: opened.append(path) or open_records(path))
    second = open_split(tmp_path, name="imagenet")
    assert (second.num_samples, second.fingerprint) == (128, first.fingerprint)
    assert opened == shards[:1]


def test_a_shard_replaced_with_equal_size_and_mtime_is_indexed_again(tmp_path):
    path = write_records(tmp_path / "cifar10_train.tfrecord", make_slim_records([1, 2]))
    assert open_split(tmp_path, name="cifar10").labels.tolist() == [1, 2]
    replace_keeping_size_and_mtime(path, write_records(tmp_path / "other", make_slim_records([2, 1])).read_bytes())
    assert open_split(tmp_path, name="cifar10").labels.tolist() == [2, 1]


@pytest.mark.parametrize(
    "image", [encode_image(make_noise(0, (64, 64, 3)), "JPEG")[:1500], make_lossless_jpeg()], ids=["cut", "lossless"]
)
def test_an_image_that_tensorflow_cannot_decode_is_named(tmp_path, image):
    write_records(tmp_path / "cifar10_train.tfrecord", [*make_slim_records([0, 1]), make_slim_example(image, 1)])
    with pytest.raises(UserError, match="cifar10_train.tfrecord, record 2: the image is corrupt"):
        open_split(tmp_path, name="cifar10")


def write_class_text_records(directory, texts):
    """Writes records as build_image_data.py does: ImageNet's filenames, labels from 1, and the class's name."""
    examples = [tf.train.Example.FromString(record) for record in make_slim_records(range(1, len(texts) + 1))]
    for example, text in zip(examples, texts, strict=True):
        example.features.feature["image/class/text"].bytes_list.value.append(text.encode())
    write_records(directory / "train-00000-of-00001", [example.SerializeToString() for example in examples])


@pytest.mark.parametrize(
    ("texts", "labels_file"), [(["cat", "dog"], None), (["cat", "dog"], "cat\ndog\n"), (["", ""], "cat\ndog\n")]
)
def test_records_of_build_image_data_keep_their_class_names(tmp_path, texts, labels_file):
    write_class_text_records(tmp_path, texts)
    if labels_file:
        (tmp_path / "labels.txt").write_text(labels_file)
    with tf.Graph().as_default():
        dataset = open_split(tmp_path)
    assert (dataset.class_names, dataset.labels.tolist()) == (["background", "cat", "dog"], [1, 2])


@pytest.mark.skipif(sys.platform != "linux", reason="inotify counts the opens")
def test_random_access_opens_each_remote_shard_once(tmp_path):
    records, in_open, in_close = make_slim_records([1] * 30), 0x20, 0x10
    shards = [write_records(tmp_path / f"train-0000{index}-of-00003", records[index::3]) for index in range(3)]
    dataset = open_split(f"file://{tmp_path}")
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        for shard in shards:
            libc.inotify_add_watch(events.fileno(), os.fsencode(shard), in_open | in_close)

        def count_opens(indices):
            images = list(dataset.read_encoded(indices).as_numpy_iterator())
            assert images == [encode_image(make_noise(index // 10 + index % 10 * 3)) for index in map(int, indices)]
            return sum(mask == in_open for _, mask, _, _ in struct.iter_unpack("iIII", events.read(1 << 16) or b""))

        epochs = tf.data.Dataset.range(29, -1, -1).repeat(3)
        assert [count_opens(indices) for indices in (tf.data.Dataset.range(5), epochs, epochs)] == [1, 2, 0]
    copies = pathlib.Path(os.environ["XDG_CACHE_HOME"]).glob("*/shards/[!.]*")
    assert sum(path.stat().st_size for path in copies) == sum(path.stat().st_size for path in shards)


def test_a_file_pattern_in_a_directory_with_glob_characters(tmp_path):
    (tmp_path / "run[1]" / "shards").mkdir(parents=True)
    write_records(tmp_path / "run[1]" / "shards" / "train-0", make_slim_records([0, 1]))
    assert factory.get_dataset("flowers", "train", str(tmp_path / "run[1]"), "shards/%s-*").num_samples == 2


def test_filenames_of_format_version_1_are_relative():
    assert not any(map(os.path.isabs, open_split(FIXTURE / "classes").list_filenames()))


def test_rewritten_records_are_indexed_again(tmp_path):
    for labels in ([1, 2], [2, 1]):
        path = write_records(tmp_path / "cifar10_train.tfrecord", make_slim_records(labels))
        os.utime(path, ns=(0, labels[0] * 1000))
        assert open_split(tmp_path, name="cifar10").labels.tolist() == labels


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            make_slim_example(encode_image(make_noise(0)), 10),
            "label 10 is out of range for cifar10, whose 10 classes are 0 to 9",
        ),
        (make_slim_example(encode_image(make_noise(0)), -1), "label -1 is out of range"),
        (make_slim_example(None, 1), "no image under the key 'image/encoded'"),
        (make_slim_example(b"text", 1), "not a readable"),
        (make_slim_example(b"short", 1, b"raw"), "5 raw bytes are not a 8x8 image"),
        (b"\xff\xff", "not a tf.train.Example"),
    ],
    ids=["high label", "low label", "no image", "no picture", "short raw", "no example"],
)
def test_a_bad_record_is_named(tmp_path, record, message):
    write_records(tmp_path / "cifar10_train.tfrecord", [*make_slim_records([0, 1]), record])
    with pytest.raises(UserError, match=f"cifar10_train.tfrecord, record 2: {message}"):
        open_split(tmp_path, name="cifar10")


def test_a_bad_checksum_is_named(tmp_path):
    records = make_slim_records([0] * 100)
    path = write_records(tmp_path / "cifar10_train.tfrecord", records)
    overwrite_bytes(path, sum(len(record) + 16 for record in records[:70]) + 50, b"oops")
    with pytest.raises(UserError, match="cifar10_train.tfrecord, record 70: corrupt"):
        open_split(tmp_path, name="cifar10")


def test_corruption_after_indexing_is_named(converted):
    dataset = open_split(converted)
    overwrite_bytes(dataset.data_sources[0], dataset.index.offsets[2] + 50, b"oops")
    for encoded in (dataset.all_encoded(), dataset.read_encoded(tf.data.Dataset.range(4))):
        with pytest.raises(UserError, match="00001.tfrecord, record 2: corrupt"), dataset.report_corrupt_records():
            list(encoded)


def test_a_short_or_missing_shard_is_named(converted):
    dataset = open_split(converted)
    (shard,) = dataset.data_sources
    for size, message in ((dataset.index.offsets[3] + 5, "record 3: corrupt"), (dataset.index.offsets[3], "not the")):
        os.truncate(shard, size)
        with pytest.raises(UserError, match=message):
            open_split(converted)
    os.remove(shard)
    with pytest.raises(UserError, match="00001.tfrecord is missing"):
        open_split(converted)


def test_a_corrupt_index_is_named_and_can_be_deleted(converted):
    before = open_split(converted)
    (converted / "train.index.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(UserError, match="train.index.npz is corrupt; delete it"):
        open_split(converted)
    (converted / "train.index.npz").unlink()
    after = open_split(converted)
    assert (after.fingerprint, after.list_filenames()) == (before.fingerprint, before.list_filenames())
    np.testing.assert_array_equal(after.index.offsets, before.index.offsets)


@pytest.mark.parametrize(
    ("text", "message"), [(json.dumps({"format_version": 3}), "format version 3"), ('{"format_v', "is corrupt")]
)
def test_an_unreadable_metadata_file_is_rejected(converted, text, message):
    (converted / "dataset.json").write_text(text)
    with pytest.raises(UserError, match=message):
        open_split(converted)


def test_wrong_names_and_directories(tmp_path, converted):
    (tmp_path / "empty").mkdir()
    write_records(tmp_path / "cifar10_train.tfrecord", make_slim_records([0]))
    for directory, split, name, message in [
        (tmp_path / "absent", "train", None, "absent does not exist"),
        (tmp_path / "empty", "train", None, "contains no images"),
        (tmp_path / "empty", "train", "mnist", "contains no mnist records"),
        (tmp_path, "train", None, "pass --dataset_name=cifar10"),
        (tmp_path, "train", "cifar11", "unknown data set 'cifar11'; choose from cifar10"),
        (converted, "test", None, "no split 'test'; it has train, validation"),
        (converted, "train", "mnist", "not mnist"),
    ]:
        with pytest.raises(UserError, match=message):
            open_split(directory, split, name)


def test_known_datasets_have_class_names_without_a_directory():
    assert len(set(factory.get_class_names(DatasetOptions(dataset_name="cifar100")))) == 100
    names = factory.get_class_names(DatasetOptions(dataset_name="imagenet"))
    assert (len(names), names[:2], names[1:]) == (1001, ["background", "n01440764"], sorted(names[1:]))


def get_fixture_indices(dataset):
    """Image N of the fixture is called N.png, and all its values are 40 N."""
    indices = [int(pathlib.Path(name).stem) for name in dataset.list_filenames()]
    np.testing.assert_array_equal(decode_images(dataset), [np.full((32, 32, 3), 40 * index) for index in indices])
    return indices


def test_format_version_1_with_classes():
    for split, expected in {"train": [0, 1, 2, 3], "validation": [4, 5]}.items():
        dataset = open_split(FIXTURE / "classes", split)
        indices = get_fixture_indices(dataset)
        assert (dataset.class_names, sorted(indices)) == (["even", "odd"], expected)
        assert dataset.labels.tolist() == [index % 2 for index in indices]


def test_format_version_1_with_several_labels():
    dataset = open_split(FIXTURE / "multi-label")
    assert (dataset.class_names, (dataset.task.name == "multi")) == (["large", "odd"], True)
    labels = dict(zip(get_fixture_indices(dataset), dataset.labels.tolist(), strict=True))
    assert labels == {0: [0, 0], 1: [0, 1], 2: [-1, 0], 3: [1, 1]}
