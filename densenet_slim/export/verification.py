"""Compares an export, in its own runtime, with the checkpoint."""

import timeit

import numpy as np
import tensorflow as tf

from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.graph.folding import build_unfolded_graph
from densenet_slim.inference.runtimes import ExportedModel
from densenet_slim.inference.tensorflow_functions import build_tensorflow_functions
from densenet_slim.utils.errors import UserError

MAX_ERROR = 1e-3  # absolute, per logit; scaled up where logits exceed 100
MAX_ENSEMBLE_LOGIT = 25  # beyond it, the mean probability of `Task.combine_logits` saturates in float64
BATCH_SIZES = (1, 5)


def compute_reference_logits(checkpoint: LoadedCheckpoint, pixels: np.ndarray) -> np.ndarray:
    """Maps uint8 `pixels` [N, height, width, channels] to logits [N, classes] with the unfolded network."""
    compute_logits, _ = build_tensorflow_functions(build_unfolded_graph(checkpoint), tf.float32, jit_compile=False)
    return compute_logits(pixels)


def check_logits(exported: ExportedModel, pixels: np.ndarray, expected: np.ndarray, max_logit: float = np.inf) -> float:
    """Returns the largest error against the logits `expected`, at each batch size. Raises UserError over the limit.

    Both sides are first clipped to a magnitude of `max_logit`.
    """
    expected, results = expected.clip(-max_logit, max_logit), _run_batch_sizes(exported, pixels)
    errors = [np.abs(logits.clip(-max_logit, max_logit) - expected[rows]).max() for rows, logits in results]
    error, limit = float(np.max(errors)), MAX_ERROR * max(1, np.abs(expected).max() / 100)
    if not error <= limit:
        raise UserError(f"in {exported.runtime}, logits differ from the checkpoint's by {error:.2g}, over {limit:.2g}")
    return error


def check_agreement(
    exported: ExportedModel, pixels: np.ndarray, expected: np.ndarray, min_agreement: float
) -> tuple[float, float]:
    """Returns the fraction of decisions on which an int8 export matches `expected`, and the largest logit error.

    Raises:
        UserError: If the fraction is below `min_agreement`, or the outputs are inconsistent.
    """
    _run_batch_sizes(exported, pixels)
    logits = exported.compute_logits(pixels)
    matches = exported.card.task.compare_decisions(logits, expected)
    if not matches.mean() >= min_agreement:
        raise UserError(
            f"int8 agrees with the checkpoint on {matches.mean():.1%} of {matches.size} decisions, under the limit of "
            f"{min_agreement:.1%}; raise --calibration_images, lower --min_agreement, or export without --int8"
        )
    return float(matches.mean()), float(np.abs(logits - expected).max())


def measure_latency(exported: ExportedModel, pixels: np.ndarray) -> float:
    """Returns the median seconds per call, on the smallest batch that the export accepts."""
    batch = np.resize(pixels, (exported.batch_size or 1, *pixels.shape[1:])).astype(np.float32)
    return float(np.median(timeit.repeat(lambda: exported.run_batch(batch), number=1, repeat=15)))


def _run_batch_sizes(exported: ExportedModel, pixels: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns image indices and their logits for each batch size, after checking `predictions` against them."""
    results, card = [], exported.card
    for size in [exported.batch_size] if exported.batch_size else BATCH_SIZES:
        rows = np.arange(size) % len(pixels)
        logits, predictions = exported.run_batch(pixels[rows].astype(np.float32))
        if not np.isfinite(logits).all():
            raise UserError(f"in {exported.runtime}, the logits contain NaN or infinity")
        if not np.allclose(
            predictions, card.task.compute_outputs(logits), atol=1e-4 * max(1, *card.task.output_affine[0])
        ):
            raise UserError(f"in {exported.runtime}, the predictions are inconsistent with the logits")
        results.append((rows, logits))
    return results
