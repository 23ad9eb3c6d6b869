"""Eval from a checkpoint and records to its files."""

import dataclasses
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.checkpoints import storage
from densenet_slim.checkpoints.class_mapping import get_default_class_names
from densenet_slim.evaluation import evaluator
from densenet_slim.evaluation.options import EvalOptions
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import (
    NAMES,
    ROOT,
    compute_reference_logits,
    convert_rows,
    make_data,
    make_image,
    make_model,
    read_csv,
    save_checkpoint,
    save_image,
)
from tests.helpers.evaluation import isolated_directories as isolated_directories

COUNTS = {"train": 7, "validation": 8, "test": 23}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("eval"), COUNTS)


@pytest.fixture(scope="module")
def model():
    return make_model()


@pytest.fixture
def options(data, model, tmp_path):
    save_checkpoint(model, tmp_path / "run")
    return EvalOptions(checkpoint_path=str(tmp_path / "run"), dataset_dir=data[0], report=False)


def run_eval(options, **changes):
    return evaluator.evaluate_model(dataclasses.replace(options, **changes)).metrics


def read_scalars(directory):
    paths = sorted(str(path) for path in directory.glob("events.*"))
    events = map(tf.compat.v1.Event.FromString, tf.data.TFRecordDataset(paths).as_numpy_iterator())
    return {(event.step, value.tag): value.simple_value for event in events for value in event.summary.value}


@pytest.mark.slow
def test_every_image_is_scored_once_whatever_the_batch_size(options, data, model, tmp_path):
    names = [name for name, row in data[1].items() if row[0] == "test"]
    labels, pixels = (np.array([data[1][name][part] for name in names]) for part in (1, 2))
    logits = compute_reference_logits(model, pixels)
    for batch_size in (1, 7, 100):
        results = run_eval(options, batch_size=batch_size)
        assert results["count"] == 23
        assert results["accuracy"] == np.mean(logits.argmax(1) == labels)
        assert results["recall_5"] == np.mean(tf.math.in_top_k(labels, logits, 5))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        assert results["loss"] == pytest.approx(np.mean(losses), abs=1e-5)
        rows = read_csv(tmp_path / "run/eval_test/scores.csv")
        predictions = sorted((os.path.basename(row["path"]), int(row["class_id"]), int(row["true_id"])) for row in rows)
        assert predictions == sorted(zip(names, logits.argmax(1), labels, strict=True))


def test_slim_log_lines_summary_tags_and_defaults(options, tmp_path, capsys):
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    results, directory = run_eval(options), tmp_path / "run/eval_test"
    stderr = capsys.readouterr().err
    assert "Using the test split" in stderr and str(directory) in stderr
    assert float(re.search(r"eval/Accuracy\[(.*?)\]", stderr)[1]) == pytest.approx(results["accuracy"])
    assert float(re.search(r"eval/Recall_5\[(.*?)\]", stderr)[1]) == pytest.approx(results["recall_5"])
    tags = {(10, "eval/Accuracy"): results["accuracy"], (10, "eval/Recall_5"): results["recall_5"]}
    assert read_scalars(directory) == pytest.approx(tags)
    assert json.loads((directory / "metrics.json").read_text())["accuracy"] == results["accuracy"]
    assert [row["label"] for row in read_csv(directory / "classes.csv")][:3] == ["<b>x</b>", "'=1+1", "$x^$ 猫"]
    run_eval(options, eval_dir=options.checkpoint_path)  # slim's default
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({"dataset_split_name": "validation"}, 8),
        ({"dataset_split_name": "all", "batch_size": 5}, 38),
        ({"dataset_split_name": "all", "batch_size": 5, "max_num_batches": 2}, 10),
        ({"max_num_batches": 9}, 23),
    ],
)
def test_splits_and_limits(options, changes, count):
    assert run_eval(options, eval_dir="out", **changes)["count"] == count
    assert len({row["path"] for row in read_csv("out/scores.csv")}) == count


def test_the_default_split_falls_back_to_validation_but_not_train(options, tmp_path):
    assert (
        run_eval(options, dataset_dir=make_data(tmp_path / "a", {"train": 7, "validation": 3})[0])["split"]
        == "validation"
    )
    with pytest.raises(UserError, match="no test or validation split; pass --dataset_split_name=train"):
        run_eval(options, dataset_dir=str(ROOT / "tests/fixtures/records-v1/multi-label"))


def test_slims_1001_class_records_map_to_1000_class_weights(tmp_path):
    model, pixels = make_model(get_default_class_names(1000)), [make_image(seed) for seed in range(6)]
    save_checkpoint(model, tmp_path / "run")
    (tmp_path / "records").mkdir()
    with tf.io.TFRecordWriter("records/validation-00000-of-00001") as writer:
        for image, class_id in zip(pixels, compute_reference_logits(model, pixels).argmax(1), strict=True):
            feature = {
                "image/encoded": {"bytes_list": {"value": [tf.io.encode_png(image).numpy()]}},
                "image/class/label": {"int64_list": {"value": [int(class_id) + 1]}},
            }
            writer.write(tf.train.Example(features={"feature": feature}).SerializeToString())
    for offset in (0, 1):
        options = EvalOptions(
            checkpoint_path="run", dataset_dir="records", dataset_name="imagenet", labels_offset=offset, report=False
        )
        assert evaluator.evaluate_model(options).accuracy == 1


