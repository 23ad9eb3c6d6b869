"""Decides whether a network runs on the CUDA backend."""

import importlib.util

import tensorflow as tf
from absl import logging

from densenet_slim.backends.cuda import self_check
from densenet_slim.backends.cuda.backend import CudaBackend
from densenet_slim.backends.cuda.block import MAX_BUFFER_SIZE, pad_channels
from densenet_slim.nets.specs import DenseNetSpec, NetworkSpec
from densenet_slim.utils import gpu
from densenet_slim.utils.errors import UserError

MIN_CAPABILITY = 80
MEASURED_CAPABILITIES: tuple[int, ...] = ()  # where scripts/check_gpu.sh has shown it right, and faster than XLA


def select_cuda_backend(
    requested: str, spec: NetworkSpec, dtype: tf.DType, batch_pixels: int, conflict: str | None = None
) -> CudaBackend | None:
    """Returns the CUDA backend if --backend selects it, or None for the XLA backend.

    Args:
        requested: The value of --backend. `auto` selects it only on an architecture where it has been measured.
        spec: The network.
        dtype: The precision of the computation.
        batch_pixels: The number of input pixels in one forward pass.
        conflict: A setting of the caller's that the backend does not cover, if there is one.

    Raises:
        UserError: If `requested` is `cuda`, and the backend does not cover the case or fails its self-check.
    """
    if requested != "cuda" and (requested != "auto" or gpu.get_compute_capability() not in MEASURED_CAPABILITIES):
        return None
    if not (reason := conflict or _find_obstacle(spec, dtype, batch_pixels)):
        assert isinstance(spec, DenseNetSpec)
        backend = CudaBackend(gpu.get_compute_capability())
        if not (failure := self_check.find_failure(backend, spec, dtype)):
            return backend
        reason = f"this GPU, where its self-check failed: {failure}"
        if requested == "auto":
            logging.warning("Using the XLA backend. The CUDA backend does not support %s", reason)
    if requested == "cuda":
        raise UserError(f"--backend=cuda does not support {reason}; use --backend=xla")
    return None


def _find_obstacle(spec: NetworkSpec, dtype: tf.DType, batch_pixels: int) -> str | None:
    if not isinstance(spec, DenseNetSpec):
        return f"{spec.name}, which is not a DenseNet"
    if dtype == tf.float32:
        return "--precision=float32"
    if gpu.get_compute_capability() < MIN_CAPABILITY:
        return "GPUs before Ampere"
    if not importlib.util.find_spec("triton"):
        return "an installation without Triton, which the cuda extra provides"
    channel_count, stride = spec.stem_channels, spec.output_strides[0]
    sizes = [batch_pixels * channel_count / 4]  # the stem's
    for layer_count in spec.blocks:
        channel_count += layer_count * spec.growth
        sizes.append(batch_pixels * pad_channels(max(channel_count, 4 * spec.growth)) / stride**2)
        channel_count, stride = int(channel_count * spec.compression), 2 * stride
    # Half the limit leaves room for odd sides, which pooling rounds up.
    return "a batch this large" if max(sizes) > MAX_BUFFER_SIZE / 2 else None
