"""Converting class directories: splits, reports, and interrupted conversions."""

import dataclasses
import os
import pathlib
import unicodedata

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.data.conversion import writer
from densenet_slim.data.conversion.converter import convert_dataset
from densenet_slim.data.settings import ConvertOptions
from densenet_slim.utils.errors import UserError
from tests.helpers.data import (
    count_pooled_examples,
    decode_images,
    encode_image,
    list_split_names,
    make_image_directories,
    make_noise,
    open_split,
    private_cache,  # noqa: F401
    replace_keeping_size_and_mtime,
    run_convert,
    write_file,
)


@pytest.fixture
def photos(tmp_path):
    make_image_directories(tmp_path / "photos", {"cat": 20, "dog": 10})
    return tmp_path / "photos"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def test_each_image_keeps_its_pixels_and_class(tmp_path, output_directory, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 2000)
    pixels = make_image_directories(tmp_path / "in", {"猫": 10, "<b>x": 20, "=1+1/nested": 10})
    run_convert(tmp_path / "in", output_directory)
    train, validation = open_split(output_directory), open_split(output_directory, "validation")
    assert train.class_names == ["<b>x", "=1+1", "猫"]
    assert (np.bincount(train.labels) + np.bincount(validation.labels)).tolist() == [20, 10, 10]
    assert set(train.labels) == set(validation.labels) == {0, 1, 2}
    assert len(train.data_sources) > 1
    assert np.count_nonzero(np.diff(train.labels)) > 10  # Shuffled.
    for dataset in (train, validation):
        for name, label, image in zip(dataset.list_filenames(), dataset.labels, decode_images(dataset), strict=True):
            assert name.startswith(f"{dataset.class_names[label]}/")
            np.testing.assert_array_equal(image, pixels.pop(str(tmp_path / "in" / name)))
    assert not pixels
    reversed_images = train.read_encoded(tf.data.Dataset.range(train.num_samples - 1, -1, -1))
    assert list(reversed_images.as_numpy_iterator())[::-1] == list(train.all_encoded().as_numpy_iterator())


def test_output_has_slims_keys_and_labels_file(photos, output_directory):
    dataset = open_split(run_convert(photos, output_directory))
    integer_features = {
        f"image/{key}": tf.io.FixedLenFeature([], tf.int64) for key in ("class/label", "height", "width")
    }
    texts = {f"image/{key}": tf.io.FixedLenFeature([], tf.string) for key in ("encoded", "format")}
    parsed = tf.io.parse_example(list(tf.data.TFRecordDataset(dataset.data_sources)), integer_features | texts)
    assert parsed["image/class/label"].numpy().tolist() == dataset.labels.tolist()
    assert [parsed[f"image/{key}"][0] for key in ("format", "height", "width")] == [b"png", 8, 8]
    assert parsed["image/encoded"][0] == (photos / dataset.list_filenames()[0]).read_bytes()
    assert (output_directory / "labels.txt").read_text() == "0:cat\n1:dog\n"


def test_the_seed_decides_the_split(photos, tmp_path):
    runs = [run_convert(photos, tmp_path / name, seed=seed) for name, seed in (("a", 1), ("b", 1), ("c", 2))]
    first, repeated, other = (open_split(run, "validation").list_filenames() for run in runs)
    assert first == repeated
    assert set(first) != set(other)


def test_a_class_missing_from_a_split_shifts_no_id(tmp_path, output_directory):
    make_image_directories(tmp_path / "in", {"Train/a": 2, "Train/b": 2, "Train/c": 2, "val/c": 1, "test/b": 1})
    run_convert(tmp_path / "in", output_directory)
    assert list_split_names(None, str(output_directory)) == ("train", "validation", "test")
    assert [open_split(output_directory, split).labels.tolist() for split in ("validation", "test")] == [[2], [1]]


def test_a_class_may_be_called_train(tmp_path):
    make_image_directories(tmp_path, {"bus": 2, "train": 2})
    assert open_split(tmp_path).class_names == ["bus", "train"]


def test_two_unicode_forms_of_a_name_are_one_class(tmp_path):
    make_image_directories(tmp_path, {"train/café": 2, "train/thé": 2, unicodedata.normalize("NFD", "test/café"): 1})
    assert open_split(tmp_path).class_names == ["café", "thé"]