def test_averaged_weights_are_used_where_kept(options, tmp_path):
    plain = run_eval(options)
    averages = {name + storage.EMA_SUFFIX: value for name, value in make_model().weights.items()}
    save_checkpoint(make_model(seed=1), tmp_path / "run", 20, averages)
    averaged, raw = run_eval(options), run_eval(options, moving_average_decay=0)
    assert (averaged["averaged"], averaged["step"], averaged["loss"]) == (True, 20, plain["loss"])
    assert not raw["averaged"] and raw["loss"] != plain["loss"]


def test_multi_label_uses_the_cards_thresholds(tmp_path, capsys):
    rows = [["path", "a", "b", "c", "split"]]
    rows += [
        [save_image(tmp_path / f"{n}.png", make_image(n)), n % 2, 1, "" if n < 4 else n % 2, "test"] for n in range(9)
    ]
    save_checkpoint(make_model("bac", multi_label=True, thresholds=(0.0, 1.1, 0.5)), tmp_path / "run")
    results = evaluator.evaluate_model(
        EvalOptions(checkpoint_path="run", dataset_dir=convert_rows(tmp_path, rows))
    ).metrics
    b, a, c = results["classes"]
    assert (b["recall"], b["auroc"], a["recall"], a["threshold"], c["support"], c["negatives"]) == (
        1,
        None,
        0,
        1.1,
        2,
        3,
    )
    assert results["auroc"] == pytest.approx((a["auroc"] + c["auroc"]) / 2)
    assert "eval/AUROC[" in capsys.readouterr().err
    assert [row["true:c"] for row in read_csv("run/eval_test/scores.csv")].count("") == 4
    page = (tmp_path / "run/eval_test/report.html").read_text()
    assert "ROC and precision-recall curves" in page and "False negative: labeled present" in page


def test_follow_scores_each_new_checkpoint_and_survives_a_corrupt_one(options, model, tmp_path, monkeypatch, capsys):
    def write_checkpoints(_):
        monkeypatch.setattr(evaluator, "sleep", lambda _: None)
        for step in (30, 40, 50):
            save_checkpoint(model, tmp_path / "run", step)
        (tmp_path / "run/model.ckpt-40.data-00000-of-00001").write_bytes(b"")

    save_checkpoint(model, tmp_path / "run", 20)
    monkeypatch.setattr(evaluator, "sleep", write_checkpoints)
    assert run_eval(options, follow=True, follow_timeout_secs=0.2)["step"] == 50
    assert sorted({step for step, _ in read_scalars(tmp_path / "run/eval_test")}) == [20, 30, 50]
    assert "model.ckpt-40 is corrupt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "message"), [("later", "no checkpoint in"), ("run/model.ckpt-10", "needs a training directory")]
)
def test_follow_without_checkpoints(options, path, message):
    with pytest.raises(UserError, match=message):
        evaluator.evaluate_model(dataclasses.replace(options, checkpoint_path=path, follow=True, follow_timeout_secs=0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"checkpoint_path": "nowhere"}, "no checkpoint at"),
        ({"checkpoint_path": "."}, "no checkpoint in"),
        ({"checkpoint_path": "other"}, "the classes disagree"),
        ({"checkpoint_path": "multi"}, "the model is multi-label"),
        ({"dataset_dir": "nowhere"}, "does not exist"),
        ({"dataset_dir": None}, "--dataset_dir is required"),
        ({"dataset_split_name": "dev"}, "no split 'dev'"),
        ({"batch_size": 0}, "--batch_size must be at least 1"),
        ({"eval_dir": "run/checkpoint/below"}, "another --eval_dir"),
        ({"model_name": "densenet121"}, "holds tiny"),
        ({"moving_average_decay": 0.9}, "no moving averages"),
        ({"eval_image_size": 1}, "at least 2 pixels"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_no_metrics(options, model, tmp_path, changes, message):
    for directory, card in {"other": {"names": "pqrstuv"}, "multi": {"multi_label": True}}.items():
        save_checkpoint(make_model(**card), tmp_path / directory)
    with pytest.raises(UserError, match=message):
        run_eval(options, **changes)
    assert not list(tmp_path.rglob("metrics.json"))


@pytest.mark.slow
def test_a_slim_command_line(options, tmp_path):
    flags = "--alsologtostderr --eval_dir=out --dataset_split_name=test --eval_image_size=12 --batch_size=10 "
    flags += "--num_preprocessing_threads=4 --data_format=NCHW --master= --labels_offset=0 --noreport"
    command = [sys.executable, ROOT / "eval_image_classifier.py", "--checkpoint_path=run", *flags.split()]
    process = subprocess.run([*command, f"--dataset_dir={options.dataset_dir}"], capture_output=True, text=True)
    assert process.returncode == 0 and "eval/Accuracy[" in process.stderr, process.stderr
    results = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (results["count"], results["transform"]["size"], len(results["classes"])) == (23, 12, len(NAMES))
    refused = subprocess.run([*command, "--quantize"], capture_output=True, text=True)
    assert refused.returncode and "--int8" in refused.stderr


@pytest.mark.parametrize("script", ["eval_image_classifier.py", "classify_images.py"])
def test_help_needs_no_tensorflow(script):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / script, "--help"], capture_output=True, text=True
    )
    assert "--checkpoint_path" in process.stdout and "tensorflow" not in process.stderr
