"""Eval, classify, the Python API and the code in docs/export.md give the same predictions."""

import pathlib
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import densenet_slim
from densenet_slim.inference import image_files
from densenet_slim.inference.classification import classify_images
from densenet_slim.inference.options import ClassifyOptions
from densenet_slim.transforms.transform import Transform
from tests.helpers.evaluation import (
    ROOT,
    SPEC,
    make_card,
    make_image,
    make_model,
    read_csv,
    save_checkpoint,
    save_image,
)
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.export import FILES, replace_card, run_export

_, LOADER, *SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)
PREAMBLE = (ROOT / "scripts/load_pixels.py").read_text() + LOADER.replace("from load_pixels import load_pixels", "")
INTENSITY_RANGE = (0.0, 4095.0)
TRANSFORMS = {
    "stretch": Transform(16, geometry="stretch", crop_fraction=1),
    "stretch_gray": Transform(16, 1, "stretch", crop_fraction=1),
    "stretch_legacy": Transform(16, geometry="stretch", interpolation="legacy"),
    "resize_crop": Transform(16),
    "resize_crop_bilinear_gray": Transform(16, 1, interpolation="bilinear"),
    "resize_crop_legacy": Transform(16, short_side=19, interpolation="legacy"),
    "crop_or_pad": Transform(16, geometry="crop_or_pad"),
    "pad": Transform(16, geometry="pad"),
    "pad_tall_gray": Transform((21, 12), 1, "pad"),
    "pad_wide_legacy": Transform((12, 21), geometry="pad", interpolation="legacy"),
    "stretch_wide": Transform((12, 21), geometry="stretch"),
    "resize_crop_tall": Transform((21, 12)),
    "resize_crop_wide_legacy": Transform((12, 21), short_side=19, interpolation="legacy"),
    "crop_or_pad_wide": Transform((12, 21), geometry="crop_or_pad"),
}


