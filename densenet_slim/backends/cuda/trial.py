"""Tries a backend on a run's real shapes: its accuracy in each layer, its repeatability and its speed.

`selection.py` runs this module in a subprocess, so that a crash or a hang cannot take the run with it.
"""

import dataclasses
import json
import math
import pickle
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from densenet_slim.backends.xla import XlaBackend
from densenet_slim.nets import functional
from densenet_slim.nets.backend import Backend
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.utils import gpu

_CLASS_COUNT = 10
_MAX_ERROR_RATIO = 1.5  # to cuDNN's error; the margin covers the sampling noise of two equally accurate results
_MIN_ERROR_IN_EPSILONS = 0.25  # cuDNN's error counts as at least this, which is about one rounding
_REPEAT_COUNT, _TIMING_ROUNDS, _PASSES_PER_ROUND = 4, 3, 4
_MAX_TIME_RATIO = 0.95

Results = dict[str, tf.Tensor]  # by a description such as "the kernel gradient of block1/layer2/x1"


class Pass(NamedTuple):
    """One program of a run. `image_shape` is the batch size, height, width and channels."""

    image_shape: tuple[int, int, int, int]
    is_training: bool


@dataclasses.dataclass(frozen=True)
class Trial:
    """What a backend must pass.

    Attributes:
        spec: The network.
        precision: The name of the computation's dtype.
        passes: The programs to check. The first is also timed.
        frozen_scopes: The normalizations that use their moving statistics in training.
        candidate: The backend on trial.
        alternative: The backend that it must be faster than, or None.
    """

    spec: DenseNetSpec
    precision: str
    passes: tuple[Pass, ...]
    frozen_scopes: tuple[str, ...]
    candidate: Backend
    alternative: Backend | None


def find_failure(trial: Trial) -> str | None:
    """Returns the first requirement that `trial.candidate` fails, or None."""
    for each in trial.passes:
        run_candidate = build_pass(trial, each, trial.candidate, trial.precision, jit_compile=True)
        results = run_candidate()
        for _ in range(_REPEAT_COUNT):
            for name, value in run_candidate().items():
                if value.numpy().tobytes() != results[name].numpy().tobytes():
                    return f"{name} differs between two runs"
        if failure := _find_inaccuracy(trial, each, results):
            return failure
        if trial.alternative and each == trial.passes[0]:
            run_alternative = build_pass(trial, each, trial.alternative, trial.precision, True, has_layer_outputs=False)
            seconds, alternative_seconds = _measure_seconds(run_candidate, run_alternative)
            if not seconds < _MAX_TIME_RATIO * alternative_seconds:
                return f"a batch takes {1000 * seconds:.1f} ms, against {1000 * alternative_seconds:.1f} ms with xla"
    return None


def _find_inaccuracy(trial: Trial, each: Pass, results: Results) -> str | None:
    reference = XlaBackend(recompute_activations=True, is_compiled=False)  # needs the least memory
    expected = build_pass(trial, each, reference, "float32", jit_compile=False)()
    cudnn_errors = compute_errors(build_pass(trial, each, Backend(), trial.precision, jit_compile=False)(), expected)
    min_error = _MIN_ERROR_IN_EPSILONS * {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 1e-3}[trial.precision]
    for name, error in compute_errors(results, expected).items():
        if not error <= _MAX_ERROR_RATIO * max(cudnn_errors[name], min_error):
            return f"{name} has a relative error of {error:.2g}, against {cudnn_errors[name]:.2g} with cuDNN"
    return None


def compute_errors(actual: Results, expected: Results) -> dict[str, float]:
    """Returns the norm of each difference, relative to the norm of the expected tensor."""
    return {
        name: float(tf.norm(tf.cast(actual[name], tf.float32) - value) / tf.norm(value))
        for name, value in expected.items()
    }


def _measure_seconds(*functions: Callable[[], Results]) -> list[float]:
    """Returns each function's shortest time for one call, over rounds in which they alternate."""
    seconds = [math.inf] * len(functions)
    for _ in range(_TIMING_ROUNDS + 1):  # the first round includes compilation
        for index, function in enumerate(functions):
            start_time = time.perf_counter()
            for _ in range(_PASSES_PER_ROUND):
                logits = function()["the logits"]
            logits.numpy()
            seconds[index] = min(seconds[index], (time.perf_counter() - start_time) / _PASSES_PER_ROUND)
    return seconds


def build_pass(
    trial: Trial, each: Pass, backend: Backend, precision: str, jit_compile: bool, has_layer_outputs: bool = True
) -> Callable[[], Results]:
    """Returns a function that runs `each` on seeded weights and images. Its results are in order of computation."""
    spec, random, (batch_size, height, width, channels) = trial.spec, np.random.default_rng(0), each.image_shape
    shapes = functional.describe_network(spec, _CLASS_COUNT, (height, width), channels)[0]
    weights = {name: _sample_weight(random, name, shape) for name, shape in shapes.items()}
    images = random.normal(size=each.image_shape) + random.normal(size=(batch_size, 1, 1, channels))
    inputs = weights, images, random.normal(size=(batch_size, _CLASS_COUNT))
    names: list[str] = []

    @tf.function(jit_compile=jit_compile, autograph=False)
    def run_pass(weights: Results, images: tf.Tensor, upstream: tf.Tensor) -> list[tf.Tensor]:
        mode = functional.Mode(each.is_training, backend, is_frozen=trial.frozen_scopes.__contains__)
        outputs, results = functional.apply(spec, weights, tf.cast(images, precision), mode), Results()
        for stage, layer_count in enumerate(spec.blocks if has_layer_outputs else (), 1):
            maps = tf.split(outputs.end_points[f"block{stage}"], [-1] + [spec.growth] * layer_count, 3)
            results |= {f"the output of block{stage}/layer{index}": x for index, x in enumerate(maps) if index}
        results["the logits"] = outputs.logits
        results |= {f"the statistics of {scope}": tf.stack(pair) for scope, pair in outputs.moments.items()}
        trained = [name for name in reversed(shapes) if each.is_training and "/moving_" not in name]
        gradients = dict(
            zip(
                trained,
                tf.gradients(outputs.logits, [weights[x] for x in trained], upstream) if trained else (),
                strict=True,
            )
        )
        for name in (name for name in trained if name.endswith("/gamma")):  # alone, they are too few to compare
            gradients[name.replace("gamma", "gamma and beta")] = tf.stack(
                [gradients.pop(name), gradients.pop(name.replace("gamma", "beta"))]
            )
        results |= {f"the gradient of {name}": value for name, value in gradients.items()}
        names[:] = results
        return list(results.values())

    tensors = tf.nest.map_structure(lambda x: tf.identity(np.float32(x)), inputs)
    concrete = run_pass.get_concrete_function(*tensors)
    return lambda: dict(zip(names, concrete(*tensors), strict=True))


def _sample_weight(random: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Beta keeps most values away from ReLU's kink, where rounding would add noise that can hide a wrong gradient."""
    if len(shape) > 1:
        return random.normal(0, math.prod(shape[:-1]) ** -0.5, shape)
    if name.endswith("/beta"):
        return random.choice([-1.5, 1.5, 1.5], shape) * random.uniform(0.8, 1.2, shape)
    return random.uniform(0.5, 1, shape)


def main() -> None:
    """Reads a `Trial` that the parent process pickled, and prints the failure or null as JSON."""
    with gpu.disable_tf32():
        print(json.dumps(find_failure(pickle.load(sys.stdin.buffer))))
