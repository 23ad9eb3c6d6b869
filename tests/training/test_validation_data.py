"""Validation never scores what the weights were trained on, and its metrics have eval's definitions."""

import dataclasses
import shutil

import numpy as np
import pytest
import tensorflow as tf

import densenet_slim
from densenet_slim.checkpoints import storage, training_set
from densenet_slim.data import factory
from densenet_slim.data.settings import DatasetOptions
from densenet_slim.training import trainer
from densenet_slim.training.distribution import Cluster
from densenet_slim.utils.errors import UserError
from tests.helpers.data import (
    encode_image,
    make_noise,
    make_slim_example,
    run_convert,
    write_file,
    write_records,
)
from tests.helpers.data import private_cache as private_cache
from tests.helpers.training import (
    ROOT,
    TINY,
    create_plan,
    make_images,
    read_card,
    read_metrics,
    run_training,
)

PATIENT_COUNT, IMAGES_PER_PATIENT, CLASS_COUNT = 60, 5, 10
ROUTES = ["csv", "csv_fraction", "records", "records_fraction", "train_only_records", "split_column", "fine_tuning"]


@pytest.fixture(scope="module")
def patients_dir(tmp_path_factory):
    """Each patient has near-identical images of an arbitrary class. split.csv validates on 20 of them."""
    directory, generator = tmp_path_factory.mktemp("patients"), np.random.default_rng(0)
    rows, split_rows = ["path,patient_id,label"], ["path,patient_id,label,split"]
    for patient, label in enumerate(generator.permutation(PATIENT_COUNT) % CLASS_COUNT):
        pattern = make_noise(patient, (2, 2, 3)).repeat(4, 0).repeat(4, 1) * 0.9
        for index in range(IMAGES_PER_PATIENT):
            pixels = (pattern + generator.integers(0, 4, pattern.shape)).astype(np.uint8)
            write_file(directory / f"{patient}_{index}.png", encode_image(pixels))
            rows.append(f"{patient}_{index}.png,p{patient},c{label}")
            is_validation = patient < 20
            split_rows.append(f"{rows[-1]},{'validation' if is_validation else 'train'}")
    (directory / "labels.csv").write_text("\n".join(rows))
    (directory / "split.csv").write_text("\n".join(split_rows))
    return directory


def prepare_route(route, patients_dir, directory, **settings):
    """Returns --dataset_dir and the flags of one way to obtain a validation set."""
    data = patients_dir / ("split.csv" if route == "split_column" else "labels.csv")
    if "records" in route:
        data = run_convert(data, directory / "records", fraction=0 if route == "train_only_records" else None)
    flags = {"validation_fraction": 0.3 if route.endswith("fraction") else None}
    if route == "fine_tuning":
        run_training(data, directory / "base", validation_fraction=None, **settings)
        flags = {"validation_fraction": 0.6, "checkpoint_path": str(directory / "base"), "recipe": "fast"}
    return data, flags


def list_patients(examples):
    filenames = np.concatenate([part.list_filenames() for part in examples.records.parts])
    return {filename.split("_")[0] for filename in filenames[examples.indices]}


@pytest.mark.parametrize("route", ROUTES[:-1])
def test_no_patient_is_in_both_training_and_validation(route, patients_dir, tmp_path):
    data, flags = prepare_route(route, patients_dir, tmp_path)
    plan = create_plan(data, **flags)
    assert len(plan.validation) and not list_patients(plan.train) & list_patients(plan.validation)
    if route != "split_column":
        assert len(plan.train) + len(plan.validation) == PATIENT_COUNT * IMAGES_PER_PATIENT


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_validation_accuracy_on_arbitrary_labels_stays_at_chance(route, patients_dir, tmp_path):
    settings = {"model_name": "densenet_bc_10_8", "batch_size": 32, "max_number_of_steps": 120, "augment": False}
    settings |= {"validate_every_epochs": 100}
    data, flags = prepare_route(route, patients_dir, tmp_path, **settings)
    run_training(data, tmp_path / "run", **flags, **settings)
    last_row = read_metrics(tmp_path / "run")[-1]
    print(route, last_row["loss"], last_row["validation_accuracy"])
    assert last_row["loss"] < 1  # the patients are memorized; an uninformed loss is 2.3
    assert last_row["validation_accuracy"] <= 0.4  # 0.1 is chance; 5 or more of 10 patients has p = 0.002


@pytest.mark.parametrize("fraction", [0, 0.2])
def test_every_image_of_a_directory_is_used(tmp_path, fraction):
    plan = create_plan(make_images(tmp_path, (50, 50), side=8), validation_fraction=fraction)
    assert len(plan.train) + len(plan.validation or ()) == 100 and bool(plan.validation) == bool(fraction)


def test_an_image_in_both_of_the_users_splits_is_not_validated_on(tmp_path):
    make_images(tmp_path / "train", (4, 4))
    make_images(tmp_path / "val", (3, 3), seed=1)
    shutil.copy(tmp_path / "train/class0/0.PNG", tmp_path / "val/class0/copy.PNG")
    plan = create_plan(tmp_path, validation_fraction=None)
    assert (len(plan.train), len(plan.validation)) == (8, 6)


