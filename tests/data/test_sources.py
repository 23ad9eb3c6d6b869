"""The public sets, from small local files in the layout of each download."""

import gzip
import io
import os
import pathlib
import pickle
import struct
import tarfile

import numpy as np
import pytest
import scipy.io
import tensorflow as tf
import tensorflow_datasets as tfds

from densenet_slim.data import factory
from densenet_slim.data.conversion.converter import convert_dataset
from densenet_slim.data.settings import ConvertOptions, DatasetOptions
from densenet_slim.utils.errors import UserError
from tests.helpers.data import (
    encode_image,
    list_split_names,
    make_image_directories,
    make_noise,
    open_split,
    private_cache,  # noqa: F401
    read_examples,
    run_convert,
    sort_examples,
    write_file,
)

FLOWERS = ["daisy", "dandelion", "roses", "sunflowers", "tulips"]


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def make_tar(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def write_files(directory, members):
    for name, data in members.items():
        write_file(directory / name, data)
    return directory


def make_python2_batch(planes, labels_by_key):
    """The opcodes that Python 2 writes for a CIFAR batch. Its strings load as bytes."""

    def encode_string(value):
        return b"T" + struct.pack("<I", len(value)) + value

    def encode_integers(values):
        return b"".join(b"J" + struct.pack("<i", value) for value in values)

    dtype = (
        b"cnumpy\ndtype\n"
        + encode_string(b"u1")
        + b"K\x00K\x01\x87R(K\x03"
        + encode_string(b"|")
        + b"NNN"
        + encode_integers([-1, -1, 0])
    )
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + encode_string(b"b") + b"\x87R"
    state = (
        b"(K\x01"
        + encode_integers(planes.shape)
        + b"\x86"
        + dtype
        + b"tb\x89"
        + encode_string(planes.tobytes())
        + b"tb"
    )
    lists = b"".join(
        encode_string(key) + b"](" + encode_integers(labels) + b"e" for key, labels in labels_by_key.items()
    )
    return b"\x80\x02}(" + encode_string(b"data") + array + state + lists + b"u."


def make_cifar_files(name, binary):
    """The files of a download with two images a batch, and the labels and images of each split."""
    batches = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if name == "cifar10" else ["train", "test"]
    members, expected = {}, {"train": ([], []), "test": ([], [])}
    for index, batch in enumerate(batches):
        pixels, labels = make_noise(index, (2, 32, 32, 3)), [index, 9 if name == "cifar10" else 99]
        planes = np.concatenate([pixels[..., channel].reshape(2, 1024) for channel in range(3)], 1)
        keys = {b"labels": labels} if name == "cifar10" else {b"coarse_labels": [7, 7], b"fine_labels": labels}
        if binary:
            members[f"batches/{batch}.bin"] = np.column_stack([*keys.values(), planes]).astype(np.uint8).tobytes()
        else:
            members[f"batches/{batch}"] = make_python2_batch(planes, keys)
        all_labels, all_pixels = expected["test" if "test" in batch else "train"]
        all_labels.extend(labels)
        all_pixels.extend(pixels)
    return members, expected


@pytest.mark.parametrize("packed", [True, False], ids=["archive", "directory"])
@pytest.mark.parametrize("binary", [True, False], ids=["binary", "python"])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar(tmp_path, output_directory, name, binary, packed):
    members, expected = make_cifar_files(name, binary)
    source = (
        write_file(tmp_path / "cifar.tar.gz", make_tar(members, "w:gz"))
        if packed
        else write_files(tmp_path / "in", members)
    )
    run_convert(source, output_directory, name)
    for split, (labels, pixels) in expected.items():
        assert read_examples(open_split(output_directory, split)) == sort_examples(labels, pixels)
        assert (output_directory / f"{name}_{split}.tfrecord").exists()


def test_a_pickle_cannot_run_code(tmp_path, output_directory):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    members = make_cifar_files("cifar100", binary=False)[0] | {"batches/train": pickle.dumps(DirectoryCreator())}
    with pytest.raises(UserError, match="mkdir, which is not allowed"):
        run_convert(write_files(tmp_path / "in", members), output_directory, "cifar100")
    assert not (tmp_path / "made").exists()


def test_corrupt_cifar(tmp_path, output_directory):
    members = make_cifar_files("cifar10", binary=True)[0]
    for archive, message in [
        (make_tar(members, "w:gz")[:-9000], "not a valid tar archive"),
        (make_tar(members | {"batches/test_batch.bin": bytes(3000)}), "test_batch.bin is truncated"),
        (make_tar(members | {"batches/test_batch.bin": b"\x0a" * 3073}), "image 0: label 10 is out of range"),
        (make_tar({"readme": b""}), "has no data_batch_1"),
    ]:
        with pytest.raises(UserError, match=message):
            run_convert(write_file(tmp_path / "cifar.tar", archive), output_directory, "cifar10")


def test_svhn_with_extra(tmp_path, output_directory):
    splits = {split: make_noise(seed, (3, 32, 32, 3)) for seed, split in enumerate(["train", "test", "extra"])}
    for split, pixels in splits.items():
        arrays = {"X": pixels.transpose(1, 2, 3, 0), "y": np.array([[10], [1], [9]], np.uint8)}
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", arrays, do_compression=True)
    run_convert(tmp_path, output_directory, "svhn")
    for split, pixels in splits.items():
        assert read_examples(open_split(output_directory, split)) == sort_examples([0, 1, 9], pixels)
    assert not open_split(output_directory).flip
    os.truncate(tmp_path / "extra_32x32.mat", 500)
    with pytest.raises(UserError, match="extra_32x32.mat is not a valid MATLAB file"):
        run_convert(tmp_path, tmp_path / "again", "svhn")


def make_idx_files(pixels, labels):
    images = struct.pack(">4i", 2051, *pixels.shape[:3]) + pixels.tobytes()
    kinds = {"images-idx3": images, "labels-idx1": struct.pack(">2i", 2049, len(labels)) + bytes(labels)}
    return {f"{prefix}-{kind}-ubyte": data for prefix in ("train", "t10k") for kind, data in kinds.items()}


@pytest.mark.parametrize(("name", "zipped"), [("mnist", True), ("fashion_mnist", False)])
def test_idx(tmp_path, output_directory, name, zipped):
    pixels = make_noise(0, (3, 28, 28, 1))
    members = make_idx_files(pixels, [5, 0, 9])
    if zipped:
        members = {f"{file}.gz": gzip.compress(data) for file, data in members.items()}
    dataset = open_split(run_convert(write_files(tmp_path / "in", members), output_directory, name), "test")
    assert read_examples(dataset) == sort_examples([5, 0, 9], pixels)
    assert (dataset.channels, dataset.flip) == (1, name != "mnist")


def test_corrupt_idx(tmp_path, output_directory):
    pixels = make_noise(0, (3, 28, 28, 1))
    valid = make_idx_files(pixels, [5, 0, 9])
    for members, message in [
        ({"train-images-idx3-ubyte": valid["train-images-idx3-ubyte"]}, "has no train-labels-idx1-ubyte"),
        (make_idx_files(pixels, [5, 0]), "3 images but 2 labels"),
        ({file: data[:-1] for file, data in valid.items()}, "is corrupt"),
        ({f"{file}.gz": gzip.compress(data)[:-20] for file, data in valid.items()}, "not a valid gzip file"),
    ]:
        with pytest.raises(UserError, match=message):
            run_convert(write_files(tmp_path / message, members), output_directory, "mnist")


def test_the_quickstart_sample(output_directory):
    sample = pathlib.Path(__file__).parent.parent.parent / "sample"
    run_convert(sample, output_directory, "fashion_mnist")
    assert [np.bincount(open_split(output_directory, split).labels).tolist() for split in ("train", "test")] == [
        [550] * 10,
        [100] * 10,
    ]
    assert sum(file.stat().st_size for file in sample.iterdir()) <= 3_000_000


@pytest.mark.parametrize("layout", ["tars", "class tars", "directories"])
def test_imagenet(tmp_path, output_directory, layout):
    pixels = make_noise(0, (4, 8, 8, 3))
    train = {"n01440764": encode_image(pixels[0]), "n15075141": encode_image(pixels[1])}
    class_tars = {f"{wnid}.tar": make_tar({f"{wnid}_1.JPEG": data}) for wnid, data in train.items()}
    flat = {f"ILSVRC2012_val_0000000{index}.JPEG": encode_image(pixels[1 + index]) for index in (1, 2)}
    source = tmp_path / "in"
    if layout == "tars":
        write_files(
            source, {"ILSVRC2012_img_train.tar": make_tar(class_tars), "ILSVRC2012_img_val.tar": make_tar(flat)}
        )
    elif layout == "class tars":
        write_files(source / "train", class_tars)
        write_files(source / "val", flat)
    else:
        write_files(source / "train", {f"{wnid}/{wnid}_1.JPEG": data for wnid, data in train.items()})
        write_files(
            source / "validation",
            {"n01751748/a.JPEG": encode_image(pixels[2]), "n09193705/b.JPEG": encode_image(pixels[3])},
        )
    run_convert(source, output_directory, "imagenet")
    assert read_examples(open_split(output_directory)) == sort_examples([1, 1000], pixels[:2])
    # The first two validation images are a sea snake and an alp: 65 and 970, counting from 0.
    assert read_examples(open_split(output_directory, "validation")) == sort_examples([66, 971], pixels[2:])
    assert (output_directory / "train-00000-of-00002").exists()
    assert (output_directory / "labels.txt").read_text().startswith("0:background\n1:n01440764\n")


def test_corrupt_imagenet(tmp_path, output_directory):
    valid = make_tar({f"ILSVRC2012_val_0000000{index}.JPEG": bytes(5000) for index in (1, 2)})
    for archive, message in [(valid[:8000], "not a valid"), (make_tar({"cat.JPEG": b""}), "cat.JPEG: its path has no")]:
        with pytest.raises(UserError, match=message):
            run_convert(write_file(tmp_path / "ILSVRC2012_img_val.tar", archive), output_directory, "imagenet")


def test_flowers_gets_slims_files(tmp_path, output_directory):
    make_image_directories(tmp_path / "flower_photos", dict.fromkeys(FLOWERS, 10))
    run_convert(tmp_path / "flower_photos", output_directory, "flowers")
    for split, count in (("train", 45), ("validation", 5)):
        dataset = open_split(output_directory, split, "flowers")
        assert (dataset.num_samples, dataset.class_names) == (count, FLOWERS)
        assert dataset.data_sources == [
            f"{output_directory}/flowers_{split}_{shard:05d}-of-00005.tfrecord" for shard in range(5)
        ]


class TinyNoise(tfds.core.GeneratorBasedBuilder):
    """Registers itself with TFDS as tiny_noise. It downloads nothing, and numbers the flowers backwards."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"picture": tfds.features.Image(), "kind": tfds.features.ClassLabel(names=FLOWERS[::-1])}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for index in range(20):
            yield index, {"picture": make_noise(index), "kind": index % 5}


def test_tfds_prepares_and_reads_a_local_dataset(output_directory):
    with pytest.raises(UserError, match="contains no prepared TFDS data set 'tiny_noise'"):
        open_split(output_directory, name="tfds:tiny_noise")
    assert convert_dataset(
        ConvertOptions(dataset_dir=str(output_directory), dataset_name="tfds:tiny_noise")
    ).split_counts == {"train": 20}
    for name in ("tfds:tiny_noise", "tfds:tiny_noise:1.*.*"):
        dataset = open_split(output_directory, name=name)
        assert dataset.class_names == FLOWERS[::-1]
        assert read_examples(dataset) == sort_examples(np.arange(20) % 5, map(make_noise, range(20)))
    assert list_split_names("tfds:tiny_noise", str(output_directory)) == ("train",)


class UnlabeledTest(TinyNoise):
    def _split_generators(self, manager):
        unlabeled = ((key, example | {"kind": -1}) for key, example in self._generate_examples())
        return {"validation": self._generate_examples(), "test": unlabeled}


def test_an_unlabeled_tfds_split_is_not_listed(output_directory):
    run_convert(None, output_directory, "tfds:unlabeled_test")
    assert list_split_names("tfds:unlabeled_test", str(output_directory)) == ("validation",)
    with pytest.raises(UserError, match="test split .* is unlabeled; the labeled splits are: validation"):
        open_split(output_directory, "test", "tfds:unlabeled_test")


def test_a_tfds_version_is_found_where_directories_are_listed_with_a_slash(output_directory, monkeypatch):
    def list_as_object_store(directory, listdir=tf.io.gfile.listdir):
        return [name + "/" * os.path.isdir(os.path.join(directory, name)) for name in listdir(directory)]

    run_convert(None, output_directory, "tfds:tiny_noise")
    monkeypatch.setattr(tf.io.gfile, "listdir", list_as_object_store)
    assert (
        factory.get_class_names(DatasetOptions(dataset_name="tfds:tiny_noise:1.0.0", dataset_dir=str(output_directory)))
        == FLOWERS[::-1]
    )


def test_a_known_dataset_comes_from_the_copy_that_tfds_holds(output_directory, capsys):
    data_dir = pathlib.Path(os.environ["TFDS_DATA_DIR"])
    TinyNoise(data_dir=data_dir).download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    (data_dir / "tiny_noise").rename(data_dir / "tf_flowers")
    run_convert(None, output_directory, "flowers")
    actual = read_examples(open_split(output_directory)) + read_examples(open_split(output_directory, "validation"))
    assert sorted(actual) == sort_examples(4 - np.arange(20) % 5, map(make_noise, range(20)))
    run_convert(None, output_directory, "flowers")
    assert "already contains flowers" in capsys.readouterr().err
