"""The splitter, the identity of examples, and the splits of release 0.2.0."""

import pathlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from densenet_slim import tasks
from densenet_slim.data import factory, identity, splitting
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.settings import DataSettings
from densenet_slim.utils.errors import UserError
from tests.helpers.data import (
    encode_image,
    list_split_names,
    make_image_directories,
    make_noise,
    make_slim_example,
    open_split,
    private_cache,  # noqa: F401
    run_convert,
    write_file,
    write_records,
)

seeded = settings(derandomize=True, deadline=None, database=None)


def select_validation(labels, *arguments):
    return splitting.select_validation(tasks.create_task([], "multi" if labels.ndim == 2 else None), labels, *arguments)


def make_hashes(seed, count):
    return np.random.default_rng(seed).integers(1, 2**64, count, np.uint64)


@seeded
@given(
    rows=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40), st.integers(0, 8)), min_size=1),
    fraction=st.floats(0.01, 0.99),
    multi_label=st.booleans(),
)
def test_no_group_or_repeated_image_spans_the_split(rows, fraction, multi_label):
    class_ids, contents, groups = np.array(rows, np.uint64).T
    labels = (class_ids[:, None] == [1, 2, 3]).astype(np.int8) if multi_label else class_ids.astype(int)
    mask = select_validation(labels, contents, groups, fraction)
    assert not mask.all()
    assert set(class_ids[~mask]) >= set(class_ids) - ({0} if multi_label else set())
    for keys in (contents, groups):
        assert set(keys[mask]) & set(keys[~mask]) <= {0}
    reversed_mask = select_validation(labels[::-1], contents[::-1], groups[::-1], fraction)
    np.testing.assert_array_equal(reversed_mask[::-1], mask)


@seeded
@given(counts=st.lists(st.integers(1, 200), min_size=2, max_size=8), fraction=st.floats(0.01, 0.99))
def test_every_class_with_two_images_is_in_both_splits(counts, fraction):
    labels = np.repeat(np.arange(len(counts)), counts)
    mask = select_validation(labels, make_hashes(0, len(labels)), np.zeros(len(labels), np.uint64), fraction)
    for count, validation_count in zip(counts, np.bincount(labels[mask], minlength=len(counts)), strict=True):
        assert min(count - 1, 1) <= validation_count < count
        assert abs(validation_count - fraction * count) <= 1 + 4 * np.sqrt(count * fraction * (1 - fraction))


@pytest.mark.parametrize("seed", range(20))
def test_membership_survives_random_edits(seed):
    rng = np.random.default_rng(seed)
    contents = make_hashes(seed, 2000)
    groups = np.where(rng.random(2000) < 0.5, rng.choice(make_hashes(seed + 100, 300), 2000), 0)

    def select_after_edits():
        rows = rng.choice(2000, 1500)  # Adds, deletes, duplicates and reorders examples.
        return rows, select_validation(rng.integers(0, 3, 1500), contents[rows], groups[rows], 0.2)

    (first_rows, first_mask), (second_rows, second_mask) = select_after_edits(), select_after_edits()
    train, validation = first_rows[~first_mask], second_rows[second_mask]
    assert 0.12 < second_mask.mean() < 0.28
    assert not set(train) & set(validation)
    assert set(groups[train]) & set(groups[validation]) == {0}


@pytest.mark.parametrize("seed", range(8))
def test_the_training_set_identifies_its_examples_after_random_edits_to_a_csv(tmp_path, seed):
    rng = np.random.default_rng(seed)
    patients = [str(patient or "") for patient in rng.integers(0, 30, 40) * rng.integers(0, 2, 40)]

    def open_random_version(directory):
        """Returns the image ids and the data set of each split. Each version has other rows, names and labels."""
        image_ids, lines = rng.choice(40, 30), ["path,label,patient"]
        for row, image_id in enumerate(image_ids):
            write_file(directory / f"{row}.png", encode_image(make_noise(image_id), rng.choice(["PNG", "BMP"])))
            lines.append(f"{row}.png,{rng.choice(3, p=[0.6, 0.3, 0.1])},{patients[image_id]}")
        table = write_file(directory / "labels.csv", "\n".join(lines).encode())
        datasets = [open_split(table, split) for split in ("train", "validation")]
        rows = [[int(pathlib.Path(name).stem) for name in dataset.list_filenames()] for dataset in datasets]
        assert sorted(rows[0] + rows[1]) == list(range(30))
        return [(image_ids[split_rows], dataset) for split_rows, dataset in zip(rows, datasets, strict=True)]

    (train_ids, train), (_, validation) = open_random_version(tmp_path / "first")
    trained = IdentitySet.from_hashes(train.content_hashes, train.group_hashes)
    assert not trained.contains(validation.content_hashes, validation.group_hashes).any()
    trained_patients = {patients[image_id] for image_id in train_ids} - {""}
    for image_ids, dataset in open_random_version(tmp_path / "second"):
        expected = [image_id in train_ids or patients[image_id] in trained_patients for image_id in image_ids]
        assert trained.contains(dataset.content_hashes, dataset.group_hashes).tolist() == expected


