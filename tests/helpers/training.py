"""Tiny data sets and runs for the training tests."""

import dataclasses
import functools
import json
import os
import pathlib
import shlex
import subprocess
import sys

import numpy as np
import tensorflow as tf

from densenet_slim.checkpoints import storage
from densenet_slim.training.config import planning
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.distribution import Cluster
from densenet_slim.training.trainer import train_model
from tests.helpers.data import encode_image, write_file
from tests.helpers.forked_command import ForkedCommand

ROOT = pathlib.Path(__file__).parent.parent.parent
TINY = "densenet_bc_10_4"
DEFAULT_FLAGS = {"model_name": TINY, "batch_size": 8, "precision": "float32", "validation_fraction": 0}


def make_images(directory, counts=(16, 16, 16), side=16, seed=0):
    """Noisy images, each class with its own color. A `side` of None varies it, so that nothing is cached."""
    generator = np.random.default_rng(seed)
    for label, count in enumerate(counts):
        for index in range(count):
            shape = (side, side) if side else generator.integers(20, 90, 2)
            pixels = generator.integers(0, 128, (*shape, 3), np.uint8)
            pixels[..., label % 3] += 100
            kind = "PNG" if side or index % 2 else "JPEG"
            write_file(directory / f"class{label}" / f"{index}.{kind}", encode_image(pixels, kind))
    return directory


def make_options(data, directory, **settings):
    return TrainOptions(train_dir=directory, dataset_dir=data, **DEFAULT_FLAGS | settings)


def create_plan(data, **settings):
    return planning.create_plan(make_options(data, "unused", **settings), Cluster(), None, None)


def save_initial_weights(plan, directory, step, weights):
    """Saves `weights` like imported ones, which have trained on nothing."""
    card = dataclasses.replace(plan.card, training_set_digest="")
    return storage.write_checkpoint(str(directory), step, weights, card, 5)


def run_training(data, directory, **settings):
    """Trains in this process, and returns the last checkpoint's tensors."""
    train_model(make_options(data, directory, **settings))
    return read_tensors(directory)


def run_optimized_xla_training(data, directory, **settings):
    """`run_training` in a process with the LLVM optimization passes that conftest.py disables."""
    train = functools.partial(train_model, make_options(data, directory, **settings))
    wait_for_exit(ForkedCommand([], os.environ | {"XLA_FLAGS": os.environ["TEST_USER_XLA_FLAGS"]}, train))
    return read_tensors(directory)


def read_tensors(directory):
    """Read by TensorFlow's own reader."""
    reader = tf.train.load_checkpoint(str(directory))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def read_card(directory):
    return storage.read_card(storage.list_checkpoints(str(directory))[0])


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def assert_close(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, tolerance, tolerance, err_msg=name)


def list_arguments(script, flags):
    return [str(ROOT / script), *(f"--{name}={value}" for name, value in flags.items())]


def run_command_line(line):
    """Runs `python SCRIPT ARGUMENT...` as a forked command in the working directory, and returns its output."""
    program, *arguments = shlex.split(line)
    assert program == "python"
    return wait_for_exit(ForkedCommand(arguments, dict(os.environ)))


def fork_script(script, env=None, preexec_fn=None, **flags):
    """`start_script` without the interpreter's start-up and shutdown."""
    return ForkedCommand(list_arguments(script, flags), os.environ | (env or {}), preexec_fn)


def fork_training(data, directory, env=None, preexec_fn=None, **flags):
    flags = DEFAULT_FLAGS | flags
    return fork_script("train_image_classifier.py", env, preexec_fn, dataset_dir=data, train_dir=directory, **flags)


def start_script(script, env=None, preexec_fn=None, **flags):
    command = [sys.executable, *list_arguments(script, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | (env or {}), preexec_fn=preexec_fn, **pipes)


def start_training(data, directory, env=None, preexec_fn=None, **flags):
    flags = DEFAULT_FLAGS | flags
    return start_script("train_image_classifier.py", env, preexec_fn, dataset_dir=data, train_dir=directory, **flags)


def wait_for_exit(process, exit_code=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == exit_code, output
    assert "Traceback" not in output
    return output


def wait_for_output(process, text):
    output = ""
    for line in process.stdout:
        output += line
        if text in line:
            return output
    raise AssertionError(f"no {text!r} in:\n{output}")
