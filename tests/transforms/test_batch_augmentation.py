"""The values of color jitter and erasing, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from densenet_slim.transforms import batch_augmentation
from densenet_slim.transforms.augmentation import Augmentation, sample_random_values

# ImageNet's RGB covariance as used for AlexNet-style lighting: one eigenvector per column.
EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])


def jitter_reference(image, uniform, lighting_uniform, config):
    """One image in float64, with each adjustment written as a blend with its baseline."""
    brightness, saturation, contrast = 2 * uniform - 1
    image = image * (1 + brightness * config.brightness) + brightness * config.brightness_shift
    gray = image if image.shape[-1] == 1 else (image @ [0.299, 0.587, 0.114])[..., None]
    factor = 1 + saturation * config.saturation
    image = factor * image + (1 - factor) * gray
    factor = 1 + contrast * config.contrast
    image = factor * image + (1 - factor) * image.mean((0, 1))
    if image.shape[-1] == 3:
        normal = np.sqrt(-2 * np.log(1 - lighting_uniform[:3])) * np.cos(2 * np.pi * lighting_uniform[3:])
        image = image + 255 * EIGENVECTORS @ (config.lighting * normal * EIGENVALUES)
    return np.clip(image, 0, 255) if config.saturation else image


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "strengths",
    [
        {},
        {"brightness": 0.4},
        {"brightness_shift": 63},
        {"saturation": 0.9},
        {"contrast": 0.8},
        {"lighting": 0.1},
        {"brightness": 0.4, "brightness_shift": 32, "saturation": 0.4, "contrast": 0.4, "lighting": 0.1},
    ],
    ids="+".join,
)
def test_color_jitter_matches_numpy(strengths, channels):
    images = np.random.default_rng(0).integers(0, 256, (16, 5, 7, channels)).astype(np.float32)
    values, config = sample_random_values(16, tf.constant([3, 4])), Augmentation(**strengths)
    actual = batch_augmentation.jitter_color(tf.constant(images), values, config)
    rows = zip(np.float64(images), np.float64(values["color"]), np.float64(values["lighting"]), strict=True)
    np.testing.assert_allclose(actual, [jitter_reference(*row, config) for row in rows], atol=1e-3)


def test_lighting_noise_has_the_configured_covariance():
    values = sample_random_values(20_000, tf.constant([5, 6]))
    noise = batch_augmentation.jitter_color(tf.zeros([20_000, 1, 1, 3]), values, Augmentation(lighting=0.1))
    coefficients = noise.numpy().reshape(-1, 3) @ np.linalg.inv(EIGENVECTORS).T / (255 * EIGENVALUES)
    np.testing.assert_allclose(coefficients.mean(0), 0, atol=0.003)
    np.testing.assert_allclose(np.cov(coefficients.T), 0.1**2 * np.eye(3), atol=4e-4)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.integers(0, 16), st.integers(0, 32), st.sampled_from([0, 1, 2, 4]))
def test_erasing_zeroes_exactly_one_clipped_square(row, column, half_side):
    images = np.random.default_rng(0).uniform(1, 2, (2, 16, 32, 3)).astype(np.float32)
    centers = [(row, column), (8, 16)]
    values = {"erase": tf.constant([[y / 16, x / 32, 0.5] for y, x in centers])}
    actual = batch_augmentation.erase_squares(tf.constant(images), values, Augmentation(erase=half_side / 8))
    expected = images.copy()
    for image, (y, x) in zip(expected, centers, strict=True):  # The side is a fraction of each dimension.
        image[max(y - half_side, 0) : y + half_side, max(x - 2 * half_side, 0) : x + 2 * half_side] = 0
    np.testing.assert_array_equal(actual, expected)
