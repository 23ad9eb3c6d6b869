"""Small networks of every shape, and their logits from the unfolded network."""

import dataclasses
import functools
import importlib.util
import os
import subprocess
import tempfile

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.export.exporter import export_model
from densenet_slim.export.options import ExportOptions
from densenet_slim.inference import runtimes
from densenet_slim.nets import functional
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.transforms.transform import Transform
from tests.helpers.evaluation import ROOT, compute_unfolded_logits, make_card, make_image, make_random_values
from tests.helpers.forked_command import ForkedCommand

NAMES = ("cat", "dog", "猫: b", "eel", "fox")
FILES = {"frozen": "model.pb", "saved_model": "saved", "tflite": "model.tflite", "onnx": "model.onnx"}
_PACKAGES = {"tflite": ["ai_edge_litert"], "onnx": ["onnx", "onnxruntime"]}

# Odd sizes and channel counts, since those are where a layout goes wrong.
VARIANTS = {
    "bottleneck": (DenseNetSpec("net", (2, 2), 5, 9, "small"), Transform(11)),
    "plain": (
        DenseNetSpec("net", (2, 1), 19, 16, "small", bottleneck=False, compression=1),
        Transform(8, 1, mean=(70,), std=(90,)),
    ),
    "imagenet": (DenseNetSpec("net", (2, 1), 12, 24), Transform(36)),
    "same_padding": (DenseNetSpec("net", (1, 1), 4, 8, same_padding=True, epsilon=1e-2), Transform(32)),
    "extra_pool": (DenseNetSpec("net", (1, 1), 4, 8, "bare", extra_pool=True), Transform(40)),
    "gray_into_rgb": (DenseNetSpec("net", (1,), 4, 8, "small"), Transform(8, 1)),
    "per_image": (DenseNetSpec("net", (1,), 4, 8, "small"), Transform(8, per_image=True)),
    # An odd and an even side, which SAME padding and Winograd's tiles treat differently.
    "tall": (DenseNetSpec("net", (1, 1), 5, 16, same_padding=True), Transform((45, 32), geometry="pad")),
    "wide": (DenseNetSpec("net", (1, 1), 4, 8, "bare", extra_pool=True), Transform((40, 51))),
}


@functools.cache
def _get_variable_shapes(variant):
    spec, transform = VARIANTS[variant]
    return functional.describe_network(spec, len(NAMES), transform.size, transform.network_channels)[0]


def make_model(variant="bottleneck", seed=0, **card):
    """In every other normalization, the first channels are negative, dead and on, dead and off, and nearly dead."""
    (spec, transform), random = VARIANTS[variant], np.random.default_rng(seed)
    weights = {name: make_random_values(name, shape, random) for name, shape in _get_variable_shapes(variant).items()}
    for name in [name for name in weights if name.endswith("gamma") and "layer1/x1" not in name]:
        weights[name][:5] = -0.7, 0, 0, 1e-12, 1e-5
        weights[name.replace("gamma", "beta")][1:5] = 0.4, -0.4, 0.3, 0.5
    return LoadedCheckpoint(make_card(spec, transform, NAMES, **card), weights, "synthetic")


def replace_card(model, **fields):
    """`fields` are those of the card and of its task."""
    card = model.card
    stored = {name: x for name, x in vars(card).items() if name not in ("task", "training_set_digest")}
    stored |= {name: getattr(card.task, name) for name in ("temperature", "thresholds", "cross_fitted_thresholds")}
    fields = stored | {"label_mode": card.task.name, "names": fields.pop("class_names", card.class_names)} | fields
    return dataclasses.replace(model, card=make_card(**fields))


def make_images(card, count, first=0):
    height, width, channels = card.transform.input_shape
    return np.array([make_image(first + n, max(height, width))[:height, :width, :channels] for n in range(count)])


def compute_reference_logits(model, pixels):
    transform = model.card.transform
    if transform.per_image:
        inputs = tf.image.per_image_standardization(pixels.astype(np.float32)).numpy()
    else:
        inputs = (pixels - np.array(transform.mean)) / transform.std
    return compute_unfolded_logits(model, inputs.astype(np.float32))


@functools.cache
def get_reference(variant):
    """Returns a variant's model, 70 images and their reference logits. Callers must not modify them."""
    model = make_model(variant)
    pixels = make_images(model.card, 70)
    return model, pixels, compute_reference_logits(model, pixels)


def _redirect_stderr(path):
    os.dup2(os.open(path, os.O_WRONLY), 2)


def run_forked(script, *arguments):
    """`subprocess.run` for one of the scripts, with its output captured and without the interpreter's start-up."""
    with tempfile.NamedTemporaryFile("r") as stderr:
        command = [str(ROOT / script), *arguments]
        process = ForkedCommand(command, dict(os.environ), functools.partial(_redirect_stderr, stderr.name))
        stdout, _ = process.communicate(timeout=300)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr.read())


def require_format(format):
    for package in _PACKAGES.get(format, ()):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
        runtimes.import_extra(package)


def run_export(checkpoint, format, **options):
    """Into the working directory. Returns the export's path and the summary."""
    require_format(format)
    return FILES[format], export_model(
        ExportOptions(output_file=FILES[format], checkpoint_path=checkpoint, format=format, **options)
    ).summary
