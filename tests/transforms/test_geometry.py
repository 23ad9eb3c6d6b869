"""Non-square sizes and the padded geometry, against Pillow and against the shape of a disc."""

import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.cli import classify
from densenet_slim.transforms import cropping
from densenet_slim.transforms.augmentation import Augmentation, sample_random_values
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError
from tests.helpers.data import encode_image
from tests.helpers.evaluation import SPEC, make_card, make_image

SHAPE = (48, 72)
RANDOM_VALUES = sample_random_values(8, tf.constant([0, 1]))


def measure_extent(mask):
    """Returns the height and width of the bounding box of `mask`."""
    return tuple(int(np.ptp(indices)) + 1 for indices in np.nonzero(mask))


def crop_by_every_route(image, augmentation, transform):
    """Returns the crops for RANDOM_VALUES from a batch under XLA, from pixels and from a JPEG: [3, 8, *SHAPE]."""
    arguments, jpeg = (augmentation, transform, SHAPE), encode_image(image, "JPEG", quality=100)
    crop_batch = tf.function(
        lambda x: cropping.crop_batch(x, RANDOM_VALUES, *arguments), jit_compile=True, autograph=False
    )
    rows = [{name: values[index] for name, values in RANDOM_VALUES.items()} for index in range(8)]
    crops = [
        crop_batch(np.array([image] * 8)),
        [cropping.crop_image(tf.constant(image), row, *arguments) for row in rows],
        [cropping.decode_crop(tf.constant(jpeg), row, *arguments) for row in rows],
    ]
    return np.array(crops, np.float32)[..., 0]


@pytest.mark.parametrize(("value", "expected"), [("224", 224), ("32x48", (32, 48)), ((32, 48), (32, 48)), ([9, 9], 9)])
def test_a_flag_takes_a_side_or_a_height_and_width(value, expected):
    assert classify.Options(image_size=value).image_size == expected


@pytest.mark.parametrize("value", ["32x", "32x0", "3000x32", 0, -4, 2.5, True, (1, 2, 3), "32,48"])
def test_an_invalid_size_names_its_flag(value):
    with pytest.raises(UserError, match="--image_size=.* is not a valid image size"):
        classify.Options(image_size=value)


@pytest.mark.parametrize(
    ("fields", "size"),
    [({"size": (16, 16)}, 16), ({"size": (16, 24)}, [16, 24]), ({"size": 16, "geometry": "pad"}, 16)],
)
def test_the_card_stores_each_geometry(fields, size):
    card = make_card(SPEC, Transform(**fields), ("a", "b"))
    stored = json.loads(card.to_json())
    assert stored["transform"]["size"] == size
    assert ModelCard.from_json(card.to_json(), "card") == card


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.integers(1, 200), st.integers(1, 200))
def test_pad_centers_the_whole_image_at_its_aspect(height, width):
    image = make_image(0, 200)[:height, :width] // 2 + 64
    actual = Transform(SHAPE, geometry="pad").resize_image(tf.constant(image)).numpy()
    rows, columns = measure_extent(actual.any(2))
    scale = min(SHAPE[0] / height, SHAPE[1] / width)
    np.testing.assert_allclose((rows, columns), np.maximum([height * scale, width * scale], 1), atol=0.501)
    expected = np.zeros((*SHAPE, 3), int)
    top, left = (SHAPE[0] - rows) // 2, (SHAPE[1] - columns) // 2
    expected[top : top + rows, left : left + columns] = Image.fromarray(image).resize((columns, rows), Image.BICUBIC)
    np.testing.assert_allclose(actual, expected, atol=2)


@pytest.mark.parametrize(("height", "width"), [(160, 120), (96, 288)])
def test_resize_crop_covers_a_non_square_size(height, width):
    image = make_image(1, 288)[:height, :width]
    actual = Transform(SHAPE, crop_fraction=1).resize_image(tf.constant(image))
    np.testing.assert_allclose(actual, np.asarray(ImageOps.fit(Image.fromarray(image), SHAPE[::-1]), int), atol=2)


@pytest.mark.parametrize(("geometry", "max_skew"), [("pad", 1.1), ("resize_crop", 4 / 3 + 0.1)])
def test_random_crops_keep_the_aspect(geometry, max_skew):
    rows, columns = np.indices((200, 180, 3))[:2]
    image = np.where(np.hypot(rows - 100, columns - 90) < 24, 255, 100).astype(np.uint8)
    transform = Transform(SHAPE, geometry=geometry)
    crops = crop_by_every_route(image, Augmentation(min_area=0.4), transform)
    extents = np.array([measure_extent(crop > 178) for crop in crops.reshape(-1, *SHAPE)])
    assert (extents.max(1) <= max_skew * extents.min(1)).all() and len(set(extents[:, 0])) > 2
    assert ((crops > 50) == (transform.resize_image(tf.constant(image)).numpy()[..., 0] > 50)).all()  # the padding
    assert np.abs(crops - crops[0]).mean((1, 2, 3)).max() < 3
