"""Selects the precision and the backend for the hardware. The selection affects results only by rounding."""

import dataclasses
import math
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from densenet_slim.backends.cuda.selection import select_cuda_backend
from densenet_slim.backends.cuda.trial import Pass
from densenet_slim.backends.gpu_costs import Workload
from densenet_slim.backends.xla import XlaBackend
from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.nets.backend import Backend
from densenet_slim.nets.specs import DenseNetSpec, NetworkSpec
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.config.recipes import Recipe
from densenet_slim.training.distribution import Cluster
from densenet_slim.utils import hardware
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import ImageSize, to_shape


@dataclasses.dataclass(frozen=True)
class ComputeConfig:
    """The precision and the backend of a run. `name` is the backend's, for the log."""

    dtype: tf.DType = tf.float32
    name: str = "tensorflow"
    backend: Backend = Backend()
    jit_compile: bool = False  # whether XLA compiles the whole step
    stores_activations: bool = True  # whether every layer's normalized input is kept for the backward pass

    def compile_pixel_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles an augmentation `function` with XLA on the CPU backend, whose step is not compiled as a whole."""
        return compile_if(self.name == "cpu", function)


def compile_if(enabled: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` compiled by XLA if `enabled`, else unchanged."""
    return tf.function(function, jit_compile=True, autograph=False) if enabled else function


def should_compile(options: TrainOptions, cluster: Cluster, workload: Workload, total_steps: int | None) -> bool:
    """Returns whether XLA compiles the step. Unless a flag decides, it does on a GPU if the run then ends sooner."""
    if options.xla is not None:
        return options.xla
    if options.sync_batch_norm and cluster.replica_count > 1:
        return False
    if options.backend != "auto":
        return options.backend in ("xla", "cuda")
    step_count = math.inf if total_steps is None else total_steps
    return cluster.on_gpu and workload.is_worth_compiling(step_count * options.accumulation_steps)


def is_resizing_faster(
    workload: Workload, jit_compile: bool, stages: Sequence[tuple[ImageSize, int]], card: ModelCard
) -> bool:
    """Returns whether the reduced sizes in `stages` save a GPU more time than their programs take to set up."""
    saving, start_step = 0.0, 0
    for size, end_step in stages:
        reduced_seconds = workload.estimate_seconds(jit_compile, math.prod(to_shape(size)) / card.transform.pixel_count)
        saving += (end_step - start_step) * (workload.estimate_seconds(jit_compile) - reduced_seconds)
        start_step = end_step
    return saving > len(stages) * workload.estimate_setup_seconds(jit_compile)


def select_backend(
    options: TrainOptions,
    cluster: Cluster,
    spec: NetworkSpec,
    recipe: Recipe,
    jit_compile: bool,
    workload: Workload,
    passes: Sequence[Pass],
    frozen_names: Collection[str],
) -> ComputeConfig:
    """Returns the precision and the backend for --precision and --backend.

    `auto` is the Numba kernels on an x86 CPU. In a step that is compiled for a GPU, it is the CUDA kernels if they
    pass their trial on `passes`.

    Raises:
        UserError: If the requested backend does not support the hardware, the network or another flag.
    """
    on_gpu = cluster.on_gpu
    dtype, name, recompute = hardware.choose_dtype(options.precision, on_gpu), options.backend, options.memory_efficient
    if options.precision == "auto" and not isinstance(spec, DenseNetSpec):  # its code may assume float32
        dtype = tf.float32
    synchronize = options.sync_batch_norm and cluster.replica_count > 1
    if synchronize and (options.xla or options.accumulation_steps > 1 or name not in ("auto", "xla")):
        raise UserError("--sync_batch_norm cannot be combined with --xla, --accumulation_steps or --backend")
    if name == "cuda" and not on_gpu:
        raise UserError("--backend=cuda needs an NVIDIA GPU")
    if on_gpu and (jit_compile or name == "cuda"):
        conflict = "dropout" if recipe.dropout_keep_prob < 1 else None if jit_compile else "--noxla"
        frozen_scopes = sorted(x.removesuffix("/moving_mean") for x in frozen_names if x.endswith("/moving_mean"))
        if backend := select_cuda_backend(name, spec, dtype, workload, passes, frozen_scopes, conflict):
            return ComputeConfig(dtype, "cuda", backend, jit_compile, stores_activations=False)
    supports_cpu_kernels = sys.platform == "linux" and hardware.has_cpu_feature("avx2") and dtype != tf.float16
    if (
        name in ("auto", "cpu")
        and supports_cpu_kernels
        and isinstance(spec, DenseNetSpec)
        and not (jit_compile or on_gpu or synchronize)
    ):
        from densenet_slim.backends.cpu.training.backend import CpuBackend  # Numba is slow to import

        fuse = dtype == tf.float32 and not hardware.has_cpu_feature("avx512f")
        return ComputeConfig(dtype, "cpu", CpuBackend(fuse, recompute), stores_activations=not (fuse or recompute))
    if name == "cpu":
        raise UserError("--backend=cpu needs a DenseNet on a Linux CPU with AVX2, without --xla or --precision=float16")
    if name == "tensorflow" and recompute:
        raise UserError("--backend=tensorflow does not support --memory_efficient")
    if name == "xla" or (name == "auto" and (jit_compile or synchronize or recompute)):
        return ComputeConfig(dtype, "xla", XlaBackend(synchronize, recompute, jit_compile), jit_compile, not recompute)
    return ComputeConfig(dtype, jit_compile=jit_compile)
