"""The serving form of ONNX against eval and the API, and an exported ensemble against its directory."""

import dataclasses
import json
import pathlib
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import densenet_slim
from densenet_slim.checkpoints import training_set
from densenet_slim.data.identity import IdentitySet
from densenet_slim.inference import runtimes
from densenet_slim.transforms.array_resizing import resize_array
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError
from tests.helpers.data import make_noise, run_convert
from tests.helpers.evaluation import (
    ROOT,
    SPEC,
    make_card,
    make_image,
    make_model,
    make_run_fields,
    read_csv,
    save_checkpoint,
    save_image,
)
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.export import FILES, replace_card, require_format, run_export
from tests.transforms.test_array_resizing import TRANSFORMS

SNIPPET = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)[0]
IMAGES = [make_image(seed, 40)[: 20 + seed, : 39 - seed] for seed in range(12)]
TASK_FIELDS = {
    "single": [{"temperature": 0.5, "thresholds": (0.3, 0.7)}, {"temperature": 0.02, "thresholds": (0.5, 0.5)}],
    "multi": [{"thresholds": (0.3, 0.7)}, {"temperature": 0.02, "thresholds": (0.5, 0.6)}],
    "ordinal": [{"temperature": 2.0}, {}],
    "regression": [{"target_scales": ((50.0, 9.0), (-1.0, 0.1))}, {"target_scales": ((52.0, 8.0), (0.0, 0.2))}],
}


@pytest.fixture(autouse=True)
def require_onnx():
    require_format("onnx")


@pytest.fixture(scope="module")
def photo_data(tmp_path_factory):
    """The directory of 200 JPEG, rotated JPEG, gray and translucent images of many sizes, and their records."""
    directory, random, exif = tmp_path_factory.mktemp("photos"), np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    for index in range(200):
        height, width = random.integers(11, 60, 2)
        pixels = make_image(index, 60)[:height, :width] // 2 + make_noise(index, (height, width, 3)) // 2
        variants = [("jpg", pixels, {}), ("jpg", pixels, {"exif": exif}), ("png", pixels[..., 0], {})]
        suffix, pixels, options = [*variants, ("png", np.dstack([pixels, 255 - pixels[..., 0]]), {})][index % 4]
        save_image(directory / "ab"[index % 3 % 2] / f"{index}.{suffix}", pixels, **options)
    return directory, run_convert(directory, tmp_path_factory.mktemp("records"), fraction=0)


def export_for_serving(checkpoint_path, **options):
    densenet_slim.export_model(checkpoint_path=checkpoint_path, output_file="serving.onnx", serving=True, **options)
    return runtimes.create_onnx_session("serving.onnx")


def run_session(session, images):
    """Returns each output's value for each image, by its name."""
    rows = [session.run(None, {session.get_inputs()[0].name: image}) for image in images]
    return dict(zip((output.name for output in session.get_outputs()), zip(*rows, strict=True), strict=True))


def save_folds(label_mode):
    for index, fields in enumerate(TASK_FIELDS[label_mode]):
        trained_on = IdentitySet.from_hashes(np.array([index + 1], np.uint64), np.zeros(1, np.uint64))
        training_set.write_training_set(f"folds/fold{index}", trained_on)
        run = make_run_fields() | {"fold": {"index": index, "count": 2}}
        fields = fields | {"run": run, "training_set_digest": training_set.compute_digest(trained_on)}
        save_checkpoint(make_model(("a", "猫"), index, label_mode=label_mode, **fields), f"folds/fold{index}")
    return densenet_slim.load_model("folds").predict(IMAGES)


def get_outputs(predictions):
    return predictions.probabilities if predictions.values is None else predictions.values


@pytest.mark.parametrize("geometry", ["resize_crop", "stretch", "pad", "crop_or_pad"])
def test_the_documented_snippet_gives_evals_top_class(photo_data, geometry):
    photos, records = photo_data
    model, paths = (
        replace_card(make_model("ab"), transform=Transform((16, 21), geometry=geometry)),
        [*photos.glob("*/*")],
    )
    logits = densenet_slim.load_model(save_checkpoint(model, "initial")).predict(paths).logits
    model.weights["tiny/logits/biases"] -= np.median(logits - logits.mean(1, keepdims=True), 0)  # balances the classes
    save_checkpoint(model, "run")
    result = densenet_slim.evaluate_model(
        checkpoint_path="run", dataset_dir=records, dataset_split_name="train", report=False
    )
    rows = read_csv(f"{result.eval_dir}/scores.csv")
    expected = np.array([[float(row[f"probability:{name}"]) for name in "ab"] for row in rows])
    export_for_serving("run")
    lines, names, outputs = list(filter(None, SNIPPET.splitlines())), {}, []
    exec("\n".join(lines[:3]), names)
    for row in rows:
        exec("\n".join(lines[3:]).replace('"photo.jpg"', repr(str(photos / row["path"]))), names)
        outputs.append((names["label"].item(), names["predictions"][0]))
    labels, predictions = map(np.array, zip(*outputs, strict=True))
    assert len(lines) == 5 and len(rows) == 200 and 90 < expected.argmax(1).sum() < 110
    assert (labels == np.array(["a", "b"])[expected.argmax(1)]).sum() >= 199
    np.testing.assert_allclose(predictions, expected, atol=1e-3)


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(TRANSFORMS, st.integers(1, 200), st.integers(1, 200), st.sampled_from([3, 1]))
def test_the_graph_resizes_as_classify_does(transform, height, width, channel_count):
    from densenet_slim.export.formats import onnx_serving

    helper, image = onnx_serving.onnx.helper, make_noise(0, (height, width, channel_count))
    builder = onnx_serving.GraphBuilder()
    planes = onnx_serving._add_planes(builder, "image", make_card(SPEC, transform, "ab"))
    output = helper.make_empty_tensor_value_info(onnx_serving._add_resizing(builder, transform, planes))
    inputs = [helper.make_tensor_value_info("image", onnx_serving.onnx.TensorProto.UINT8, [None] * 3)]
    graph = helper.make_graph(builder.nodes, "resize", inputs, [output], builder.constants)
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 14)])
    (pixels,) = runtimes.create_onnx_session(model.SerializeToString()).run(None, {"image": image})
    errors = np.abs(pixels.transpose(1, 2, 0) - resize_array(transform, image))
    assert errors.max() <= 2 and errors.mean() < 0.1


