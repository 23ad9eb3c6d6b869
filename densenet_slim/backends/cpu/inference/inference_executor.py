"""The folded network on an x86 processor.

A thread runs whole images, which keeps its data in the cache. Idle threads join the last images of a batch.
"""

import concurrent.futures
import functools
import math
import os
import threading
import time
from collections.abc import Callable

import numpy as np

from densenet_slim.backends.cpu.inference import inference_compiler, inference_jobs, inference_program
from densenet_slim.backends.cpu.inference.inference_jobs import CLAIMS, RESAMPLED_ROWS, SPARSE_ROWS
from densenet_slim.backends.cpu.inference.inference_program import Program
from densenet_slim.graph import nodes
from densenet_slim.utils import dtypes, hardware

_MAX_THREADS_PER_CHUNK = 16  # most passes have too few rows for more
_RETRY_SECONDS = 1e-4


@functools.cache
def _get_thread_pool(process_id: int) -> concurrent.futures.Executor:
    """A forked child has none of its parent's threads, so each process has a pool."""
    return concurrent.futures.ThreadPoolExecutor(hardware.get_cpu_count(), "network")


def resample_columns(precision: str, image: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A compiled `array_resizing.resample_columns`, from the kernels of `precision`."""
    height, width, channel_count = image.shape
    image = image if image[0].flags.c_contiguous else np.ascontiguousarray(image)
    scratch = np.zeros((width, RESAMPLED_ROWS, channel_count), np.float32)
    output = np.empty((indices.shape[1], height + -height % RESAMPLED_ROWS, channel_count), np.uint8)
    arrays = image, np.ascontiguousarray(indices, np.int64), np.ascontiguousarray(weights, np.float32), scratch, output
    kernel = inference_compiler.load_kernels(precision).resample_columns
    kernel(*image.shape, image.strides[0], *indices.shape, *(array.ctypes.data for array in arrays))
    return output[:, :height]


class CpuExecutor:
    """Runs a folded graph in float32 or bfloat16. It is thread-safe, and no result depends on the batch."""

    def __init__(self, network: nodes.Graph | Program, precision: str) -> None:
        program = network if isinstance(network, Program) else inference_program.compile_program(network, precision)
        self._program, self._list_jobs = program, functools.cache(program.list_jobs)
        self._dtype, self._chunk_size = dtypes.get_dtype(precision), program.input.image_count
        self._run_jobs = inference_compiler.load_kernels(precision).run_jobs
        self._cpu_count, self._thread_state = hardware.get_cpu_count(), threading.local()

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        """Returns float32 [N, classes] for `pixels` of [N, height, width, channels]."""
        return self._run_batch(pixels, self._program.class_biases.shape, self.classify_features)

    def features(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the last feature maps, float32 [N, rows, columns, channels]."""
        region = self._program.output
        return self._run_batch(pixels, (region.height, region.width, region.channel_count), np.asarray)

    def classify_features(self, maps: np.ndarray) -> np.ndarray:
        """Returns the logits of `features`' result. It avoids BLAS, whose threads would compete with other images."""
        return np.einsum("nc,kc->nk", maps.mean((1, 2)), self._program.class_weights) + self._program.class_biases

    def _run_batch(
        self, pixels: np.ndarray, shape: tuple[int, ...], head: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Returns `head` of each image's last feature maps, [N, *shape]."""
        pixels, results = np.asarray(pixels), np.empty((len(pixels), *shape), np.float32)

        def run_chunk(start: int) -> None:
            chunk = slice(start, start + self._chunk_size)
            remaining_chunk_count = math.ceil((len(pixels) - start) / self._chunk_size)
            thread_count = min(max(self._cpu_count // remaining_chunk_count, 1), _MAX_THREADS_PER_CHUNK)
            results[chunk] = head(self._compute_features(pixels[chunk], thread_count))

        list(_get_thread_pool(os.getpid()).map(run_chunk, range(0, len(pixels), self._chunk_size)))
        return results

    def _compute_features(self, pixels: np.ndarray, thread_count: int) -> np.ndarray:
        """Runs on a thread of the pool. The other threads join only when the pool has no earlier work for them."""
        program, state = self._program, self._thread_state
        if not hasattr(state, "memory"):
            state.memory = inference_program.allocate_aligned(program.memory_size, self._dtype)
        program.input.get_view(state.memory)[: len(pixels)] = self._normalize_pixels(pixels)
        jobs = self._list_jobs(len(pixels), thread_count)
        arguments = thread_count, jobs, state.memory, np.zeros(CLAIMS + len(jobs), np.int64)
        for thread_index in range(1, thread_count):
            _get_thread_pool(os.getpid()).submit(self._execute_jobs, thread_index, *arguments)
        self._execute_jobs(0, *arguments)
        return program.output.get_view(state.memory)[: len(pixels)].astype(np.float32)

    def _execute_jobs(
        self, thread_index: int, thread_count: int, jobs: np.ndarray, memory: np.ndarray, counters: np.ndarray
    ) -> None:
        program, state = self._program, self._thread_state
        if not hasattr(state, "buffers"):
            state.buffers = (
                inference_program.allocate_aligned(
                    inference_jobs.get_scratch_size(program.max_channel_count), self._dtype
                ),
                np.empty(SPARSE_ROWS, np.int64),
                inference_program.allocate_aligned(inference_jobs.get_sums_size(program.max_channel_count), np.float32),
            )
        arrays = jobs, program.tables, program.constants, memory, counters, *state.buffers
        while not self._run_jobs(thread_index, thread_count, len(jobs), *(array.ctypes.data for array in arrays)):
            time.sleep(_RETRY_SECONDS)

    def _normalize_pixels(self, pixels: np.ndarray) -> np.ndarray:
        x, program = pixels.astype(np.float32), self._program
        if program.min_variance is not None:
            x -= x.mean((1, 2, 3), keepdims=True)
            return x / np.sqrt(np.maximum(np.square(x).mean((1, 2, 3), keepdims=True), program.min_variance))
        if x.shape[3] < program.input.channel_count:  # gray to RGB
            x = x.repeat(program.input.channel_count, 3)
        scale, shift = np.tile(program.affine, x.shape[2])
        rows = x.reshape(-1, len(scale))  # broadcasting over three channels is slow
        rows *= scale
        rows += shift
        return rows.reshape(x.shape)
