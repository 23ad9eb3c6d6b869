"""Heat maps of a chosen class, 16-bit arrays, forked processes, and the outputs of classify, export and --help."""

import glob
import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import densenet_slim
from densenet_slim.inference import grad_cam
from densenet_slim.inference.classification import classify_images
from densenet_slim.inference.options import ClassifyOptions
from densenet_slim.utils import hardware
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import ROOT, make_image, make_model, save_checkpoint, save_image
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.export import require_format, run_export

PIXELS = np.array([make_image(seed) for seed in range(3)])
FIXTURE = ROOT / "tests/fixtures/main-job-v1"
FORK_PROGRAM = """
import json, multiprocessing, sys
import densenet_slim

def predict(index, reloads):
    try:
        model = densenet_slim.load_model(**keywords[index]) if reloads else models[index]
        return model.predict(sys.argv[1]).logits.tolist() == expected[index]
    except densenet_slim.UserError as error:
        return str(error)

keywords = json.loads(sys.argv[2])
models = [densenet_slim.load_model(**each) for each in keywords]
expected = [model.predict(sys.argv[1]).logits.tolist() for model in models]
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(json.dumps([[pool.apply_async(predict, (i, x)).get(120) for x in (0, 1)] for i in range(len(models))]))
"""


def test_heat_maps_are_those_of_the_named_or_the_predicted_class():
    checkpoint = make_model("ab")
    kernel = checkpoint.weights["tiny/logits/weights"]
    kernel -= kernel.mean(2, keepdims=True)
    kernel[..., 1] = -kernel[..., 0]
    model = densenet_slim.load_model(save_checkpoint(checkpoint, "run"))
    features = model._predictor.compute_features(PIXELS)
    maps = {name: model.compute_grad_cam(PIXELS, name, batch_size=2) for name in "ab"}
    for name, weights in zip("ab", kernel[0, 0].T, strict=True):
        for heat_map, activations in zip(maps[name], np.maximum(features @ weights, 0), strict=True):
            scaled = Image.fromarray(activations / (activations.max() or 1))
            np.testing.assert_allclose(heat_map, scaled.resize((16, 16), Image.Resampling.BILINEAR), atol=1e-4)
    expected = [maps[label][index] for index, label in enumerate(model.predict(PIXELS).labels)]
    np.testing.assert_array_equal(model.compute_grad_cam(PIXELS), expected)
    assert np.abs(maps["a"] - maps["b"]).max() > 0.5 and model.compute_grad_cam([]).shape == (0, 16, 16)
    with pytest.raises(UserError, match="no class 'c'; it has 'a', 'b'"):
        model.compute_grad_cam(PIXELS, "c")


@pytest.mark.parametrize("label_mode", ["single", "multi", "ordinal", "regression"])
def test_grad_cam_class_selects_the_overlay(label_mode):
    save_checkpoint(make_model("abc", label_mode=label_mode), "run")
    path, model = save_image(pathlib.Path("images/x.png"), PIXELS[0]), densenet_slim.load_model("run")
    for class_id, name in enumerate("ab"):
        classify_images(ClassifyOptions("run", grad_cam_dir="heat", grad_cam_class=name), [path])
        assert glob.glob("heat/*") == [f"heat/x.png.{class_id}.png"]
        expected = grad_cam.draw_overlay(PIXELS[0], model.compute_grad_cam(path, name)[0])
        assert np.abs(np.array(Image.open(f"heat/x.png.{class_id}.png"), int) - expected).mean() < 3
    assert model.compute_grad_cam(path).shape == (1, 16, 16)
    with pytest.raises(UserError, match="no class 'z'"):
        classify_images(ClassifyOptions("run", grad_cam_dir="other", grad_cam_class="z"), [path])
    with pytest.raises(UserError, match="--grad_cam_class needs --grad_cam_dir"):
        ClassifyOptions("run", grad_cam_class="a")


