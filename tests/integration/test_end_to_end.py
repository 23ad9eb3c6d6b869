"""The product as users call it: slim's command lines and the launch scripts."""

import json
import os
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

from densenet_slim.checkpoints import loading
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.data import factory
from densenet_slim.nets import functional, nets_factory
from tests.helpers.data import encode_image, make_noise, make_slim_example, private_cache, run_convert, write_records  # noqa: F401
from tests.helpers.training import (
    ROOT,
    TINY,
    fork_script,
    fork_training,
    read_tensors,
    run_command_line,
    run_training,
    start_script,
    start_training,
    wait_for_exit,
)


@pytest.fixture(scope="module")
def fashion_records(tmp_path_factory):
    return run_convert(ROOT / "sample", tmp_path_factory.mktemp("fashion") / "records", "fashion_mnist")


def decode_split(directory, split, channels):
    dataset = factory.get_dataset(None, split, str(directory))
    return np.stack([tf.io.decode_png(png, channels) for png in dataset.all_encoded()]), dataset.labels


@pytest.mark.slow
def test_slims_command_lines_on_slims_records(fashion_records, tmp_path):
    for split in ("train", "test"):
        images, labels = decode_split(fashion_records, split, 3)
        images = np.pad(images[:700], [(0, 0), (2, 2), (2, 2), (0, 0)])
        examples = [
            make_slim_example(encode_image(image), int(label), size=(32, 32))
            for image, label in zip(images, labels, strict=False)
        ]
        write_records(tmp_path / f"cifar10_{split}.tfrecord", examples)
    common_flags = {"dataset_name": "cifar10", "dataset_dir": tmp_path, "model_name": TINY, "alsologtostderr": True}
    data_flags = common_flags | {"preprocessing_name": "cifarnet"}
    directory, frozen_path = tmp_path / "run", tmp_path / "frozen.pb"
    optimizer_flags = {
        "optimizer": "momentum",
        "learning_rate": 0.1,
        "weight_decay": 0.0004,
        "num_epochs_per_decay": 200,
    }
    output = wait_for_exit(
        start_script(
            "train_image_classifier.py", train_dir=directory, max_number_of_steps=150, **optimizer_flags, **data_flags
        )
    )
    assert "Recipe: slim" in output and re.search(r"global step 150: loss = \d\.\d{4} \(\d\.\d{3} sec/step\)", output)
    output = wait_for_exit(
        fork_script(
            "eval_image_classifier.py",
            checkpoint_path=directory,
            eval_dir=directory,
            dataset_split_name="test",
            **data_flags,
        )
    )
    accuracy = json.loads((directory / "metrics.json").read_text())["accuracy"]
    assert accuracy > 0.2 and "eval/Accuracy[" in output
    wait_for_exit(
        fork_script("export_inference_graph.py", checkpoint_path=directory, output_file=frozen_path, **common_flags)
    )
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(frozen_path.read_bytes()), name="")
        assert (session.run("predictions:0", {"input:0": images}).argmax(1) == labels[:700]).mean() == accuracy
    events = [event for path in directory.glob("events.*") for event in tf.compat.v1.train.summary_iterator(str(path))]
    assert {"total_loss", "learning_rate", "eval/Accuracy"} <= {
        value.tag for event in events for value in event.summary.value
    }


@pytest.mark.slow
def test_slim_restores_our_checkpoints(color_records, tmp_path):
    saved_tensors = run_training(color_records, tmp_path, num_epochs=1)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        nets_factory.get_network_fn(TINY, 3)(tf.zeros([1, 16, 16, 3]))
        slim.assign_from_checkpoint_fn(str(tmp_path / "model.ckpt-6"), slim.get_model_variables())(session)
        assert all(
            (session.run(variable) == saved_tensors[variable.op.name]).all() for variable in slim.get_model_variables()
        )


@pytest.mark.slow
def test_moving_statistics_converge_in_a_short_run(fashion_records, tmp_path):
    run_training(fashion_records, tmp_path, model_name="densenet_bc_16_8", batch_size=32, max_number_of_steps=200)
    model, (images, labels) = (
        loading.load_checkpoint(str(tmp_path), LoadOptions()),
        decode_split(fashion_records, "test", 1),
    )

    def compute_accuracy(is_training):
        def compute_logits():
            inputs = model.card.transform.normalize(images)
            return functional.apply(model.card.spec, model.weights, inputs, functional.Mode(is_training)).logits

        return (np.argmax(tf.function(compute_logits, autograph=False)(), 1) == labels).mean()

    moving_accuracy, batch_accuracy = compute_accuracy(False), compute_accuracy(True)
    assert moving_accuracy > 0.7 and abs(moving_accuracy - batch_accuracy) <= 0.02


@pytest.mark.parametrize(
    ("start", "flags", "message"),
    [
        (start_training, {"model_name": "densenet_bc_20_12"}, "must be a positive multiple of 6; try 16 or 22"),
        (fork_training, {"num_clones": 3}, "--num_clones=3, but there are"),
        (start_training, {"checkpoint_path": "nowhere"}, "no checkpoint at"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_one_line(color_records, tmp_path, start, flags, message):
    output = wait_for_exit(start(color_records, tmp_path, **flags), 1)
    assert output.startswith("error: ") and output.count("\n") == 1 and message in output


def start_shell_script(script, *arguments, python=sys.executable):
    command = [ROOT / "scripts" / script, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"PYTHON": python}, stdout=-1, stderr=-2, text=True)


def record_command_line(script, *arguments):
    """Returns the Python command that a shell script would run."""
    recorder = pathlib.Path("recorder.sh").absolute()
    recorder.write_text('#!/usr/bin/env bash\nprintf "%q " python "$@"\n')
    recorder.chmod(0o700)
    return wait_for_exit(start_shell_script(script, *arguments, python=str(recorder)))


@pytest.mark.parametrize(
    ("name", "file_names", "batch"),
    [
        ("cifar100", ["cifar100_train.tfrecord"], 64),
        ("svhn", ["svhn_train.tfrecord", "svhn_extra.tfrecord"], 64),
        ("imagenet", ["train-00000-of-00001", "validation-00000-of-00001"], 256),
    ],
)
@pytest.mark.slow
def test_the_papers_scripts_start(tmp_path, monkeypatch, name, file_names, batch):
    monkeypatch.chdir(tmp_path)
    for file in file_names:
        write_records(
            tmp_path / file, [make_slim_example(encode_image(make_noise(index)), index + 1) for index in range(5)]
        )
    small_run_flags = [
        f"--model_name={TINY}",
        "--max_number_of_steps=2",
        f"--train_image_size={8 if batch == 64 else 65}",
    ]
    output = run_command_line(record_command_line(f"train_{name}.sh", ".", "run", *small_run_flags))
    assert "Recipe: paper" in output and f"Global batch: {batch}" in output
    assert read_tensors(tmp_path / "run")["global_step"] == 2


@pytest.mark.parametrize(
    "script", sorted(path.name for path in ROOT.glob("scripts/*.sh") if "\nrequire_arguments " in path.read_text())
)
def test_a_script_without_its_arguments_shows_its_usage(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert f"scripts/{script} " in wait_for_exit(start_shell_script(script, "--help"), 2)
