import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.data import factory
from densenet_slim.data.settings import DatasetOptions
from densenet_slim.training.inputs import input_pipeline
from densenet_slim.training.inputs.examples import JoinedSplits
from tests.helpers.data import encode_image, make_noise, make_slim_example, run_convert, write_records
from tests.helpers.training import create_plan, make_images


def read_batches(plan, count, first=0, batch=10, workers=1, worker=0, seed=0):
    pipeline = input_pipeline.InputPipeline(
        plan.train, plan.card.transform, plan.augmentation, plan.card.transform.size, batch, seed
    )
    actual = pipeline.create_dataset(first, tf.distribute.InputContext(workers, worker, workers)).take(count)
    return [
        (batch["indices"].numpy(), pipeline.augment_batch(batch)[0].numpy(), batch["labels"].numpy())
        for batch in actual
    ]


@pytest.fixture(scope="module", params=["cached", "decoded"])
def plan(request, color_records, tmp_path_factory):
    if request.param == "cached":
        return create_plan(color_records)
    root = tmp_path_factory.mktemp("varied")
    return create_plan(
        run_convert(make_images(root / "images", side=None), root / "records", fraction=0), rand_augment=2.0
    )


@pytest.mark.slow
def test_workers_shard_each_epoch_exactly(plan):
    global_batches = read_batches(plan, 10)
    worker_batches = [read_batches(plan, 10, workers=2, worker=worker) for worker in (0, 1)]
    for step, batch in enumerate(global_batches):
        for part in range(3):
            np.testing.assert_allclose(
                np.concatenate([half[step][part] for half in worker_batches]), batch[part], atol=1e-5
            )
    first, second = np.concatenate([indices for indices, _, _ in global_batches])[:96].reshape(2, 48)
    assert sorted(first) == sorted(second) == list(range(48)) and list(first) != list(second)
    assert (read_batches(plan, 1, seed=1)[0][0] != global_batches[0][0]).any()


def test_labels_go_with_their_images(plan):
    plan = dataclasses.replace(plan, augmentation=dataclasses.replace(plan.augmentation, rand_augment=0))
    for _, images, labels in read_batches(plan, 3):
        color = (images * plan.card.transform.std + plan.card.transform.mean).mean((1, 2)).argmax(1)
        assert (color == labels).all()


@pytest.mark.slow
def test_a_later_start_gives_the_same_batches_without_the_earlier_ones(plan):
    np.testing.assert_equal(read_batches(plan, 3, first=7), read_batches(plan, 10)[7:])
    assert len(read_batches(plan, 1, first=10**12)) == 1


def write_slim_records(directory, name, splits, side=8):
    for split, seeds in splits.items():
        examples = [
            make_slim_example(encode_image(make_noise(seed, (side, side, 3))), seed % 10, size=(side, side))
            for seed in seeds
        ]
        write_records(directory / f"{name}_{split}.tfrecord", examples)
    return directory


@pytest.mark.parametrize(("name", "flips"), [("svhn", False), ("mnist", False), ("cifar10", True)])
@pytest.mark.parametrize("recipe", ["fast", "slim"])
def test_digits_are_never_flipped(tmp_path, monkeypatch, name, flips, recipe):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    data = write_slim_records(tmp_path, name, {"train": range(20)})
    assert create_plan(data, dataset_name=name, recipe=recipe, flip=True).augmentation.flip == flips
    assert not create_plan(data, dataset_name=name, recipe=recipe, flip=False).augmentation.flip


def test_joined_splits_are_indexed_consecutively(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    records = JoinedSplits(
        factory.open_reader(
            DatasetOptions(
                dataset_name="svhn",
                dataset_dir=write_slim_records(tmp_path, "svhn", {"train": range(3), "extra": range(3, 8)}),
            )
        ),
        "train+extra",
    )
    order = np.array([5, 0, 7, 3, 2])
    actual = [tf.io.decode_png(png) for png in records.read_encoded(tf.data.Dataset.from_tensor_slices(order))]
    np.testing.assert_array_equal(actual, [make_noise(seed) for seed in order])
    np.testing.assert_array_equal(records.pixels.result(), [make_noise(seed) for seed in range(8)])


def test_validation_is_held_out_of_training_and_never_the_test_split(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    data = write_slim_records(tmp_path, "cifar10", {"train": range(100), "test": range(100, 120)})
    plan = create_plan(data, dataset_name="cifar10", validation_fraction=None)
    assert plan.validation.records is plan.train.records and 10 <= len(plan.validation) <= 20
    assert sorted([*plan.train.indices, *plan.validation.indices]) == list(range(100))
    assert create_plan(data, dataset_name="cifar10", validation_fraction=None, recipe="slim").validation is None


def test_no_pipeline_starts_the_autotuner_that_is_slow_to_stop(plan):
    pipeline = input_pipeline.InputPipeline(
        plan.train, plan.card.transform, plan.augmentation, plan.card.transform.size, 8, 0
    )
    split = plan.train.records.first_split
    sources = split.all_encoded(), split.read_encoded(tf.data.Dataset.range(1))
    for dataset in (pipeline.create_dataset(0, tf.distribute.InputContext()), *(source.batch(2) for source in sources)):
        assert dataset.options().autotune.enabled is False