@pytest.mark.slow
def test_the_training_set_is_stored_and_inherited(tmp_path):
    first, second = make_images(tmp_path / "first", seed=1), make_images(tmp_path / "second", seed=2)
    run_training(first, tmp_path / "base", max_number_of_steps=1, validation_fraction=None)
    best = shutil.move(tmp_path / "base/best", tmp_path / "best")
    run_training(second, tmp_path / "run", max_number_of_steps=1, checkpoint_path=str(best))
    stored = training_set.read_training_set(prefix := str(tmp_path / "run/model.ckpt-1"), storage.read_card(prefix))
    for directory, split, expected in ((first, "train", True), (first, "validation", False), (second, "train", True)):
        dataset = factory.get_dataset(None, split, str(directory))
        assert (stored.contains(dataset.content_hashes, dataset.group_hashes) == expected).all()

    next((first / "class0").iterdir()).unlink()
    plan = trainer.create_loop(
        dataclasses.replace(create_plan(first, validation_fraction=0.5).options, checkpoint_path=str(best)),
        Cluster(),
        str(tmp_path / "unused"),
    ).plan
    hashes = plan.validation.records.content_hashes[plan.validation.indices]
    assert len(hashes) and not stored.contains(hashes, 0 * hashes).any()

    next(best.glob("training-set-*")).unlink()
    with pytest.raises(UserError, match="training-set-.* is missing"):
        training_set.read_training_set(prefix := str(best / "model.ckpt-1"), storage.read_card(prefix))


def test_a_version_1_training_set_is_reconstructed(color_records):
    fixture = ROOT / "tests/fixtures/main-job-v1"
    card = storage.read_card(str(fixture / "run/model.ckpt-9"))
    stored = training_set.read_training_set("run", card, DatasetOptions(dataset_dir=fixture / "records"))
    for split in ("train", "validation"):
        dataset = factory.get_dataset(None, split, str(fixture / "records"))
        assert (stored.contains(dataset.content_hashes, dataset.group_hashes) == (split == "train")).all()
    assert training_set.read_training_set("run", card, DatasetOptions(dataset_dir=color_records)) is None


def write_multi_label_csv(directory, format_cells):
    lines = ["path,a,b"]
    for index in range(40):
        write_file(directory / f"{index}.png", encode_image(make_noise(index)))
        lines.append(f"{index}.png,{format_cells(index)}")
    write_file(directory / "labels.csv", "\n".join(lines).encode())
    return directory / "labels.csv"


@pytest.mark.slow
def test_train_takes_the_converters_flags(tmp_path):
    data = write_multi_label_csv(tmp_path, lambda index: f"{index % 2},{1 if index % 3 else ''}")
    flags = {"dataset_dir": data, "train_dir": tmp_path / "run", "model_name": TINY, "max_number_of_steps": 1}
    with pytest.raises(UserError, match="--blank_labels"):
        densenet_slim.train_model(**flags)
    assert densenet_slim.train_model(**flags, blank_labels="negative").step == 1


@pytest.mark.slow
def test_the_loss_is_the_mean_over_unmasked_labels(color_records, tmp_path):
    """The classifier is reinitialized to zero and stays there, so every label's loss is log 2."""
    data = write_multi_label_csv(tmp_path, lambda index: f"{index % 2},{'' if index % 4 else index // 4 % 2}")
    run_training(color_records, tmp_path / "base", max_number_of_steps=1)
    flags = {"checkpoint_path": str(tmp_path / "base"), "recipe": "finetune", "learning_rate": 0, "num_epochs": 1}
    run_training(data, tmp_path / "run", validation_fraction=None, batch_size=1, log_every_n_steps=100, **flags)
    (row,) = read_metrics(tmp_path / "run")
    assert (row["loss"], row["validation_loss"]) == pytest.approx((np.log(2), np.log(2)), 1e-5)


@pytest.mark.slow
def test_progressive_resizing_validates_at_the_training_size(tmp_path):
    """The classes differ in the period of their stripes, which a change of scale confuses."""
    generator = np.random.default_rng(0)
    for index in range(120):
        period = (8, 16)[index % 2]
        stripes = 128 + 80 * np.sin(2 * np.pi * (np.arange(32) / period + generator.random()))
        pixels = (stripes[:, None, None] + generator.normal(0, 4, (32, 32, 3))).astype(np.uint8)
        write_file(tmp_path / "images" / str(period) / f"{index}.png", encode_image(pixels))
    flags = {"num_epochs": 30, "max_number_of_steps": 100, "validation_fraction": 0.25, "flip": False}
    run_training(tmp_path / "images", tmp_path / "run", **flags)
    last_row = read_metrics(tmp_path / "run")[-1]
    assert last_row["validation_accuracy"] > 0.9 and last_row["image_size"] == 16
    assert not (tmp_path / "run/best").exists()


def test_a_corrupt_image_in_slims_records_is_named(tmp_path):
    images = [encode_image(make_noise(index, (32, 32, 3))) for index in range(12)]
    images[7] = images[7][:200]
    examples = [make_slim_example(image, index % 10, size=(32, 32)) for index, image in enumerate(images)]
    write_records(tmp_path / "cifar10_train.tfrecord", examples)
    with pytest.raises(UserError, match="cifar10_train.tfrecord, record 7"):
        run_training(tmp_path, tmp_path / "run", dataset_name="cifar10", max_number_of_steps=2)


@pytest.mark.slow
def test_the_intensity_range_is_in_the_card_and_is_inherited(color_records, tmp_path):
    for index in range(12):
        pixels = make_noise(index, (8, 8, 1)).astype(np.uint16) * 4
        write_file(tmp_path / "images" / "ab"[index % 2] / f"{index}.png", tf.io.encode_png(pixels).numpy())
    for last_step in (1, 2):
        run_training(tmp_path / "images", tmp_path / "base", num_epochs=2, max_number_of_steps=last_step)
    run_training(color_records, tmp_path / "run", checkpoint_path=str(tmp_path / "base"), max_number_of_steps=1)
    expected = factory.get_dataset(None, "train", str(tmp_path / "images")).intensity_range
    assert expected and read_card(tmp_path / "base").intensity_range == expected
    assert read_card(tmp_path / "run").intensity_range == expected
