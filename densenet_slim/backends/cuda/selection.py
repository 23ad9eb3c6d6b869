"""Decides whether a network runs on the CUDA backend, by a trial on the user's GPU whose verdict is cached."""

import dataclasses
import importlib.util
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence

import tensorflow as tf
from absl import logging

from densenet_slim.backends.cuda import compiler, tiling
from densenet_slim.backends.cuda.backend import CudaBackend
from densenet_slim.backends.cuda.block import MAX_BUFFER_SIZE
from densenet_slim.backends.cuda.trial import Pass, Trial
from densenet_slim.backends.gpu_costs import Workload
from densenet_slim.backends.xla import XlaBackend
from densenet_slim.nets.backend import Backend
from densenet_slim.nets.specs import DenseNetSpec, NetworkSpec
from densenet_slim.utils import gpu
from densenet_slim.utils.cache import Cache
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.version import __version__

MIN_CAPABILITY = 80
TRIAL_TIMEOUT_SECONDS = 900
_CACHE = Cache("cuda")
_TRIAL_PROGRAM = (
    "from densenet_slim.backends.cuda import trial; trial.main()"  # not `-m`, which would define Trial a second time
)
_TRIAL_ENVIRONMENT = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "TF_CPP_MIN_LOG_LEVEL": "2", "TF_CONFIG": ""}
_REPEATABLE_CUDNN = "--xla_gpu_exclude_nondeterministic_ops=true"  # so that only our kernels can make repeats differ


def select_cuda_backend(
    requested: str,
    spec: NetworkSpec,
    dtype: tf.DType,
    workload: Workload,
    passes: Sequence[Pass],
    frozen_scopes: Sequence[str] = (),
    conflict: str | None = None,
) -> Backend | None:
    """Returns the CUDA backend if --backend selects it, or None for the XLA backend.

    Args:
        requested: The value of --backend. Both `auto` and `cuda` need the trial to show that the backend is accurate
            and repeatable, and `auto` that it is faster too.
        spec: The network.
        dtype: The precision of the computation.
        workload: The largest batch.
        passes: The programs that the caller will run, with the main one first.
        frozen_scopes: The normalizations that use their moving statistics in training.
        conflict: A setting of the caller's that the backend does not cover, if there is one.

    Raises:
        UserError: If `requested` is `cuda`, and the backend does not cover the case or fails its trial.
    """
    if requested not in ("auto", "cuda"):
        return None
    if not (reason := _find_unsupported_reason(spec, dtype, workload, conflict)):
        assert isinstance(spec, DenseNetSpec)
        backend, alternative = create_backends()
        trial = Trial(spec, dtype.name, tuple(passes), tuple(frozen_scopes), backend, alternative)
        if not (reason := _get_verdict(trial if requested == "auto" else dataclasses.replace(trial, alternative=None))):
            return backend
    if requested == "cuda":
        raise UserError(f"--backend=cuda {reason}; use --backend=xla")
    logging.get_absl_logger().info("Using the xla backend, because the cuda backend %s.", reason)
    return None


def create_backends() -> tuple[Backend, Backend]:
    """Returns the CUDA backend for this GPU, and the alternative to it."""
    tuned_tilings = tiling.read_tuned_tilings(gpu.describe_devices())
    return CudaBackend(gpu.get_compute_capability(), tuned_tilings=tuned_tilings), XlaBackend()


def _find_unsupported_reason(
    spec: NetworkSpec, dtype: tf.DType, workload: Workload, conflict: str | None
) -> str | None:
    is_unsupported = {
        f"{conflict}": conflict,
        f"{spec.name}, which is not a DenseNet": not isinstance(spec, DenseNetSpec),
        "--precision=float32": dtype == tf.float32,
        "GPUs before Ampere": gpu.get_compute_capability() < MIN_CAPABILITY,
        "an installation without Triton, which the cuda extra provides": not importlib.util.find_spec("triton"),
        "a batch this large": workload.max_size > MAX_BUFFER_SIZE / 2,  # half, for the padding channels
    }
    return next((f"does not support {case}" for case, applies in is_unsupported.items() if applies), None)


def _get_verdict(trial: Trial) -> str | None:
    """Returns why `trial` failed, or None. It runs once for each GPU, driver and version."""
    request = pickle.dumps(trial)
    backends = [
        (type(each).__name__, getattr(each, "tuned_tilings", ())) for each in (trial.candidate, trial.alternative)
    ]
    key = [gpu.describe_devices(), __version__, tf.__version__, compiler.compute_source_digest(), backends]
    key += [repr(trial.spec), trial.precision, trial.passes, trial.frozen_scopes]
    if stored := _CACHE.read(key):
        failure = json.loads(stored)
        return failure and f"failed its trial ({failure}), which `densenet-slim cache --clear` repeats"
    logging.get_absl_logger().info("Trying the cuda backend on this GPU. Later runs reuse the result.")
    failure, is_conclusive = _run_trial(request)
    if is_conclusive:
        _CACHE.write(key, json.dumps(failure).encode())
    return failure and f"failed its trial ({failure})"


def _run_trial(request: bytes) -> tuple[str | None, bool]:
    """Returns the failure or None, and whether it is independent of the memory that other processes hold."""
    environment = os.environ | _TRIAL_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment["XLA_FLAGS"] = f"{_REPEATABLE_CUDNN} {os.environ.get('XLA_FLAGS', '')}"
    try:
        process = subprocess.run(
            [sys.executable, "-c", _TRIAL_PROGRAM],
            input=request,
            capture_output=True,
            env=environment,
            timeout=TRIAL_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish in {TRIAL_TIMEOUT_SECONDS} s", True
    if not process.returncode:
        return json.loads(process.stdout.splitlines()[-1]), True
    errors = process.stderr.decode(errors="replace").strip()
    if "ResourceExhaustedError" in errors or "OUT_OF_MEMORY" in errors:
        return "it ran out of memory", False
    return f"it crashed with status {process.returncode}: {errors.rpartition(chr(10))[2][:200]}", True
