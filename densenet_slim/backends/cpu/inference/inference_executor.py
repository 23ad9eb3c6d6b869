"""The folded network on an x86 processor. Each thread runs whole images, which keeps its data in the cache."""

import concurrent.futures
import functools
import math
import os
import threading
from collections.abc import Callable

import numpy as np

from densenet_slim.backends.cpu.inference import inference_compiler, inference_program
from densenet_slim.backends.cpu.inference.inference_jobs import SPARSE_ROWS
from densenet_slim.graph import nodes
from densenet_slim.utils import dtypes, hardware

_CHUNK_PIXELS = 4096  # smaller images are run several at a time, up to this many pixels


@functools.cache
def _get_thread_pool(process_id: int) -> concurrent.futures.Executor:
    """A forked child has none of its parent's threads, so each process has a pool."""
    return concurrent.futures.ThreadPoolExecutor(hardware.get_cpu_count(), "network")


class CpuExecutor:
    """Runs a folded graph in float32 or bfloat16. It is thread-safe, and no result depends on the batch."""

    def __init__(self, network: nodes.Graph, precision: str) -> None:
        first_conv = next(index for index, node in enumerate(network) if isinstance(node, nodes.Conv))
        self._normalization_nodes, classifier = network[1:first_conv], network[-1]
        assert isinstance(classifier, nodes.Conv)
        self._class_weights, self._class_biases = np.ascontiguousarray(classifier.kernel[0, 0].T), classifier.bias
        body = network[first_conv - 1 : -2]
        self._dtype = dtypes.get_dtype(precision)
        self._feature_shape = body[-1].shape
        self._chunk_size = max(_CHUNK_PIXELS // math.prod(network[0].shape[:2]), 1)
        self._program = inference_program.Program(body, self._chunk_size, self._dtype)
        self._run_jobs = inference_compiler.load_kernel(precision)
        self._thread_state = threading.local()

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        """Returns float32 [N, classes] for `pixels` of [N, height, width, channels]."""
        return self._run_batch(pixels, self._class_biases.shape, self._classify_features)

    def features(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the last feature maps, float32 [N, rows, columns, channels]."""
        return self._run_batch(pixels, self._feature_shape, np.asarray)

    def _classify_features(self, maps: np.ndarray) -> np.ndarray:
        """Uses einsum, because the threads of a BLAS product would compete with the other images."""
        return np.einsum("nc,kc->nk", maps.mean((1, 2)), self._class_weights) + self._class_biases

    def _run_batch(
        self, pixels: np.ndarray, shape: tuple[int, ...], head: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Returns `head` of each image's last feature maps, [N, *shape]."""
        pixels, results = np.asarray(pixels), np.empty((len(pixels), *shape), np.float32)

        def run_chunk(start: int) -> None:
            chunk = slice(start, start + self._chunk_size)
            results[chunk] = head(self._compute_features(pixels[chunk]))

        list(_get_thread_pool(os.getpid()).map(run_chunk, range(0, len(pixels), self._chunk_size)))
        return results

    def _compute_features(self, pixels: np.ndarray) -> np.ndarray:
        program, state = self._program, self._thread_state
        if not hasattr(state, "memory"):
            state.memory = inference_program.allocate_aligned(program.memory_size, self._dtype)
            state.sums = inference_program.allocate_aligned(program.sums_size, np.float32)
        program.input.get_view(state.memory)[: len(pixels)] = self._normalize_pixels(pixels)
        rows = np.empty(SPARSE_ROWS, np.int64)
        arrays = program.jobs, program.tables, program.constants, state.memory, rows, state.sums
        self._run_jobs(len(program.jobs), *(array.ctypes.data for array in arrays))
        return program.output.get_view(state.memory)[: len(pixels)].astype(np.float32)

    def _normalize_pixels(self, pixels: np.ndarray) -> np.ndarray:
        x = pixels.astype(np.float32)
        for node in self._normalization_nodes:
            if isinstance(node, nodes.Affine):  # by whole rows: broadcasting over three channels is slow
                rows = x.reshape(-1, x[0, 0].size)
                rows *= np.tile(node.scale, x.shape[2])
                rows += np.tile(node.shift, x.shape[2])
            elif isinstance(node, nodes.Standardize):
                x -= x.mean((1, 2, 3), keepdims=True)
                x /= np.sqrt(np.maximum(np.square(x).mean((1, 2, 3), keepdims=True), node.min_variance))
            else:  # a Concat of gray to RGB
                x = x.repeat(len(node.inputs), 3)
        return x
