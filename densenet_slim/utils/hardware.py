"""Hardware queries, and the choice of compute precision."""

import functools
import os
from typing import TYPE_CHECKING

from llvmlite import binding

from densenet_slim.utils import gpu
from densenet_slim.utils.errors import UserError

if TYPE_CHECKING:
    import tensorflow as tf


def get_cpu_count() -> int:
    """Returns the number of cores available to this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def has_cpu_feature(feature: str) -> bool:
    """Returns whether the CPU has `feature`, given by its LLVM name, such as 'avx2' or 'avx512bf16'."""
    return bool(binding.get_host_cpu_features().get(feature))


def resolve_precision(precision: str, on_gpu: bool) -> str:
    """Returns the dtype name for --precision. 'auto' is the fastest in hardware. Raises UserError if it is unknown."""
    if precision == "auto" and on_gpu:
        capability = gpu.get_compute_capability()
        return "bfloat16" if capability >= 80 else "float16" if capability >= 70 else "float32"
    if precision == "auto":
        return "bfloat16" if has_cpu_feature("avx512bf16") else "float32"
    if precision not in ("float32", "bfloat16", "float16"):
        raise UserError(f"unknown precision {precision!r}; choose from auto, float32, bfloat16 and float16")
    return precision


def choose_dtype(precision: str, on_gpu: bool) -> "tf.DType":
    """Returns the result of `resolve_precision` as TensorFlow's dtype."""
    import tensorflow as tf

    return tf.as_dtype(resolve_precision(precision, on_gpu))
