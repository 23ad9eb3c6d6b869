"""Selects the precision and the backend for the hardware. The selection affects results only by rounding."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from densenet_slim.backends.cuda.selection import select_cuda_backend
from densenet_slim.backends.xla import XlaBackend
from densenet_slim.nets.backend import Backend
from densenet_slim.nets.specs import DenseNetSpec, NetworkSpec
from densenet_slim.training.options import TrainOptions
from densenet_slim.training.recipes import Recipe
from densenet_slim.utils import hardware
from densenet_slim.utils.errors import UserError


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


def select_backend(
    options: TrainOptions, spec: NetworkSpec, on_gpu: bool, replica_count: int, recipe: Recipe, pixel_count: int
) -> ComputeConfig:
    """Returns the precision and the backend for --precision and --backend.

    `auto` is one XLA program on a GPU, with the CUDA kernels where they apply, and the Numba kernels on an x86 CPU.

    Raises:
        UserError: If the requested backend does not support the hardware, the network or another flag.
    """
    dtype, name, recompute = hardware.choose_dtype(options.precision, on_gpu), options.backend, options.memory_efficient
    if options.precision == "auto" and not isinstance(spec, DenseNetSpec):  # its code may assume float32
        dtype = tf.float32
    synchronize = options.sync_batch_norm and replica_count > 1
    if synchronize and (options.xla or options.accumulation_steps > 1 or name not in ("auto", "xla")):
        raise UserError("--sync_batch_norm cannot be combined with --xla, --accumulation_steps or --backend")
    compiles_by_default = (on_gpu if name == "auto" else name in ("xla", "cuda")) and not synchronize
    jit_compile = compiles_by_default if options.xla is None else options.xla
    if name == "cuda" and not on_gpu:
        raise UserError("--backend=cuda needs an NVIDIA GPU")
    if on_gpu:
        conflict = "dropout" if recipe.dropout_keep_prob < 1 else None if jit_compile else "--noxla"
        if backend := select_cuda_backend(name, spec, dtype, recipe.batch_size * pixel_count, conflict):
            return ComputeConfig(dtype, "cuda", backend, jit_compile, stores_activations=False)
    supports_cpu_kernels = sys.platform == "linux" and hardware.has_cpu_feature("avx2") and dtype != tf.float16
    if (
        name in ("auto", "cpu")
        and supports_cpu_kernels
        and isinstance(spec, DenseNetSpec)
        and not (jit_compile or on_gpu or synchronize)
    ):
        from densenet_slim.backends.cpu.backend import CpuBackend  # Numba is slow to import

        fuse = dtype == tf.float32 and not hardware.has_cpu_feature("avx512f")
        return ComputeConfig(dtype, "cpu", CpuBackend(fuse, recompute), stores_activations=not (fuse or recompute))
    if name == "cpu":
        raise UserError("--backend=cpu needs a DenseNet on a Linux CPU with AVX2, without --xla or --precision=float16")
    if name == "tensorflow" and recompute:
        raise UserError("--backend=tensorflow does not support --memory_efficient")
    if name == "xla" or (name == "auto" and (jit_compile or synchronize or recompute)):
        return ComputeConfig(dtype, "xla", XlaBackend(synchronize, recompute, jit_compile), jit_compile, not recompute)
    return ComputeConfig(dtype, jit_compile=jit_compile)
