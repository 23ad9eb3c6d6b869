"""Eval, classify and export replace only their own outputs, and eval reads data as the converter does."""

import os
import pathlib

import numpy as np
import pytest
import tensorflow as tf

import densenet_slim
from densenet_slim.inference.classification import classify_images
from densenet_slim.inference.options import ClassifyOptions
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.evaluation import make_image, make_model, read_csv, save_checkpoint, save_image


@pytest.fixture(autouse=True)
def workspace(tmp_path, isolated_directories):
    save_checkpoint(make_model("ab"), "run")
    paths = [save_image(pathlib.Path(f"photos/{'ab'[seed % 2]}/{seed}.png"), make_image(seed)) for seed in range(12)]
    rows = [f"{tmp_path / path},{path.split('/')[1]}\n" for path in paths]
    pathlib.Path("classes.csv").write_text("path,label\n" + "".join(rows))


def run_eval(**flags):
    return densenet_slim.evaluate_model(**{"checkpoint_path": "run", "dataset_dir": "photos", "report": False} | flags)


def run_classify(*paths, **options):
    classify_images(ClassifyOptions("run", **options), paths or ["photos"])


def run_export(output_file, **flags):
    densenet_slim.export_model(checkpoint_path="run", output_file=output_file, **flags)


def read_files():
    return {
        path: path.read_bytes() for path in pathlib.Path().rglob("*") if path.is_file() and path.parts[0] != "cache"
    }


@pytest.mark.parametrize(
    "run_command",
    [
        lambda: run_eval(dataset_dir="classes.csv", eval_dir="."),
        lambda: run_eval(eval_dir="."),
        lambda: run_eval(eval_dir="photos/a"),
        lambda: run_eval(eval_dir="notes", report=True),
        lambda: run_classify(output_file="classes.csv"),
        lambda: run_classify(output_file="run/model.ckpt-10.json", output_format="jsonl"),
        lambda: run_classify(output_file="run/model.ckpt-10.data-00000-of-00001", output_format="csv"),
        lambda: run_classify(grad_cam_dir="photos"),
        lambda: run_classify(grad_cam_dir="photos/heat"),
        lambda: run_classify("photos/a/0.png", grad_cam_dir="photos/b"),
        lambda: run_export("data/images_train_00000-of-00001.tfrecord", dataset_dir="data"),
        lambda: run_export("notes/other.pb"),
        lambda: run_export("notes/model.pb"),
    ],
)
def test_no_command_replaces_an_input_or_a_file_that_it_did_not_write(run_command):
    densenet_slim.convert_dataset(source="photos", dataset_dir="data")
    os.mkdir("notes")
    for name in ("report.html", "other.pb", "model.pb.labels.txt"):
        pathlib.Path("notes", name).write_text("the user's")
    before = read_files()
    with pytest.raises(UserError, match="the input|did not write it|directory of their own"):
        run_command()
    assert read_files() == before


def test_noreport_keeps_an_unrelated_report():
    os.mkdir("out")
    pathlib.Path("out/report.html").write_text("the user's")
    run_eval(eval_dir="out")
    assert pathlib.Path("out/report.html").read_text() == "the user's"


@pytest.mark.slow
def test_a_rerun_replaces_its_own_outputs():
    for seed in (1, 2):
        save_checkpoint(make_model("ab", seed), "run")
        run_eval(eval_dir="out")
        for name in ("out/p.csv", "out/p.jsonl", "out/p.txt"):
            run_classify(output_file=name, grad_cam_dir="heat")
    expected = {f"{row['path'].removeprefix('photos/')}.{row['class_id']}.png" for row in read_csv("out/p.csv")}
    assert {str(path.relative_to("heat")) for path in pathlib.Path("heat").rglob("*.png")} == expected


def test_an_edited_output_is_not_replaced():
    run_classify(output_file="out.csv")
    pathlib.Path("out.csv").write_text(pathlib.Path("out.csv").read_text() + "corrected.png,0,a,1,1\n")
    with pytest.raises(UserError, match="modified since"):
        run_classify(output_file="out.csv")


@pytest.mark.slow
def test_the_outputs_have_no_absolute_image_path(tmp_path):
    run_eval(dataset_dir="classes.csv", dataset_split_name="all", eval_dir="out", report=True)
    paths = [row["path"] for row in read_csv("out/scores.csv")]
    assert len(paths) == 12 and all(os.path.isfile(path) for path in paths)
    for name in ("scores.csv", "classes.csv", "report.html"):
        assert str(tmp_path) not in pathlib.Path("out", name).read_text("utf-8")


def test_eval_takes_the_converters_flags():
    rows = [f"photos/{'ab'[seed % 2]}/{seed}.png,{'1' * (seed % 2)},{'1' * (seed < 4)}\n" for seed in range(12)]
    pathlib.Path("findings.csv").write_text("path,a,b\n" + "".join(rows))
    save_checkpoint(make_model("ab", multi_label=True), "run")
    with pytest.raises(UserError, match="--blank_labels"):
        run_eval(dataset_dir="findings.csv")
    result = run_eval(dataset_dir="findings.csv", blank_labels="negative")
    assert [(row["support"], row["negatives"]) for row in result.metrics["classes"]] == [(6, 6), (4, 8)]


def test_eval_names_a_record_whose_image_is_corrupt():
    save_checkpoint(make_model(tuple(map(str, range(10)))), "run")
    os.mkdir("records")
    encoded = tf.io.encode_png(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).numpy()
    with tf.io.TFRecordWriter("records/cifar10_test.tfrecord") as writer:
        for data in (encoded, encoded[:200] + bytes(100) + encoded[300:]):
            features = {"image/encoded": {"bytes_list": {"value": [data]}}}
            features |= {"image/class/label": {"int64_list": {"value": [0]}}}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    with pytest.raises(UserError, match=r"cifar10_test.tfrecord, record 1"):
        run_eval(dataset_dir="records", dataset_name="cifar10")


@pytest.mark.slow
def test_eval_skips_an_unlabeled_test_split():
    import tensorflow_datasets as tfds

    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["a", "b"])}
    splits = {
        split: [(index, {"image": make_image(index), "label": label}) for index in range(3)]
        for split, label in (("validation", 1), ("test", -1))
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        "scans", "1.0.0", tfds.features.FeaturesDict(features), splits, data_dir="tfds"
    )
    assert run_eval(dataset_dir="tfds", dataset_name="tfds:scans").metrics["split"] == "validation"
