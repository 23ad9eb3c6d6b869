"""Runs a checkpoint in TensorFlow: on a GPU, or where the CPU kernels do not apply."""

import math
from collections.abc import Callable

import tensorflow as tf

from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.graph import folding, nodes, tf_executor
from densenet_slim.inference import runtimes
from densenet_slim.inference.gpu_executor import GpuExecutor, pad_to_compiled_sizes
from densenet_slim.inference.runtimes import BatchFunction
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.utils import gpu

_CHUNK_PIXELS = 1 << 18  # pixels per TensorFlow call on a CPU, so that the feature maps fit in the cache


def build_checkpoint_functions(
    checkpoint: LoadedCheckpoint, precision: str, backend: str, on_gpu: bool
) -> tuple[BatchFunction, BatchFunction]:
    """Returns functions for the logits and the last feature maps. `precision` is the name of a dtype."""
    dtype = tf.as_dtype(precision)
    if on_gpu and backend != "tensorflow" and isinstance(checkpoint.card.spec, DenseNetSpec):
        executor = GpuExecutor(checkpoint, dtype, backend)
        functions: tuple[BatchFunction, BatchFunction] = executor.compute_logits, executor.compute_features
    else:
        functions = build_tensorflow_functions(folding.fold_checkpoint(checkpoint), dtype, backend == "xla")
    return gpu.disable_tf32()(functions[0]), gpu.disable_tf32()(functions[1])


def build_tensorflow_functions(
    graph: nodes.Graph, dtype: tf.DType, jit_compile: bool
) -> tuple[BatchFunction, BatchFunction]:
    """Returns functions for the logits and the last feature maps, computed in `dtype`, under XLA if `jit_compile`."""
    shape, chunk_size = graph[0].shape, _CHUNK_PIXELS // math.prod(graph[0].shape[:2])

    def trace_function(compute: Callable[..., tf.Tensor]) -> BatchFunction:
        @tf.function(
            input_signature=[tf.TensorSpec([None, *shape], tf.uint8)], autograph=False, jit_compile=jit_compile
        )
        def run(pixels: tf.Tensor) -> tf.Tensor:
            return tf.cast(compute(graph, tf.cast(pixels, tf.float32), dtype), tf.float32)

        return (
            pad_to_compiled_sizes(run) if jit_compile else lambda pixels: runtimes.map_chunks(run, pixels, chunk_size)
        )

    return trace_function(tf_executor.compute_logits), trace_function(tf_executor.compute_features)
