"""Grad-CAM, against its definition and against a planted patch."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.inference import grad_cam
from densenet_slim.inference.predictor import create_predictor
from densenet_slim.nets import functional
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import make_image, make_model


def test_the_map_equals_the_one_from_gradients():
    model, pixels, classes = make_model(), np.array([make_image(1)]), list(range(7))

    @tf.function(autograph=False)
    def compute_from_gradients():
        outputs = functional.apply(
            model.card.spec, model.weights, model.card.transform.normalize(pixels), functional.Mode()
        )
        features = outputs.end_points["last_batch_norm_relu"]
        weights = [tf.reduce_mean(tf.gradients(outputs.logits[0, k], features)[0], [0, 1, 2]) for k in classes]
        maps = tf.nn.relu(tf.einsum("hwf,kf->khw", features[0], tf.stack(weights)))
        return tf.math.divide_no_nan(maps, tf.reduce_max(maps, [1, 2], keepdims=True))

    predictor = create_predictor(model)
    (maps,) = grad_cam.compute_heat_maps(predictor, predictor.compute_features(pixels), [classes])
    assert maps.max() == 1
    np.testing.assert_allclose(maps, compute_from_gradients(), atol=1e-4)


def test_each_heat_map_peaks_on_the_patch_of_its_class():
    """Class 0 is a red patch and class 1 a blue one; the head is the difference of their mean features."""
    random, model = np.random.default_rng(0), make_model("ab", size=32)

    def make_scene(*corners):
        pixels = random.integers(100, 156, (32, 32, 3), np.uint8)
        for color, corner in zip([(255, 0, 0), (0, 0, 255)], corners, strict=True):
            if corner:
                pixels[corner[0] : corner[0] + 8, corner[1] : corner[1] + 8] = color
        return pixels

    examples = np.array([make_scene((12, 12), None), make_scene(None, (12, 12)), make_scene(None, None)])
    means = create_predictor(model).compute_features(examples).mean((1, 2))
    kernel = np.linalg.pinv(means[:2] - means[2])[None, None]
    predictor = create_predictor(dataclasses.replace(model, weights=model.weights | {"tiny/logits/weights": kernel}))
    for corners in [((2, 20), (20, 4)), ((22, 10), (4, 6))]:
        features = predictor.compute_features(make_scene(*corners)[None])
        for heat_map, corner in zip(grad_cam.compute_heat_maps(predictor, features, [[0, 1]])[0], corners, strict=True):
            peak = 2 * np.array(np.unravel_index(heat_map.argmax(), heat_map.shape))
            assert np.all((peak >= corner) & (peak < np.add(corner, 8)))


def test_the_overlay_is_red_at_one_and_transparent_at_zero():
    heat_map = np.zeros((4, 4), np.float32)
    heat_map[0, 3] = 1
    overlay = np.asarray(grad_cam.draw_overlay(np.full((28, 28, 1), 90, np.uint8), heat_map)).astype(int)
    assert overlay.shape == (224, 224, 3) and (overlay[-1, 0] == 90).all()
    assert overlay[0, -1, 0] > overlay[0, -1, 1:].max() + 60


def test_an_export_is_refused():
    export = dataclasses.replace(create_predictor(make_model()), checkpoint=None, compute_features=None)
    with pytest.raises(UserError, match="needs the checkpoint"):
        grad_cam.compute_heat_maps(export, np.zeros((1, 1, 1, 1), np.float32), [[0]])


@pytest.mark.parametrize("backend", ["auto", "tensorflow"])
@pytest.mark.parametrize("image_count", [0, 1, 19])
def test_logits_do_not_depend_on_whether_features_are_requested(backend, image_count):
    predictor = create_predictor(make_model(), backend=backend)
    shape = image_count, *predictor.card.transform.input_shape
    pixels = np.random.default_rng(image_count).integers(0, 256, shape, np.uint8)
    logits, features = predictor.compute_outputs(pixels)
    np.testing.assert_array_equal(logits, predictor.compute_logits(pixels), strict=True)
    np.testing.assert_array_equal(features, predictor.compute_features(pixels), strict=True)
