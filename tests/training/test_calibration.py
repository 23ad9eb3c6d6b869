"""The temperature and thresholds in a run's model cards, and its non-square and padded inputs."""

import dataclasses
import shutil

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.checkpoints import loading, storage
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.evaluation.examples import decode_images
from densenet_slim.inference.options import PredictOptions
from densenet_slim.inference.predictor import open_predictor
from densenet_slim.nets.specs import DENSENET121
from densenet_slim.tasks.scoring import fitting
from densenet_slim.tasks.single_label import SingleLabelTask
from densenet_slim.training import memory, trainer
from densenet_slim.training.distribution import Cluster
from densenet_slim.training.inputs import example_selection, input_pipeline
from densenet_slim.training.optimization import schedules
from densenet_slim.utils.errors import UserError
from tests.helpers.data import encode_image, run_convert, write_file
from tests.helpers.training import create_plan, make_images, make_options, read_card, read_metrics, run_training

SETTINGS = {"validation_fraction": 0.5, "target_sensitivity": 0.9, "positive_class": "class0", "geometry": "pad"}
SETTINGS |= {"max_number_of_steps": 12, "moving_average_decay": 0.5, "train_image_size": (16, 24)}


@pytest.fixture(scope="module")
def two_class_records(tmp_path_factory):
    root = tmp_path_factory.mktemp("two_classes")
    return run_convert(make_images(root / "images", (40, 40)), root / "records", fraction=0)


@pytest.fixture(scope="module")
def train_dir(two_class_records, tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibrated")
    run_training(two_class_records, directory, save_interval_secs=1e-6, max_checkpoints=20, **SETTINGS)
    return directory


@pytest.mark.slow
def test_a_card_is_fitted_to_the_weights_of_its_checkpoint(two_class_records, train_dir):
    validation = create_plan(two_class_records, **SETTINGS).validation
    labels = validation.labels[validation.indices]
    validated_steps = [row["step"] for row in read_metrics(train_dir) if "validation_loss" in row]
    cards = {step: storage.read_card(f"{train_dir}/model.ckpt-{step}") for step in range(1, 13)}
    assert [
        step for step, card in cards.items() if card.task.temperature != 1 or card.task.thresholds
    ] == validated_steps
    for path in (train_dir, train_dir / "best", train_dir / f"model.ckpt-{validated_steps[0]}"):
        predictor = open_predictor(PredictOptions(path))
        card = predictor.card
        pixels = decode_images(validation.records.first_split, validation.indices, card.transform)
        logits = predictor.compute_logits(pixels)
        assert card.task.temperature == pytest.approx(fitting.fit_temperature(logits, labels), rel=1e-3)
        assert (card.task.decide_classes(logits)[labels == 0] == 0).mean() >= 0.9
        assert card.task.positive_class == 0
        assert len(card.task.cross_fitted_thresholds) == fitting.CROSS_FIT_PARTS
    with pytest.raises(UserError, match="lacks the run's operating point"):
        loading.load_checkpoint(train_dir, LoadOptions(moving_average_decay=0))
    raw_card = loading.load_weights(str(train_dir), LoadOptions(moving_average_decay=0)).card
    assert (raw_card.task.temperature, raw_card.task.thresholds) == (1, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_sensitivity": 0.8}, "its --target_sensitivity is 0.9, and this command's is 0.8"),
        ({"train_image_size": (24, 16)}, "its image size is 16x24, and this command's is 24x16"),
        ({"geometry": "stretch"}, "its preprocessing geometry is pad, and this command's is stretch"),
    ],
)
def test_resuming_with_another_setting_is_rejected(two_class_records, train_dir, changes, message):
    with pytest.raises(UserError, match=message):
        run_training(two_class_records, train_dir, **SETTINGS | changes)


@pytest.mark.slow
def test_resuming_and_fine_tuning_inherit_the_size_and_the_padding(two_class_records, train_dir, tmp_path):
    resumed = shutil.copytree(train_dir, tmp_path / "resumed")
    settings = SETTINGS | {"geometry": None, "train_image_size": None}
    for options in (
        make_options(two_class_records, resumed, **settings),
        make_options(two_class_records, tmp_path / "new", checkpoint_path=str(train_dir)),
    ):
        card = trainer.create_loop(options, Cluster(), options.train_dir).plan.card
        assert (card.transform, card.task.temperature, card.task.thresholds) == (
            read_card(train_dir).transform,
            1,
            None,
        )
    assert {row["image_size"] for row in read_metrics(train_dir)} == {"16x24"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"positive_class": None}, "needs --positive_class, the class to detect: 'class0' or 'class1'"),
        ({"positive_class": "cancer"}, "--positive_class=cancer is not a class"),
        ({"target_specificity": 0.9}, "not both"),
        ({"validation_fraction": 0}, "--target_sensitivity needs validation data"),
        ({"validation_fraction": 0.1}, "needs 10 positive and 10 negative validation images"),
    ],
)
def test_an_unreachable_target_is_rejected_before_training(two_class_records, changes, message):
    with pytest.raises(UserError, match=message):
        create_plan(two_class_records, **SETTINGS | changes)


def test_the_first_fold_checks_the_target_of_every_fold(two_class_records, monkeypatch):
    fold_indices = []
    select = example_selection.select_examples

    def record_fold(options, **keywords):
        fold_indices.append(options.fold_index)
        return select(options, **keywords)

    monkeypatch.setattr(example_selection, "select_examples", record_fold)
    monkeypatch.setattr(SingleLabelTask, "check_target", lambda *_: [])
    create_plan(two_class_records, num_folds=3, fold_index=0, **SETTINGS)
    assert fold_indices == [0, 1, 2]


def test_a_target_needs_two_classes(color_records):
    with pytest.raises(UserError, match="--target_specificity needs two classes or multi-label data"):
        create_plan(color_records, target_specificity=0.9)


def test_both_sides_are_resized_progressively():
    assert schedules.list_resizing_stages(300, (320, 256), DENSENET121) == [((160, 128), 105), ((256, 192), 210)]
    assert schedules.list_resizing_stages(300, (512, 128), DENSENET121) == []


def test_memory_follows_both_sides(color_records):
    plans = [create_plan(color_records, train_image_size=size) for size in (32, (32, 128), 64)]
    small, wide, square = map(memory.estimate_step_bytes, plans)
    assert small < wide == square


@pytest.mark.parametrize(("side", "preprocessing_name"), [(20, None), (100, None), (140, None), (140, "vgg")])
def test_padded_batches_keep_the_aspect_ratio(tmp_path, side, preprocessing_name):
    for index in range(4):  # cached and shifted, cached and cropped, or decoded
        pixels = np.full((side, side // 2, 3), (255, 250, 200 + index), np.uint8)
        write_file(tmp_path / f"images/class{index % 2}/{index}.png", encode_image(pixels))
    data = run_convert(tmp_path / "images", tmp_path / "records", fraction=0)
    plan = create_plan(
        data, train_image_size=(32, 48), geometry="pad", preprocessing_name=preprocessing_name, num_epochs=1
    )
    transform = dataclasses.replace(plan.card.transform, mean=(0, 0, 0), std=(1, 1, 1))
    pipeline = input_pipeline.InputPipeline(plan.train, transform, plan.augmentation, (16, 24), 4, 0)
    images = pipeline.augment_batch(next(iter(pipeline.create_dataset(0, tf.distribute.InputContext()))))[0].numpy()
    assert images.shape == (4, 16, 24, 3)
    assert ((images[..., 0] > 127) == (np.arange(24) // 8 == 1)).all()
