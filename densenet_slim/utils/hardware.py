"""Hardware queries, and the choice of compute precision."""

import contextlib
import functools
import math
import os
import pathlib
from typing import TYPE_CHECKING

from densenet_slim.utils import gpu
from densenet_slim.utils.errors import UserError

if TYPE_CHECKING:
    import tensorflow as tf


def get_cpu_count() -> int:
    """Returns the number of cores that this process can keep busy, given its affinity and its CPU quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(count, read_cpu_quota()))


@functools.cache
def read_cpu_quota(root: str = "/") -> float:
    """Returns the lowest quota of this process's cgroup and its ancestors, in cores, or infinity if none has one."""
    quotas, membership_path = [math.inf], pathlib.Path(root, "proc/self/cgroup")
    for line in membership_path.read_text().splitlines() if membership_path.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        filenames = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # cgroup v1 or v2
        for group in (pathlib.Path(path[1:]), *pathlib.Path(path[1:]).parents):
            with contextlib.suppress(OSError):  # a container mounts its own cgroup as the root
                directory = pathlib.Path(root, "sys/fs/cgroup", controllers, group)
                quota, period = " ".join((directory / name).read_text() for name in filenames).split()
                quotas += [int(quota) / int(period)] if quota.isdigit() else []
    return min(quotas)


@functools.cache
def has_cpu_feature(feature: str) -> bool:
    """Returns whether the CPU has `feature`, given by its LLVM name, such as 'avx2' or 'avx512bf16'."""
    from llvmlite import binding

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