def test_the_split_of_given_pixels_never_changes():
    hashes = np.array([identity.hash_pixels(np.full((2, 2, 1), value, np.uint8)) for value in range(40)], np.uint64)
    mask = select_validation(np.zeros(40, int), hashes, np.zeros(40, np.uint64), 0.2)
    assert np.flatnonzero(mask).tolist() == [1, 2, 4, 8, 11, 14, 15, 23, 25, 29, 37, 39]
    assert identity.hash_group("17") == 1744556064185393188


def test_equal_pixels_have_equal_hashes_in_every_kind_of_data(tmp_path):
    stored = open_split(pathlib.Path(__file__).parents[1] / "fixtures/records-v1/classes")
    pixels = [np.full((32, 32, 3), 40 * index, np.uint8) for index in range(4)]
    for index, image in enumerate(pixels):
        write_file(tmp_path / "in" / str(index) / "0.bmp", encode_image(image[..., :1], "BMP"))
    (tmp_path / "slim").mkdir()
    write_records(tmp_path / "slim/cifar10_train.tfrecord", [make_slim_example(encode_image(p), 0) for p in pixels])
    datasets = [stored, open_split(tmp_path / "in"), open_split(tmp_path / "slim", name="cifar10")]
    assert len(set(stored.content_hashes)) == 4
    assert all(set(dataset.content_hashes) == set(stored.content_hashes) for dataset in datasets)
    origins = [(dataset.split_origin, dataset.is_unsplit) for dataset in datasets]
    assert origins == [("user", False), ("carved", True), ("official", False)]


def test_a_split_that_the_user_made_is_not_resplit(tmp_path):
    make_image_directories(tmp_path, {"train/a": 3, "train/b": 3, "test/a": 1})
    datasets = [open_split(tmp_path, split) for split in ("train", "validation", "test")]
    assert [dataset.split_origin for dataset in datasets] == ["carved", "carved", "user"]
    assert not datasets[0].is_unsplit
    assert str(tmp_path) in datasets[0].input_paths


def write_patient_table(directory, first_seed, count=6):
    for row in range(count):
        write_file(directory / f"{row}.png", encode_image(make_noise(first_seed + row)))
    rows = "".join(f"{row}.png,{row % 2},secret{row // 2}\n" for row in range(count))
    return write_file(directory / "labels.csv", f"path,label,patient\n{rows}".encode())


def test_records_keep_hashed_groups(tmp_path):
    converted = run_convert(write_patient_table(tmp_path / "in", 0), tmp_path / "out", fraction=0)
    before = open_split(converted)
    assert not any(b"secret" in path.read_bytes() for path in converted.iterdir())
    (converted / "train.index.npz").unlink()
    after = open_split(converted)
    assert len(set(after.group_hashes)) == 3
    np.testing.assert_array_equal(after.group_hashes, before.group_hashes)
    np.testing.assert_array_equal(after.content_hashes, before.content_hashes)


def test_equal_group_ids_match_unless_they_have_another_namespace(tmp_path):
    def read_hashes(directory, first_seed, **csv):
        table = write_patient_table(directory, first_seed)
        dataset = open_split(run_convert(table, directory / "out", fraction=0, **csv))
        return dataset.content_hashes, dataset.group_hashes

    own, ambiguous = read_hashes(tmp_path / "a", 0), read_hashes(tmp_path / "b", 100)
    trained = IdentitySet.from_hashes(*own)
    assert trained.describe_group_collisions(*own) is None
    assert trained.contains(*ambiguous).all()
    assert "--group_namespace" in trained.describe_group_collisions(*ambiguous)
    assert not trained.contains(*read_hashes(tmp_path / "c", 100, group_namespace="other")).any()


def test_a_set_of_imagenets_size_is_compact_and_exact():
    contents, groups, unseen = (make_hashes(seed, 1_300_000) for seed in range(3))
    halves = [IdentitySet.from_hashes(contents[part], groups[part]) for part in (slice(700_000), slice(600_000, None))]
    data = halves[0].union(halves[1]).to_bytes()
    assert len(data) <= 16_000_000
    loaded, unseen, no_groups = IdentitySet.from_bytes(data, "set"), unseen[:50_000], np.zeros(50_000, np.uint64)
    assert loaded.contains(contents[::26], no_groups).all()
    assert loaded.contains(unseen, groups[::26]).all()
    assert not loaded.contains(unseen, no_groups).any()
    assert not IdentitySet.from_bytes(IdentitySet().to_bytes(), "set").contains(unseen, no_groups).any()
    with pytest.raises(UserError, match="set is corrupt"):
        IdentitySet.from_bytes(data[:-6], "set")


def test_get_dataset_takes_the_converters_options(tmp_path):
    make_image_directories(tmp_path, {"a": 1, "b": 1})
    table = str(write_file(tmp_path / "labels.csv", b"path,edema,mass\na/0.png,1,\nb/0.png,,1\n"))
    options = DataSettings(blank_labels="negative")
    assert sorted(factory.get_dataset(None, "train", table, options=options).labels.tolist()) == [[0, 1], [1, 0]]
    with pytest.raises(UserError, match="--blank_labels applies only to a table"):
        list_split_names(None, str(tmp_path), options)
