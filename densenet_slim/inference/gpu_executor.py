"""Runs a DenseNet's checkpoint on a GPU: with cuDNN alone, or as one XLA program for each of a few batch sizes."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from densenet_slim.backends.cuda.selection import select_cuda_backend
from densenet_slim.backends.cuda.trial import Pass
from densenet_slim.backends.gpu_costs import Workload
from densenet_slim.backends.xla import XlaBackend
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.inference import runtimes
from densenet_slim.nets import functional
from densenet_slim.nets.backend import Backend
from densenet_slim.nets.nets_factory import TRACE_LOCK

_MIN_BATCH_SIZE = 16  # a GPU takes about as long for fewer images
_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS = 1024, 256 * 224**2


def _limit_batch_size(image_pixels: int) -> int:
    return min(max(_MAX_BATCH_PIXELS // image_pixels, 1), _MAX_BATCH_SIZE)


def pad_to_compiled_sizes(run_batch: Callable[[np.ndarray], tf.Tensor]) -> Callable[[np.ndarray], np.ndarray]:
    """Returns `run_batch` for any number of images. It pads them to a size that XLA has compiled, if one suffices."""
    compiled_sizes: list[int] = []

    def run_padded(pixels: np.ndarray) -> np.ndarray:
        limit = _limit_batch_size(pixels.shape[1] * pixels.shape[2])
        count = min(max(len(pixels), _MIN_BATCH_SIZE), limit)
        if not any(size >= count for size in compiled_sizes):
            compiled_sizes.append(max(count, min(2 * max(compiled_sizes, default=0), limit)))
        size = min(size for size in compiled_sizes if size >= count)
        chunks = (pixels[start : start + size] for start in range(0, len(pixels), size))
        results = [
            run_batch(each if len(each) == size else np.resize(each, (size, *each.shape[1:]))) for each in chunks
        ]
        return np.concatenate(results)[: len(pixels)]

    return run_padded


class GpuExecutor:
    """The weights are arguments of the program, so that every checkpoint of a network shares its cache entry.

    With --backend=auto, batches run uncompiled until compiling would have been faster for those already run.
    """

    def __init__(self, checkpoint: LoadedCheckpoint, dtype: tf.DType, backend_name: str) -> None:
        """`backend_name` is the value of --backend."""
        self._card, self._dtype, self._backend_name = checkpoint.card, dtype, backend_name
        card, transform = checkpoint.card, checkpoint.card.transform
        self._network = functional.describe_network(
            card.spec, card.num_classes, transform.size, transform.network_channels
        )
        shapes = self._network[0]
        # In order of use, so that XLA reduces a block's concatenation of its weights to one slice.
        kernels = {name: shape for name, shape in shapes.items() if len(shape) > 1 and "/logits/" not in name}
        moments = {name: shape for name, shape in shapes.items() if "/moving_" in name}
        others = {name: shape for name, shape in shapes.items() if name not in kernels and name not in moments}
        self._groups = kernels, moments, others
        vectors = (np.concatenate([checkpoint.weights[name].ravel() for name in group]) for group in self._groups)
        self._vectors = [
            tf.cast(tf.identity(vector), kind)
            for vector, kind in zip(vectors, [dtype, "float32", "float32"], strict=True)
        ]
        self._traced: dict[tuple[str, int | None], tf.types.experimental.ConcreteFunction] = {}
        self._uncompiled_count = 0
        self.compute_logits = self._create_function("Logits")
        self.compute_features = self._create_function("last_batch_norm_relu")

    def _create_function(self, end_point: str) -> Callable[[np.ndarray], np.ndarray]:
        run_compiled = pad_to_compiled_sizes(functools.partial(self.run_batch, end_point))
        run_uncompiled = functools.partial(self.run_batch, end_point, is_compiled=False)

        def run_batches(pixels: np.ndarray) -> np.ndarray:
            size = min(len(pixels), _limit_batch_size(self._card.transform.pixel_count))
            workload = Workload.from_network(*self._network, size, is_training=False)
            self._uncompiled_count += len(pixels)
            if self._backend_name != "auto" or workload.is_worth_compiling(self._uncompiled_count / size):
                return run_compiled(pixels)
            return runtimes.map_chunks(run_uncompiled, pixels, size)

        return run_batches

    def run_batch(self, end_point: str, pixels: np.ndarray | tf.Tensor, is_compiled: bool = True) -> tf.Tensor:
        """Starts one batch, and returns its result without waiting for it."""
        batch_size = len(pixels) if is_compiled else None
        with TRACE_LOCK:
            if (key := (end_point, batch_size)) not in self._traced:
                backend = self._select_backend(len(pixels)) if is_compiled else Backend()
                apply_network = functools.partial(self._apply_network, end_point, backend)
                function = tf.function(apply_network, jit_compile=is_compiled, autograph=False)
                spec = tf.TensorSpec([batch_size, *pixels.shape[1:]], tf.uint8)
                self._traced[key] = function.get_concrete_function(spec)
        return self._traced[key](tf.convert_to_tensor(pixels))

    def _select_backend(self, batch_size: int) -> Backend:
        card, workload = self._card, Workload.from_network(*self._network, batch_size, is_training=False)
        passes = [Pass((batch_size, *card.transform.shape, card.transform.network_channels), is_training=False)]
        return select_cuda_backend(self._backend_name, card.spec, self._dtype, workload, passes) or XlaBackend()

    def _apply_network(self, end_point: str, backend: Backend, pixels: tf.Tensor) -> tf.Tensor:
        weights: dict[str, tf.Tensor] = {}
        for shapes, vector in zip(self._groups, self._vectors, strict=True):
            weights.update(zip(shapes, backend.split_weights(vector, list(shapes.values())), strict=True))
        images = tf.cast(self._card.transform.normalize(pixels), self._dtype)
        outputs = functional.apply(self._card.spec, weights, images, functional.Mode(backend=backend))
        return tf.cast(outputs.end_points[end_point], tf.float32)
