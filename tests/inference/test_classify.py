"""Classify, from files to its outputs."""

import csv
import glob
import io
import json
import os

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from densenet_slim.inference.classification import classify_images
from densenet_slim.inference.image_files import predict_files
from densenet_slim.inference.options import ClassifyOptions
from densenet_slim.inference.predictor import create_predictor
from densenet_slim.utils import text
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import (
    NAMES,
    compute_reference_logits,
    make_image,
    make_model,
    read_csv,
    save_checkpoint,
    save_image,
)
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.export import replace_card, run_forked


@pytest.fixture(scope="module")
def model():
    return make_model()


@pytest.fixture
def photos(model, tmp_path):
    save_checkpoint(model, tmp_path / "run")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/.DS_Store").write_bytes(b"x")
    names = ["a/1.PNG", "b/1.PNG", "c.bmp", "фото.png"]
    for seed, name in enumerate(names):
        save_image(tmp_path / "photos" / name, make_image(seed))
    return [f"photos/{name}" for name in names]


@pytest.fixture(scope="module")
def logits(model):
    return compute_reference_logits(model, [make_image(seed) for seed in range(4)])


def test_csv_has_a_row_for_each_image(photos, logits):
    classify_images(ClassifyOptions("run", output_file="out/predictions.csv", batch_size=3), ["photos", photos[0]])
    rows = read_csv("out/predictions.csv")
    assert list(rows[0]) == ["path", "class_id", "label", "probability", "rank"]
    assert [(row["path"], int(row["class_id"])) for row in rows] == list(zip(photos, logits.argmax(1), strict=True))
    assert [float(row["probability"]) for row in rows] == pytest.approx(np.max(tf.nn.softmax(logits), 1), abs=1e-5)


def test_json_lines_and_text_rank_the_classes(photos, logits, capsys):
    classify_images(ClassifyOptions("run", output_format="jsonl", top_k=99), photos)
    for line, path, row in zip(capsys.readouterr().out.splitlines(), photos, logits, strict=True):
        prediction = json.loads(line)
        assert prediction["path"] == path
        assert [entry["label"] for entry in prediction["predictions"]] == [NAMES[k] for k in np.argsort(-row)]
    classify_images(ClassifyOptions("run"), photos[:1])
    path, *lines = capsys.readouterr().out.splitlines()
    assert path == photos[0]
    assert [line.split("%  ")[1] for line in lines] == [NAMES[k] for k in np.argsort(-logits[0])[:5]]


def test_multi_label_lists_every_present_class(photos, logits, model, tmp_path):
    thresholds = tuple(0.0 if k == logits[0].argmin() else 1.1 for k in range(len(NAMES)))
    save_checkpoint(replace_card(model, multi_label=True, thresholds=thresholds), tmp_path / "multi")
    classify_images(ClassifyOptions("multi", output_file="all.csv"), photos[:1])
    probabilities = [float(row["probability"]) for row in read_csv("all.csv")]
    assert probabilities == pytest.approx(sorted(tf.sigmoid(logits[0]).numpy(), reverse=True), abs=1e-5)
    classify_images(ClassifyOptions("multi", output_file="top.csv", top_k=1, grad_cam_dir="heat"), photos[:1])
    rows = [(int(row["class_id"]), row["present"]) for row in read_csv("top.csv")]
    assert rows == [(logits[0].argmax(), "0"), (logits[0].argmin(), "1")]
    assert glob.glob("*", root_dir="heat") == [f"1.PNG.{logits[0].argmin()}.png"]


def test_overlays_of_files_with_one_name_do_not_collide(photos, logits, tmp_path):
    classify_images(ClassifyOptions("run", grad_cam_dir="heat"), ["photos"])
    expected = {f"{path.removeprefix('photos/')}.{k}.png" for path, k in zip(photos, logits.argmax(1), strict=True)}
    written = {
        str(path.relative_to(tmp_path / "heat")): Image.open(path).size for path in tmp_path.glob("heat/**/*.png")
    }
    assert written == dict.fromkeys(expected, (224, 224))


@pytest.mark.slow
def test_unreadable_files_are_named_and_the_rest_are_classified(photos, tmp_path):
    (tmp_path / "photos/0 empty.jpg").write_bytes(b"")
    (tmp_path / "photos/cut.png").write_bytes((tmp_path / photos[0]).read_bytes()[:100])
    flags = ["--checkpoint_path=run", "--output_file=out.csv", "--batch_size=1", "--grad_cam_dir=heat"]
    process = run_forked("classify_images.py", *flags, "photos", "gone.jpg")
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert all(part in process.stderr for part in ("0 empty.jpg", "cut.png", "gone.jpg", "error: 3 of 7 files"))
    assert [row["path"] for row in read_csv("out.csv")] == photos