@pytest.mark.parametrize("label_mode", TASK_FIELDS)
def test_a_served_ensemble_predicts_and_decides_as_its_directory(label_mode):
    expected = save_folds(label_mode)
    session = export_for_serving("folds")
    outputs = run_session(session, IMAGES)
    np.testing.assert_allclose(np.concatenate(outputs["predictions"]), get_outputs(expected), 1e-4, 1e-4)
    assert [label.item() for label in outputs.get("label", [])] == expected.labels
    assert [names.tolist() for names in outputs.get("present_labels", [])] == (expected.present_labels or [])
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == ["a", "猫"]
    loaded = densenet_slim.load_model("serving.onnx").predict(IMAGES)
    np.testing.assert_allclose(get_outputs(loaded), get_outputs(expected), atol=1e-4)
    assert len(IdentitySet.from_bytes(pathlib.Path("serving.onnx.trained_on").read_bytes(), "")) == 2


@pytest.mark.parametrize(
    ("format", "label_mode"),
    [("onnx", "single"), ("tflite", "single"), ("tflite", "multi"), ("frozen", "multi")],
)
def test_an_exported_ensemble_agrees_with_its_directory(format, label_mode):
    expected = save_folds(label_mode)
    assert "the 2 folds of folds" in run_export("folds", format)[1]
    actual = densenet_slim.load_model(FILES[format]).predict(IMAGES)
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-4)
    assert (actual.labels, actual.present_labels) == (expected.labels, expected.present_labels)


def test_a_threshold_selects_the_served_label_and_channels_first_input_fails():
    model = make_model("ab", temperature=0.4)
    probabilities = densenet_slim.load_model(save_checkpoint(model, "initial")).predict(IMAGES).probabilities[:, 1]
    threshold = float(np.sort(probabilities)[8:10].mean())
    session = export_for_serving(save_checkpoint(replace_card(model, thresholds=(1 - threshold, threshold)), "run"))
    class_ids = np.concatenate(run_session(session, IMAGES)["class_id"])
    assert class_ids.tolist() == (probabilities >= threshold).tolist() != (probabilities >= 0.5).tolist()
    with pytest.raises(Exception, match="image_has_at_most_4_channels"):
        run_session(session, [IMAGES[0].transpose(2, 0, 1)])


def test_an_int8_ensemble_is_served(photo_data):
    expected = save_folds("ordinal")
    session = export_for_serving(
        "folds", int8=True, dataset_dir=photo_data[1], calibration_images=16, check_images=10, min_agreement=0
    )
    errors = np.abs(np.concatenate(run_session(session, IMAGES)["predictions"]) - expected.probabilities)
    assert 1e-5 < errors.max() < 0.02


def test_a_model_of_high_bit_depth_takes_samples():
    save_checkpoint(make_model("ab", intensity_range=(-1000.0, 400.0)), "run")
    images = [image[..., :1].astype(np.int16) * 8 - 1200 for image in IMAGES]
    session, expected = export_for_serving("run"), densenet_slim.load_model("run").predict(images).probabilities
    outputs = run_session(session, [image.astype(np.float32) for image in images])
    np.testing.assert_allclose(np.concatenate(outputs["predictions"]), expected, atol=1e-3)
    assert session.get_inputs()[0].name == "samples"


def test_wrong_resizing_fails_verification(monkeypatch):
    from densenet_slim.export.formats import onnx_serving

    add_resizing = onnx_serving._add_resizing

    def add_wrong_resizing(builder, transform, planes):
        return add_resizing(builder, dataclasses.replace(transform, crop_fraction=0.8), planes)

    monkeypatch.setattr(onnx_serving, "_add_resizing", add_wrong_resizing)
    with pytest.raises(UserError, match="differs from classify's by"):
        export_for_serving(save_checkpoint(make_model(), "run"))
    assert not pathlib.Path("serving.onnx").exists()


@pytest.mark.parametrize("options", [{"output_file": "model.pb"}, {"output_file": "model.onnx", "batch_size": 2}])
def test_serving_needs_onnx_and_one_image(options):
    with pytest.raises(UserError, match="--serving needs"):
        densenet_slim.export_model(checkpoint_path="run", serving=True, **options)