@pytest.mark.parametrize(("dtype", "low"), [(np.uint16, 0), (np.int16, -1000), (">u2", 100)])
def test_16_bit_arrays_are_scaled_by_the_models_window(dtype, low):
    model = densenet_slim.load_model(save_checkpoint(make_model(intensity_range=(low, low + 2550)), "run"))
    for pixels in (PIXELS, PIXELS[..., :1], PIXELS[0, ..., 0]):
        samples = (pixels.astype(int) * 10 + low).astype(dtype)
        np.testing.assert_array_equal(model.predict(samples).logits, model.predict(pixels).logits)


@pytest.mark.parametrize(("dtype", "offset"), [(np.uint16, 0), (np.int16, -1000)])
def test_without_a_window_16_bit_arrays_are_scaled_like_files(dtype, offset):
    model = densenet_slim.load_model(save_checkpoint(make_model(), "run"))
    samples = (PIXELS[0, ..., 0].astype(int) * 16 + offset).astype(dtype)
    path = save_image(pathlib.Path("image.tif"), samples.astype(np.int32) if offset else samples)
    np.testing.assert_array_equal(model.predict(samples).logits, model.predict(path).logits)


@pytest.mark.slow
@pytest.mark.skipif(not hardware.has_cpu_feature("avx2") or sys.platform != "linux", reason="needs AVX2 and fork")
def test_a_forked_process_predicts_or_names_the_remedy():
    require_format("onnx")
    require_format("tflite")
    names = "run", "exports/model.onnx", "exports/model.tflite", "exports/model.pb", "run"
    keywords = [{"checkpoint_path": str(FIXTURE / name)} for name in names]
    keywords[-1]["backend"] = "tensorflow"
    command = [sys.executable, "-c", FORK_PROGRAM, FIXTURE / "photos/0.png", json.dumps(keywords)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr[-2000:]
    kernels, onnx, tflite, *tensorflow = json.loads(process.stdout)
    assert kernels == [True, True] and onnx[1] is tflite[1] is True
    assert "load the model after the fork" in onnx[0] and "load the model after the fork" in tflite[0]
    assert all("TensorFlow was started before" in error and "spawn" in error for pair in tensorflow for error in pair)


def test_classify_keeps_an_edited_or_copied_output():
    save_checkpoint(make_model(), "run")
    paths, original = [save_image(pathlib.Path("x.png"), PIXELS[0])], pathlib.Path("out.csv")
    classify_images(ClassifyOptions("run", output_file=original), paths)
    edited = original.read_text() + "reviewed\n"
    for path in (pathlib.Path("copy.csv"), original):
        path.write_text(edited)
        with pytest.raises(UserError, match="did not write it or it was modified since"):
            classify_images(ClassifyOptions("run", output_file=path), paths)
        assert path.read_text() == edited


@pytest.mark.parametrize("name", ["a.safetensors", "a.h5", "a.PT", "a.keras", "a.mlmodel"])
def test_export_refuses_the_name_of_another_format(name):
    with pytest.raises(UserError, match="--output_file"):
        densenet_slim.export_model(checkpoint_path=save_checkpoint(make_model(), "run"), output_file=name)
    assert not os.path.exists(name)


def test_labels_have_one_line_for_each_class():
    names = ("a\nb", "c\r\nd", "e\u2028f")
    path, _ = run_export(save_checkpoint(make_model(names), "run"), "onnx")
    assert pathlib.Path(f"{path}.labels.txt").read_text("utf-8").splitlines() == ["0:a b", "1:c d", "2:e f"]
    assert densenet_slim.load_model(path).class_names == names


@pytest.mark.parametrize("arguments", [["train", "--help"], ["--help"]])
def test_help_is_silent_on_a_closed_pipe(arguments):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end) as pipe:
        command = [sys.executable, "-m", "densenet_slim", *arguments]
        process = subprocess.run(command, cwd=ROOT, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (141, "")
