import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import ndimage

from densenet_slim.checkpoints import example_sheet
from densenet_slim.training.inputs.input_pipeline import InputPipeline
from densenet_slim.transforms.augmentation import sample_random_values
from tests.helpers.training import create_plan


def draw_images(records, **flags):
    """Returns one batch's stored images, its augmented images and its random values."""
    plan = create_plan(records, augment=False, batch_size=16, **flags)
    pipeline = InputPipeline(plan.train, plan.card.transform, plan.augmentation, 16, 16, 0)
    batch = next(iter(pipeline.create_dataset(0, tf.distribute.InputContext())))
    stored = plan.train.records.pixels.result().numpy()[batch["indices"]]
    return stored, pipeline.preview_batch(batch, 16), batch["random_values"]


def test_vertical_flip_turns_some_images_upside_down(color_records):
    stored, images, _ = draw_images(color_records, vertical_flip=True)
    is_flipped = (images == stored[:, ::-1]).all((1, 2, 3))
    assert 0 < is_flipped.sum() < 16 and np.array_equal(images[~is_flipped], stored[~is_flipped])


def test_rotation_matches_scipy(color_records):
    stored, images, random_values = draw_images(color_records, rotation_degrees=180)
    angles = (2 * random_values["rotation"].numpy()[:, 0] - 1) * 180
    assert angles.min() < -90 < 90 < angles.max()
    for source, image, angle in zip(stored, images, angles, strict=True):
        expected = ndimage.rotate(source.astype(float), angle, reshape=False, order=1)
        np.testing.assert_allclose(image[3:-3, 3:-3], expected[3:-3, 3:-3], atol=1)
        assert image.max(-1).min() > 0  # the corners are filled from the image


@pytest.mark.parametrize(("name", "value", "neutral"), [("color_jitter", 0.4, 0), ("min_crop_area", 0.3, 1)])
def test_a_strength_changes_the_images_unless_it_is_neutral(color_records, name, value, neutral):
    stored, images, _ = draw_images(color_records, **{name: value})
    assert (images != stored).any((1, 2, 3)).all()
    np.testing.assert_array_equal(draw_images(color_records, **{name: neutral})[1], stored)


def test_the_random_values_of_released_runs_are_unchanged():
    seed = tf.constant([3, 7], tf.int64)
    values = tf.concat(list(sample_random_values(4, seed).values()), 1)
    np.testing.assert_array_equal(values[:, :43], tf.random.stateless_uniform([4, 43], seed))


def test_the_sheet_replaces_only_a_sheet(tmp_path):
    path = tmp_path / example_sheet.FILENAME
    for value in (50, 200):
        example_sheet.write_sheet(str(tmp_path), np.full((9, 20, 10, 1), value, np.uint8))
        assert abs(int(np.array(Image.open(path))[150, 30, 0]) - value) <= 2
    path.write_bytes(b"the user's file")
    example_sheet.write_sheet(str(tmp_path), np.zeros((1, 8, 8, 3), np.uint8))
    assert path.read_bytes() == b"the user's file" and example_sheet.read_sheet(str(tmp_path)) is None
