"""Runs a DenseNet's checkpoint on a GPU, as one XLA program for each of a few fixed batch sizes."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from densenet_slim.backends.cuda.selection import select_cuda_backend
from densenet_slim.backends.xla import XlaBackend
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.graph import folding
from densenet_slim.nets import functional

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
    """The weights are arguments of the program, so that every checkpoint of a network shares its cache entry."""

    def __init__(self, checkpoint: LoadedCheckpoint, dtype: tf.DType, backend_name: str) -> None:
        """`backend_name` is the value of --backend."""
        self._card, self._dtype = checkpoint.card, dtype
        card, transform = checkpoint.card, checkpoint.card.transform
        batch_pixels = _limit_batch_size(transform.pixel_count) * transform.pixel_count
        self._backend = select_cuda_backend(backend_name, card.spec, dtype, batch_pixels) or XlaBackend()
        shapes = functional.describe_network(card.spec, card.num_classes, transform.size, transform.network_channels)[0]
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
        self._function = tf.function(self._apply_network, jit_compile=True, autograph=False)
        self._traced: dict[tuple[str, int], tf.types.experimental.ConcreteFunction] = {}
        self.compute_logits = pad_to_compiled_sizes(functools.partial(self.run_batch, "Logits"))
        self.compute_features = pad_to_compiled_sizes(functools.partial(self.run_batch, "last_batch_norm_relu"))

    def run_batch(self, end_point: str, pixels: np.ndarray | tf.Tensor) -> tf.Tensor:
        """Starts one batch, and returns its result without waiting for it."""
        with folding.TRACE_LOCK:
            if (key := (end_point, len(pixels))) not in self._traced:
                self._traced[key] = self._function.get_concrete_function(
                    end_point, tf.TensorSpec(pixels.shape, tf.uint8)
                )
        return self._traced[key](end_point, tf.convert_to_tensor(pixels))

    def _apply_network(self, end_point: str, pixels: tf.Tensor) -> tf.Tensor:
        weights: dict[str, tf.Tensor] = {}
        for shapes, vector in zip(self._groups, self._vectors, strict=True):
            parts = tf.split(vector, [int(np.prod(shape)) for shape in shapes.values()])
            weights |= {name: tf.reshape(part, shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        images = tf.cast(self._card.transform.normalize(pixels), self._dtype)
        outputs = functional.apply(self._card.spec, weights, images, functional.Mode(backend=self._backend))
        return tf.cast(outputs.end_points[end_point], tf.float32)