def write_photos(directory, count):
    """Writes non-square images: JPEG, rotated JPEG, gray, translucent and 12-bit, in turn. Returns their paths."""
    random, paths, exif = np.random.default_rng(0), [], Image.Exif()
    exif[0x0112] = 6
    for index in range(count):
        height, width = random.choice(np.arange(11, 60), 2, replace=False)
        pixels = make_image(index, 60)[:height, :width] // 2 + random.integers(0, 128, (height, width, 3), np.uint8)
        suffix, pixels, settings = [
            ("jpg", pixels, {}),
            ("jpg", pixels, {"exif": exif}),
            ("png", pixels[..., 0], {}),
            ("png", np.dstack([pixels, 255 - pixels[..., 0] // 2]), {}),
            ("png", pixels[..., 1].astype(np.uint16) * 4, {}),  # alone, it would be read as 10-bit
        ][index % 5]
        paths.append(save_image(pathlib.Path(directory, "ab"[index % 2], f"{index}.{suffix}"), pixels, **settings))
    return paths


def compute_all_probabilities(checkpoint, directory, paths):
    """Returns the probabilities [len(paths), classes] of each route, by its name."""
    result = densenet_slim.evaluate_model(checkpoint_path=checkpoint, dataset_dir=directory, report=False)
    scores = {f"{directory}/{row['path']}": row for row in read_csv(f"{result.eval_dir}/scores.csv")}
    classify_images(ClassifyOptions(checkpoint, output_file="all.csv", top_k=9), paths)
    classified = {(row["path"], row["label"]): float(row["probability"]) for row in read_csv("all.csv")}
    model = densenet_slim.load_model(checkpoint)
    routes = {
        "eval": [[float(scores[path][f"probability:{name}"]) for name in model.class_names] for path in paths],
        "classify": [[classified[path, name] for name in model.class_names] for path in paths],
        "paths": model.predict(paths).probabilities,
        "PIL": model.predict(map(Image.open, paths)).probabilities,
    }
    for format in FILES:
        run_export(checkpoint, format)
    assert len(SNIPPETS) == 5
    shutil.copy(paths[0], "photo.jpg")
    exec(PREAMBLE, names := {})
    all_pixels = [names["load_pixels"](path, names["card"]) for path in paths]
    for snippet in SNIPPETS:
        exec(PREAMBLE + snippet, names := {})
        assert tuple(names["labels"]) == model.class_names
        name, statement = snippet.split()[1], snippet.strip().rpartition("\n\n")[2]  # the part that predicts
        routes[name + str(len(routes))] = rows = []
        for path, pixels in zip(paths, all_pixels, strict=True):
            exec(statement.replace('"photo.jpg"', repr(path)), names := names | {"pixels": pixels})
            rows.append(np.asarray(names["predictions"])[0])
    return {name: np.array(rows) for name, rows in routes.items()}


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    """The directory of 60 photos, and their paths."""
    directory = tmp_path_factory.mktemp("photos")
    return directory, write_photos(directory, 60)


@pytest.fixture(scope="module")
def paths(photo_directory):
    return photo_directory[1][:20]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_documented_preprocessing_gives_the_models_pixels(paths, name):
    card = make_card(SPEC, TRANSFORMS[name], ("a", "b"), intensity_range=INTENSITY_RANGE)
    pathlib.Path("model.pb.card.json").write_text(card.to_json())
    shutil.copy(paths[0], "photo.jpg")
    exec(PREAMBLE, names := {})
    ((_, batch, _),) = image_files.read_batches(card, paths, len(paths))
    for path, expected in zip(paths, batch, strict=True):
        pixels = names["load_pixels"](path, names["card"])
        assert pixels.shape == (1, *expected.shape)
        np.testing.assert_allclose(pixels[0], expected, atol=2, err_msg=path)  # two passes, each rounded
        assert np.abs(pixels[0] - expected).mean() < 0.1, path


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stretch", "pad_tall_gray"])
def test_every_route_gives_the_same_predictions(photo_directory, name):
    pytest.importorskip("cv2")
    model, (directory, paths) = make_model("ab", intensity_range=INTENSITY_RANGE, temperature=0.8), photo_directory
    save_checkpoint(replace_card(model, transform=TRANSFORMS[name]), "run")
    routes = compute_all_probabilities("run", directory, paths)
    assert routes["eval"][:, 0].std() > 0.01
    for route, probabilities in routes.items():
        np.testing.assert_allclose(probabilities, routes["eval"], atol=2e-4, err_msg=route)
        assert (probabilities.argmax(1) == routes["eval"].argmax(1)).all(), route


def test_high_bit_depth_images_are_scaled_by_the_cards_range():
    save_checkpoint(make_model("ab", intensity_range=INTENSITY_RANGE), "run")
    samples = np.full((16, 16), 900, np.uint16)
    path, model = save_image(pathlib.Path("deep.png"), samples), densenet_slim.load_model("run")
    expected = model.predict(np.full((16, 16), 56, np.uint8)).probabilities[0]
    np.testing.assert_allclose(model.predict([path, Image.fromarray(samples)]).probabilities, [expected] * 2, atol=1e-6)
    classify_images(ClassifyOptions("run", output_file="out.csv"), [path])
    assert float(read_csv("out.csv")[0]["probability"]) == pytest.approx(expected.max(), abs=1e-6)


@pytest.mark.slow
def test_image_bytes_predicts_as_the_api_does(paths):
    """The model has a padded, non-square input, a temperature, and a threshold that selects class 1 for 5 of 20."""
    model = make_model("ab", intensity_range=INTENSITY_RANGE, temperature=0.4)
    model = replace_card(model, transform=Transform((12, 21), geometry="pad"))
    probabilities = densenet_slim.load_model(save_checkpoint(model, "initial")).predict(paths).probabilities[:, 1]
    threshold = float(np.sort(probabilities)[14:16].mean())
    save_checkpoint(replace_card(model, thresholds=(1 - threshold, threshold)), "run")
    path, summary = run_export("run", "saved_model")
    assert "[N, 12, 21, 3]" in summary and "temperature 0.4" in summary and f">= {threshold:.6g}" in summary
    signatures, expected = tf.saved_model.load(path).signatures, densenet_slim.load_model("run").predict(paths)
    outputs = signatures["image_bytes"](image_bytes=tf.stack(list(map(tf.io.read_file, paths))))
    np.testing.assert_allclose(outputs["logits"], expected.logits, atol=1e-4)
    np.testing.assert_allclose(outputs["predictions"], expected.probabilities, atol=1e-4)
    assert [label.decode() for label in outputs["label"].numpy()] == expected.labels and expected.labels.count("b") == 5
    shutil.copy(f"{path}.card.json", "model.pb.card.json")
    shutil.copy(paths[0], "photo.jpg")
    exec(PREAMBLE, names := {})
    assert [names["select_class"](row, names["card"]) for row in outputs["predictions"]] == expected.class_ids.tolist()
    Image.new("CMYK", (20, 20)).save("cmyk.jpg")
    with pytest.raises(tf.errors.InvalidArgumentError, match="CMYK"):
        signatures["image_bytes"](image_bytes=tf.io.read_file("cmyk.jpg")[None])