def test_a_failure_leaves_the_earlier_output_file_unchanged(photos, tmp_path):
    classify_images(ClassifyOptions("run", output_file="out.csv"), photos[:1])
    earlier = (tmp_path / "out.csv").read_text()
    (tmp_path / "heat").mkdir()
    (tmp_path / "heat/b").write_text("blocks the second overlay's directory")
    with pytest.raises(FileExistsError):
        classify_images(ClassifyOptions("run", output_file="out.csv", grad_cam_dir="heat", batch_size=1), photos)
    assert (tmp_path / "out.csv").read_text() == earlier and not list(tmp_path.glob(".staging*"))


def test_the_output_file_may_be_a_symbolic_link_or_a_pipe(photos):
    os.symlink("target.csv", "link.csv")
    classify_images(ClassifyOptions("run", output_file="link.csv"), photos)
    assert os.path.islink("link.csv") and [row["path"] for row in read_csv("target.csv")] == photos
    os.mkfifo("pipe.csv")
    with open(os.open("pipe.csv", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe, open("target.csv", "rb") as expected:
        classify_images(ClassifyOptions("run", output_file="pipe.csv"), photos)
        assert pipe.read() == expected.read()


def test_all_encodings_give_the_same_prediction(model, tmp_path):
    clean = Image.fromarray(make_image(5, 40)[:30])
    gray, exif = clean.convert("L"), Image.Exif()
    exif[0x0112] = 6
    groups = [
        [
            ("clean.png", clean, {}),
            ("png.jpg", clean, {"format": "PNG"}),
            ("turned.JPG", clean.rotate(90, expand=True), {"exif": exif, "quality": 98}),
            ("cmyk.jpg", clean.convert("CMYK"), {"quality": 98}),
            ("alpha.png", clean.convert("RGBA"), {}),
            ("palette.png", clean.quantize(), {}),
            *((f"other.{format}", clean, {"lossless": True}) for format in ("webp", "bmp", "tiff")),
        ],
        [
            ("gray.png", gray.convert("RGB"), {}),
            ("one.png", gray, {}),
            ("16.png", np.asarray(gray, np.uint16) * 257, {}),
            ("12.tiff", np.asarray(gray, np.uint16) * 16, {}),
        ],
    ]
    predictor = create_predictor(model)
    for group in groups:
        paths = [save_image(tmp_path / name, image, **save_options) for name, image, save_options in group]
        (batch,) = predict_files(predictor, paths, 16)
        assert batch.paths == paths and len(set(batch.logits.argmax(1))) == 1
        assert np.abs(batch.pixels.astype(int) - batch.pixels[0]).mean((1, 2, 3)).max() < 3


def test_names_stay_text_everywhere(photos, model, tmp_path, capsys):
    save_checkpoint(replace_card(model, class_names=("\x1b[2Jx\ny", *NAMES[1:])), tmp_path / "odd")
    os.rename(photos[0], path := os.fsdecode(b"=cmd\xff.png"))
    for output in (None, "out.csv", "out.jsonl"):
        classify_images(ClassifyOptions("odd", output_file=output, top_k=7), [path])
    stdout = capsys.readouterr().out
    assert "\\x1b[2Jx\\ny" in stdout and "\x1b" not in stdout and len(stdout.splitlines()) == 8
    assert {"'=1+1", "'=cmd\\udcff.png"} <= {cell for row in read_csv("out.csv") for cell in row.values()}
    assert json.loads((tmp_path / "out.jsonl").read_text("utf-8"))["path"] == path


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.text("=+-@\t\r\n\"', 1a猫\x1b", min_size=1))
def test_no_cell_is_a_formula_and_no_text_is_lost(name):
    text.write_csv(file := io.StringIO(newline=""), [[name]])
    ((cell,),) = csv.reader(io.StringIO(file.getvalue(), newline=""))
    assert cell in (name, "'" + name)
    assert not cell.lstrip().startswith(("=", "+", "-", "@")) or cell[1:].isdigit()
    assert text.escape_unprintable(name).isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", []), "name the image files"),
        ((None, ["photos"]), "--checkpoint_path is required"),
        (("run", ["gone"]), "gone: no such file"),
        (("run", ["run"]), "run contains no images"),
        (("gone", ["photos"]), "no checkpoint at"),
        (("run", ["photos"], "out.xlsx"), "end it in .csv or .jsonl"),
        (("run", ["photos"], "photos/c.bmp", "csv"), "is also the input"),
        (("run", ["photos"], None, None, 0), "--top_k must be at least 1"),
    ],
)
def test_bad_input_names_its_cause(photos, arguments, message):
    with pytest.raises(UserError, match=message):
        path, paths, *others = arguments
        options = dict(zip(("output_file", "output_format", "top_k"), others, strict=False))
        classify_images(ClassifyOptions(path or "", **options), paths)