def test_mixed_sizes_and_channels(tmp_path):
    write_file(tmp_path / "a" / "gray.png", encode_image(make_noise(0, (5, 6, 1))))
    write_file(tmp_path / "b" / "color.BMP", encode_image(make_noise(1), "BMP"))
    dataset = open_split(tmp_path)
    assert (dataset.num_samples, dataset.channels, dataset.image_size) == (2, 3, None)


def test_corrupt_files_are_named_counted_and_skipped(photos, output_directory, capsys):
    write_file(photos / "cat" / "cut.jpg", encode_image(make_noise(0, (64, 64, 3)), "JPEG")[:1500])
    write_file(photos / "dog" / "scan.dcm", bytes(128) + b"DICM")
    write_file(photos / "dog" / ".DS_Store", b"stray")
    assert open_split(run_convert(photos, output_directory, fraction=0)).num_samples == 30
    assert "skipped as unreadable: 2 " in capsys.readouterr().err
    cut, scan = (output_directory / "skipped.txt").read_text().splitlines()
    assert "cat/cut.jpg: corrupt" in cut
    assert "dog/scan.dcm: DICOM" in scan


def test_identical_images_across_splits_are_reported(tmp_path, output_directory, capsys):
    source = tmp_path / "in"
    make_image_directories(source, {"train/a": 2, "train/b": 2})
    write_file(source / "test" / "a" / "copy.bmp", encode_image(make_noise(1), "BMP"))
    run_convert(source, output_directory, fraction=0)
    line = "test/a/copy.bmp (test) is identical to train/a/1.png (train)\n"
    assert (output_directory / "duplicates.txt").read_text() == line
    assert line in capsys.readouterr().err


def test_a_directory_opens_directly_and_is_converted_again_only_when_it_changes(photos, capsys):
    assert count_pooled_examples(photos) == 30
    capsys.readouterr()
    open_split(photos)
    assert not capsys.readouterr().err
    write_file(photos / "eel" / "new.png", encode_image(make_noise(99)))
    assert open_split(photos).class_names == ["cat", "dog", "eel"]
    assert sorted(os.listdir(photos)) == ["cat", "dog", "eel"]


def test_the_result_describes_the_data_set_on_every_call(tmp_path, output_directory):
    source = tmp_path / "in"
    make_image_directories(source, {"train/a": 3, "train/b": 2, "test/b": 1})
    write_file(source / "test" / "a" / "copy.bmp", encode_image(make_noise(1), "BMP"))
    write_file(source / "train" / "b" / "empty.png", b"")
    options = ConvertOptions(dataset_dir=str(output_directory), source=str(source), validation_fraction=0)
    result = convert_dataset(options)
    assert (result.dataset_dir, result.class_names) == (str(output_directory), ["a", "b"])
    assert result.split_counts == {"train": 5, "test": 2}
    assert [line.partition(": ")[0] for line in result.skipped_files] == ["train/b/empty.png"]
    assert result.duplicates == ["test/a/copy.bmp (test) is identical to train/a/1.png (train)"]
    other = convert_dataset(dataclasses.replace(options, dataset_dir=str(tmp_path / "other"), validation_fraction=0.4))
    assert (list(other.split_counts), sum(other.split_counts.values())) == (["train", "validation", "test"], 7)
    assert convert_dataset(options) == result
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.dataset_dir = ""


def test_converting_again_overwrites_nothing(photos, output_directory, capsys):
    run_convert(photos, output_directory)
    run_convert(photos, output_directory)
    assert "nothing to do" in capsys.readouterr().err
    with pytest.raises(UserError, match="other files or with other options"):
        run_convert(photos, output_directory, seed=1)
    (output_directory / "dataset.json").unlink()
    with pytest.raises(UserError, match="would be overwritten"):
        run_convert(photos, output_directory)


def test_a_conversion_interrupted_while_writing_is_rejected_and_can_be_rerun(photos, output_directory, monkeypatch):
    def interrupt_at_validation(directory, name, split, *rest, write_split=writer.write_split):
        if split == "validation":
            raise KeyboardInterrupt
        return write_split(directory, name, split, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "write_split", interrupt_at_validation)
        run_convert(photos, output_directory)
    assert not list(output_directory.glob("*.tfrecord"))
    with pytest.raises(UserError, match="has not finished"):
        open_split(output_directory)
    assert count_pooled_examples(run_convert(photos, output_directory)) == 30


