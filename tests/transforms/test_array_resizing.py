"""The NumPy resizer of classify against the TensorFlow one of eval, training and SavedModels."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from densenet_slim.transforms.array_resizing import resize_array
from densenet_slim.transforms.transform import Transform
from tests.helpers.data import make_noise

TRANSFORMS = st.builds(
    Transform,
    size=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    channels=st.sampled_from([3, 1]),
    geometry=st.sampled_from(["resize_crop", "stretch", "pad", "crop_or_pad"]),
    crop_fraction=st.sampled_from([0.875, 1.0, 0.6]),
    short_side=st.sampled_from([None, 50]),
    interpolation=st.sampled_from(["bicubic", "bilinear", "legacy"]),
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(TRANSFORMS, st.integers(1, 300), st.integers(1, 300), st.sampled_from([3, 1]))
def test_pixels_equal_those_of_tensorflow(transform, height, width, channels):
    image = make_noise(0, (height, width, channels))
    np.testing.assert_array_equal(resize_array(transform, image), transform.resize_image(tf.constant(image)))


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "legacy"])
@pytest.mark.parametrize("shape", [(375, 500, 3), (1203, 801, 3), (224, 224, 3), (256, 301, 3)])
def test_pixels_of_a_photo_size_equal_those_of_tensorflow(shape, interpolation):
    transform, image = Transform(224, interpolation=interpolation), make_noise(1, shape)
    np.testing.assert_array_equal(resize_array(transform, image), transform.resize_image(tf.constant(image)))
