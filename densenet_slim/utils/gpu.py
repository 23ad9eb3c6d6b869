"""NVIDIA GPUs: whether TensorFlow can use them, their architecture, and exact float32."""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from densenet_slim.utils.errors import UserError

if TYPE_CHECKING:
    import tensorflow as tf

_DRIVER_LIBRARY = "libcuda.so.1"
# What TensorFlow's build for CUDA 12 loads before it registers a GPU.
_CUDA_LIBRARIES = (
    "cudart.so.12",
    "cublas.so.12",
    "cublasLt.so.12",
    "cufft.so.11",
    "cusolver.so.11",
    "cusparse.so.12",
    "cudnn.so.9",
)
_TF32_LOCK = threading.Lock()
_tf32_settings: list[bool] = []  # one for each open `disable_tf32`; the first is the caller's own


def has_gpu() -> bool:
    """Returns whether `list_gpus` finds any, with its error. Without NVIDIA's driver, it does not import TensorFlow."""
    can_skip_import = sys.platform == "linux" and "tensorflow" not in sys.modules
    if can_skip_import and (os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not _load_library(_DRIVER_LIBRARY)):
        return False
    return bool(list_gpus())


def list_gpus() -> list["tf.config.PhysicalDevice"]:
    """Returns the GPUs visible to TensorFlow.

    Raises:
        UserError: If the driver offers a GPU that TensorFlow cannot use, so that it would silently run on the CPU.
    """
    import tensorflow as tf

    if not tf.config.list_physical_devices("GPU") and _count_driver_gpus():
        missing = [f"lib{name}" for name in _CUDA_LIBRARIES if not _load_library(f"lib{name}")]
        cause = f"cannot load {', '.join(missing)}" if missing else "does not support it"
        raise UserError(
            f"this machine has an NVIDIA GPU, but TensorFlow {cause}. Install densenet-slim's cuda extra "
            "(TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's reasons), or set CUDA_VISIBLE_DEVICES= to use the CPU"
        )
    return tf.config.get_visible_devices("GPU")


def get_compute_capability() -> int:
    """Returns the lowest of the visible GPUs, such as 90 for Hopper, or 0 without any."""
    import tensorflow as tf

    details = map(tf.config.experimental.get_device_details, list_gpus())
    major, minor = min((each.get("compute_capability", (0, 0)) for each in details), default=(0, 0))
    return 10 * major + minor


def describe_devices() -> str:
    """Returns the names and driver versions of the machine's GPUs, and which are visible. Imports no TensorFlow."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout + os.environ.get("CUDA_VISIBLE_DEVICES", "")


def get_peak_memory() -> int:
    """Returns the most bytes that TensorFlow has had allocated on the first GPU, or 0 without any."""
    import tensorflow as tf

    return tf.config.experimental.get_memory_info("GPU:0")["peak"] if list_gpus() else 0


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Makes float32 products exact, which from Ampere on TensorFlow computes with 10-bit mantissas.

    TensorFlow's switch is process-wide, so it is restored when the last thread leaves this context.
    """
    import tensorflow as tf

    with _TF32_LOCK:
        _tf32_settings.append(tf.config.experimental.tensor_float_32_execution_enabled())
        tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _TF32_LOCK:
            tf.config.experimental.enable_tensor_float_32_execution(_tf32_settings.pop())


def _load_library(name: str) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL(name)
    return None


@functools.cache
def _count_driver_gpus() -> int:
    if sys.platform != "linux" or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return 0
    driver, count = _load_library(_DRIVER_LIBRARY), ctypes.c_int(0)
    if driver and driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value