def test_a_conversion_interrupted_while_moving_files_is_rejected_and_can_be_rerun(photos, output_directory):
    run_convert(photos, output_directory, "flowers")
    (output_directory / ".converting").mkdir()
    for name in ("dataset.json", "flowers_train_00003-of-00005.tfrecord"):
        (output_directory / name).rename(output_directory / ".converting" / name)
    with pytest.raises(UserError, match="has not finished"):
        open_split(output_directory, name="flowers")
    assert count_pooled_examples(run_convert(photos, output_directory, "flowers")) == 30


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ({}, {}, "does not exist"),
        ({"only": 2}, {}, "at least two class directories"),
        ({"train/a": 1, "train/b": 1, "other/a": 1}, {}, "could be a split or a class"),
        ({"train/a": 1, "val/b": 1}, {"fraction": 0.2}, "has a validation split already"),
        ({"a": 1, "b": 1}, {"fraction": 1}, "at most 0.99"),
        ({"a": 1, "b": 1}, {"group_column": "patient"}, "--group_column applies only to a table"),
    ],
)
def test_bad_input(tmp_path, output_directory, counts, options, message):
    make_image_directories(tmp_path / "in", counts)
    with pytest.raises(UserError, match=message):
        run_convert(tmp_path / "in", output_directory, **options)


def test_deleting_or_relabeling_an_image_moves_no_other_image(tmp_path):
    make_image_directories(tmp_path / "in", {"a": 100, "b": 100})
    before = {pathlib.Path(name).parts[-2:] for name in open_split(tmp_path / "in", "validation").list_filenames()}
    (tmp_path / "in/a/0.png").unlink()
    (tmp_path / "in/a/1.png").rename(tmp_path / "in/b/relabeled.png")
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    after = {pathlib.Path(name).parts[-2:] for name in open_split(moved, "validation").list_filenames()}
    assert len(before) > 10
    assert before ^ after <= {("a", "0.png"), ("a", "1.png"), ("b", "relabeled.png")}


@pytest.mark.parametrize("relative_path", [".", "records", "cat/records"])
def test_the_output_cannot_be_inside_the_source(photos, relative_path):
    before = sorted(photos.rglob("*"))
    with pytest.raises(UserError, match="the input .*photos; choose another output path"):
        run_convert(photos, photos / relative_path)
    assert sorted(photos.rglob("*")) == before


def test_converted_data_contains_no_absolute_path(photos, output_directory, tmp_path):
    write_file(photos / "cat" / "empty.png", b"")
    table = write_file(tmp_path / "lists/all.csv", f"path,label\n{photos}/cat/0.png,a\n{photos}/dog/0.png,b\n".encode())
    for directory in (run_convert(photos, output_directory), run_convert(table, tmp_path / "from_csv")):
        assert not any(os.fsencode(tmp_path.name) in path.read_bytes() for path in directory.iterdir())
        assert {name.split("/")[0] for name in open_split(directory).index.list_filenames()} == {"cat", "dog"}


def test_a_replacement_of_equal_size_and_mtime_is_detected(tmp_path, output_directory):
    source = tmp_path / "in"
    paths = [write_file(source / name / "0.bmp", encode_image(make_noise(ord(name)), "BMP")) for name in "ab"]
    before = open_split(source).fingerprint
    run_convert(source, output_directory)
    replace_keeping_size_and_mtime(paths[0], paths[0].read_bytes())
    run_convert(source, output_directory)
    replace_keeping_size_and_mtime(paths[0], encode_image(make_noise(0), "BMP"))
    assert open_split(source).fingerprint != before
    with pytest.raises(UserError, match="converted from other files"):
        run_convert(source, output_directory)


def test_high_bit_depth_images_share_one_intensity_scale(tmp_path):
    for index, maximum in enumerate((1000, 1030, 4096)):
        samples = np.full((8, 8), 900, np.uint16)
        samples[0, 0] = maximum
        write_file(tmp_path / f"gray{index}" / "0.png", encode_image(samples))
        write_file(tmp_path / f"color{index}" / "0.png", tf.io.encode_png(np.dstack([samples] * 3)).numpy())
    assert {int(value) for image in decode_images(open_split(tmp_path)) for value in image[4, 4]} == {14}


def test_one_outlier_does_not_silently_remove_the_contrast_of_high_bit_depth_images(tmp_path):
    for index, maximum in enumerate((1000, 1001, 65535)):
        write_file(
            tmp_path / str(index) / "0.png", encode_image(np.linspace(0, maximum, 64, dtype=np.uint16).reshape(8, 8))
        )
    with pytest.raises(UserError, match="0/0.png would be almost constant.* --intensity_window=0,1001"):
        open_split(tmp_path)
