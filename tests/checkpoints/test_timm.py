"""timm's published DenseNet-121s, against the logits that timm stored for the sample photos."""

import numpy as np
import pytest
from PIL import Image

from densenet_slim.inference import grad_cam
from densenet_slim.inference.image_files import predict_files
from densenet_slim.inference.predictor import create_predictor
from densenet_slim.transforms.transform import Transform
from tests.helpers.evaluation import load_imagenet_sample, load_pretrained


def compute_timm_pixels(image, resample=Image.Resampling.BICUBIC):
    width, height = (256 * side // min(image.size) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    return np.asarray(image.convert("RGB").resize((width, height), resample))[top : top + 224, left : left + 224]


@pytest.fixture(scope="module", params=["tv_in1k", "ra_in1k"])
def case(request):
    paths, stored = load_imagenet_sample()
    return paths, stored[request.param], create_predictor(load_pretrained(request.param))


@pytest.mark.parametrize("shape", [(375, 500, 3), (601, 333, 3), (40, 57, 3)])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_the_transform_gives_pillows_pixels(shape, interpolation):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    expected = compute_timm_pixels(Image.fromarray(pixels), Image.Resampling[interpolation.upper()])
    errors = np.abs(Transform(224, interpolation=interpolation).resize_image(pixels).numpy().astype(int) - expected)
    assert errors.max() <= 2 and errors.mean() < 0.01


@pytest.mark.slow
def test_timms_input_gives_timms_logits(case):
    paths, logits, predictor = case
    pixels = np.array([compute_timm_pixels(Image.open(path)) for path in paths[::10]])
    np.testing.assert_allclose(predictor.compute_logits(pixels), logits[::10], atol=1e-3)


@pytest.mark.slow
def test_the_files_give_timms_classes(case):
    paths, logits, predictor = case
    actual = np.concatenate([batch.logits for batch in predict_files(predictor, paths, 10)])
    assert (actual.argmax(1) == logits.argmax(1)).sum() >= 99
    assert np.abs(actual - logits).max() < 0.05


@pytest.mark.slow
def test_grad_cam_finds_a_planted_photo(case):
    paths, logits, predictor = case
    index = next(index for index, path in enumerate(paths) if "lorikeet" in path)
    pixels = np.full((1, 224, 224, 3), 128, np.uint8)
    pixels[0, :96, 128:] = Image.open(paths[index]).resize((96, 96))
    ((heat,),) = grad_cam.compute_heat_maps(predictor, predictor.compute_features(pixels), [[logits[index].argmax()]])
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    assert row < 3 and column >= 4
