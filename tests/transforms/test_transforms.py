import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from densenet_slim.transforms import batch_augmentation, cropping, presets
from densenet_slim.transforms.augmentation import Augmentation, sample_random_values
from densenet_slim.transforms.rand_augment import apply_rand_augment
from densenet_slim.transforms.transform import Transform
from tests.helpers.data import encode_image, make_noise

seeded = settings(derandomize=True, deadline=None, max_examples=25)
NAMES = ["cifarnet", "inception_v3", "vgg_16", "densenet121", "densenet_bc_100_12", "densenet_paper_imagenet"]


def make_smooth_image(height, width):
    return np.asarray(Image.fromarray(make_noise(0, (4, 4, 3))).resize((width, height), Image.BICUBIC))


@seeded
@given(st.integers(20, 200), st.integers(20, 200))
def test_resize_crop_matches_pillow(height, width):
    image, short = make_noise(1, (height, width, 3)), min(height, width)
    # Two calls fix the order of the passes, which Pillow otherwise chooses by cost. On noise, the order matters.
    scaled = Image.fromarray(image).resize((width * 64 // short, height), Image.BICUBIC)
    scaled = scaled.resize((scaled.width, height * 64 // short), Image.BICUBIC)
    top, left = round((scaled.height - 56) / 2), round((scaled.width - 56) / 2)
    expected = np.asarray(scaled)[top : top + 56, left : left + 56]
    assert np.abs(Transform(56).resize_image(tf.constant(image)).numpy() - expected.astype(int)).max() <= 2


@pytest.mark.parametrize(("height", "width"), [(131, 65), (65, 131), (40, 90), (200, 150)])
def test_resize_crop_matches_one_pillow_call_on_a_smooth_image(height, width):
    image, short = make_smooth_image(height, width), min(height, width)
    scaled = Image.fromarray(image).resize((width * 64 // short, height * 64 // short), Image.BICUBIC)
    top, left = round((scaled.height - 56) / 2), round((scaled.width - 56) / 2)
    expected = np.asarray(scaled, int)[top : top + 56, left : left + 56]
    assert np.abs(Transform(56).resize_image(tf.constant(image)).numpy() - expected).max() <= 2


def test_slims_evaluation_transforms():
    image = make_noise(2, (300, 400, 3))

    def preprocess_image(name, size):
        return presets.get_preprocessing(name)(image, size, size)

    def resize_legacy(pixels, size):
        return tf.compat.v1.image.resize_bilinear(tf.cast(pixels, tf.float32)[None], size)[0]

    standardized = tf.image.per_image_standardization(tf.image.resize_with_crop_or_pad(image, 32, 32))
    np.testing.assert_allclose(preprocess_image("cifarnet", 32), standardized, atol=1e-4)
    central = resize_legacy(tf.image.central_crop(image, 0.875), [99, 99]) / 127.5 - 1
    np.testing.assert_allclose(preprocess_image("inception", 99), central, atol=0.51 / 127.5)
    cropped = resize_legacy(image, [256, 341])[16:240, 58:282] - [123.68, 116.78, 103.94]
    np.testing.assert_allclose(preprocess_image("vgg", 224), cropped, atol=0.51)
    np.testing.assert_allclose(preprocess_image("densenet121", 224), cropped * 0.017, atol=0.01)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("gray", [False, True])
def test_the_factory_gives_one_varied_float_image(name, gray):
    preprocess = presets.get_preprocessing(name, is_training=True, use_grayscale=gray)
    tf.random.set_seed(0)
    first, second = (preprocess(make_noise(3, (50, 70, 3)), 24, 40).numpy() for _ in range(2))
    assert first.shape == (24, 40, 1 if gray else 3) and first.dtype == np.float32
    assert np.isfinite(first).all() and (first != second).any()


@pytest.mark.parametrize("is_training", [False, True])
def test_lenet_crops_or_pads_and_scales_as_slim_does(is_training):
    image = make_noise(0, (20, 41, 3))
    expected = (tf.image.resize_with_crop_or_pad(tf.cast(image, tf.float32), 28, 28) - 128) / 128
    np.testing.assert_allclose(presets.get_preprocessing("lenet", is_training)(image, 28, 28), expected, atol=1e-6)


def test_an_unknown_name_is_a_value_error():
    with pytest.raises(ValueError, match="unknown preprocessing 'nasnet'"):
        presets.get_preprocessing("nasnet")


@pytest.mark.parametrize(("fill", "padding"), [("black", "constant"), ("reflect", "symmetric")])
def test_a_batch_is_padded_cropped_and_flipped_exactly(fill, padding):
    images, random_values = make_noise(4, (40, 16, 16, 3)), sample_random_values(40, tf.constant([1, 2]))
    settings = Augmentation(flip=True, shift=0.25, fill=fill)
    actual = cropping.crop_batch(tf.constant(images), random_values, settings, Transform(16), (16, 16))
    actual = batch_augmentation.flip_images(actual, random_values, settings)
    corners = np.int64(random_values["corner"] * 9)
    assert corners.min() == 0 and corners.max() == 8
    for image, result, (top, left), flip in zip(images, actual, corners, random_values["flip"], strict=True):
        expected = np.pad(image, [(4, 4), (4, 4), (0, 0)], padding)[top : top + 16, left : left + 16]
        np.testing.assert_allclose(result, expected[:, ::-1] if flip < 0.5 else expected, atol=1e-3)


@seeded
@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 99), st.sampled_from(["stretch", "resize_crop"]))
def test_decoding_only_the_crop_gives_the_same_pixels(height, width, seed, geometry):
    image = make_smooth_image(height, width)
    random_values = {use: indices[0] for use, indices in sample_random_values(1, tf.constant([seed, 0])).items()}
    arguments = random_values, Augmentation(flip=True, min_area=0.08), Transform(32, geometry=geometry), (32, 32)
    jpeg = tf.constant(encode_image(image, "JPEG", quality=100, subsampling=0))
    actual, expected = cropping.decode_crop(jpeg, *arguments), cropping.crop_image(tf.constant(image), *arguments)
    assert np.abs(actual.numpy() - expected.numpy().astype(int)).mean() < 6


@pytest.mark.parametrize("operation", ["mixup", "cutmix"])
def test_the_mixing_weight_is_the_paired_images_pixel_fraction(operation):
    images = tf.concat([tf.zeros([4, 8, 8, 1]), tf.ones([4, 8, 8, 1])], 0)
    mixed, fraction = batch_augmentation.mix_images(
        images, sample_random_values(8, tf.constant([0, 1])), Augmentation(**{operation: True})
    )
    np.testing.assert_allclose(np.mean(mixed[:4], (1, 2)), fraction[:4], atol=1e-6)
    assert np.isin(mixed, (0, 1)).all() == (operation == "cutmix") and fraction.numpy().any()


def test_each_rand_augment_operation_makes_its_own_change():
    image = tf.constant(make_smooth_image(20, 20) // 2 + 60)
    results = [apply_rand_augment(image, tf.constant([(n + 0.5) / 14, 0.9, 0, 0]), 9).numpy() for n in range(14)]
    assert (results[0] == image).numpy().all()
    assert len({result.tobytes() for result in results}) == 14
