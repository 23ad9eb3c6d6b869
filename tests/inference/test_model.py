"""The prediction API, against the unfolded network."""

import io
import pathlib
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from densenet_slim import load_model
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import (
    NAMES,
    ROOT,
    compute_reference_logits,
    make_image,
    make_model,
    save_checkpoint,
    save_image,
)
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.export import replace_card, run_export

CHECKPOINT = make_model()
PIXELS = np.array([make_image(seed) for seed in range(6)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(pathlib.Path(save_checkpoint(CHECKPOINT, tmp_path_factory.mktemp("run"))))


@pytest.fixture(scope="module")
def logits():
    return compute_reference_logits(CHECKPOINT, PIXELS)


def test_input_types_can_be_mixed(model, logits, tmp_path):
    paths = [save_image(tmp_path / f"{index}.png", PIXELS[index]) for index in range(3)]
    opaque_rgba = np.dstack([PIXELS[5], np.full((16, 16), 255, np.uint8)])
    images = [paths[0], tmp_path / "1.png", (tmp_path / "2.png").read_bytes(), Image.fromarray(PIXELS[3]), PIXELS[4]]
    predictions = model.predict([*images, opaque_rgba], batch_size=4)
    np.testing.assert_allclose(predictions.logits, logits, atol=1e-5)
    np.testing.assert_allclose(predictions.probabilities, tf.nn.softmax(logits), atol=1e-5)
    assert predictions.class_ids.tolist() == logits.argmax(1).tolist()
    assert predictions.labels == [NAMES[class_id] for class_id in logits.argmax(1)]
    assert model.class_names == NAMES and predictions.present is None
    for index, image in enumerate(images):
        np.testing.assert_allclose(model.predict(image).logits, logits[[index]], atol=1e-5)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 5), max_size=9), st.integers(1, 5))
def test_a_batch_array_keeps_its_order_at_any_batch_size(model, logits, indices, batch_size):
    np.testing.assert_allclose(model.predict(PIXELS[indices], batch_size).logits, logits[indices], atol=1e-5)


def test_gray_arrays_and_exif_orientation(model, logits):
    gray = PIXELS[0, ..., 0]
    expected = compute_reference_logits(CHECKPOINT, [np.dstack([gray] * 3)])
    for image in (gray, gray[..., None], Image.fromarray(gray)):
        np.testing.assert_allclose(model.predict(image).logits, expected, atol=1e-5)
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS[0])).save(buffer, "PNG", exif=exif)
    np.testing.assert_allclose(model.predict(Image.open(buffer)).logits, logits[:1], atol=1e-5)


def test_a_generator_may_reuse_its_buffer(model, logits):
    def generate_frames():
        frame = np.empty_like(PIXELS[0])
        for pixels in PIXELS:
            frame[:] = pixels
            yield frame

    np.testing.assert_allclose(model.predict(generate_frames(), batch_size=4).logits, logits, atol=1e-5)


def test_embeddings_are_the_classifier_input(model, logits):
    kernel, bias = CHECKPOINT.weights["tiny/logits/weights"][0, 0], CHECKPOINT.weights["tiny/logits/biases"]
    np.testing.assert_allclose(model.embed(PIXELS) @ kernel + bias, logits, atol=1e-5)
    assert model.embed([]).shape == (0, len(kernel))


def test_multi_label_predictions_apply_the_thresholds(logits):
    probabilities = tf.sigmoid(logits).numpy()
    thresholds = tuple(np.median(probabilities, 0).tolist())
    predictions = load_model(
        save_checkpoint(replace_card(CHECKPOINT, multi_label=True, thresholds=thresholds), "run")
    ).predict(PIXELS)
    np.testing.assert_allclose(predictions.probabilities, probabilities, atol=1e-5)
    np.testing.assert_array_equal(predictions.present, expected := probabilities >= thresholds)
    assert predictions.present_labels == [[NAMES[k] for k in np.flatnonzero(row)] for row in expected]


def test_threads_load_and_predict_concurrently(model, logits):
    prefix = save_checkpoint(CHECKPOINT, "run")

    def predict_image(index):
        return (load_model(prefix) if index % 2 else model).predict(PIXELS[index]).logits[0]

    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_allclose(list(pool.map(predict_image, range(6))), logits, atol=1e-5)


def test_an_export_predicts_but_has_no_embeddings(logits):
    exported = load_model(run_export(save_checkpoint(CHECKPOINT, "run"), "frozen", batch_size=4)[0])
    np.testing.assert_allclose(exported.predict(PIXELS).logits, logits, atol=1e-5)
    assert exported.predict([]).logits.shape == (0, len(NAMES))
    with pytest.raises(UserError, match="embed needs the checkpoint"):
        exported.embed(PIXELS)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("missing.jpg", "missing.jpg: No such file"),
        ([PIXELS[0], b"text"], r"images\[1\]: not a readable"),
        (PIXELS / 255, r"images\[0\] must be .* dtype float64"),
        (PIXELS[0].transpose(2, 0, 1), r"shape \(3, 16, 16\)"),
        (PIXELS[0, :0], r"shape \(0, 16, 3\)"),
        (None, "not NoneType"),
        ([3], "not int"),
    ],
)
def test_an_invalid_image_is_identified(model, images, message):
    with pytest.raises(UserError, match=message):
        model.predict(images)


def test_an_invalid_batch_size_is_rejected(model):
    with pytest.raises(UserError, match="batch_size must be at least 1, not 0"):
        model.predict(PIXELS, batch_size=0)


def test_the_documented_snippet_runs(tmp_path):
    save_checkpoint(CHECKPOINT, "runs/scans")
    paths = [save_image(tmp_path / name, PIXELS[index]) for index, name in enumerate(["a.jpg", "b.png"])]
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/classify.md").read_text(), re.DOTALL)
    exec(snippet, variables := {})
    expected = compute_reference_logits(CHECKPOINT, [np.asarray(Image.open(path)) for path in paths])
    np.testing.assert_allclose(variables["predictions"].logits, expected, atol=1e-5)
    assert len(variables["embeddings"]) == 2 and variables["heat_maps"].shape == (1, 16, 16)
