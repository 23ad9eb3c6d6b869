"""Fits a convolution's int8 weights to minimize its output error against the float network, on int8 inputs."""

import numpy as np
import tensorflow as tf

from densenet_slim.graph import nodes

_MAX_PATCHES = 8192
_DAMPING = 0.02
_RIDGE = 10
_BLOCK_ROWS = 64


def fit_kernel(
    conv: nodes.Conv, kernel: np.ndarray, inputs: tf.Tensor, target: tf.Tensor, max_weight: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns integer weights of magnitude up to `max_weight`, and a multiplier per output channel.

    `kernel` maps error-free `inputs` to `target`.
    """
    patches, outputs = _sample_patches(conv, np.asarray(inputs), np.asarray(target))
    weights = kernel.reshape(-1, kernel.shape[3])
    patches -= patches.mean(0)  # the bias corrects the mean
    patches[:, ~weights.any(1)] = 0
    covariance = (patches.T @ patches).astype(np.float64)  # unlike TensorFlow, NumPy computes only one triangle
    regularizer = (np.diag(covariance).mean() + 1) * np.eye(len(weights))
    # A ridge regression of the errors on the inputs: many channels are correlated, and can compensate errors.
    correlation = tf.matmul(patches, outputs - tf.matmul(patches, weights), transpose_a=True)
    factor = tf.linalg.cholesky(covariance + _RIDGE * len(weights) / len(patches) * regularizer)
    weights = weights + tf.linalg.cholesky_solve(factor, tf.cast(correlation, tf.float64)).numpy()
    multiplier = compute_weight_scale(weights.reshape(kernel.shape), compute_channel_means(target), max_weight)
    rounded = _round_weights(weights / multiplier, covariance + _DAMPING * regularizer, max_weight)
    return rounded.reshape(kernel.shape), multiplier


def compute_weight_scale(kernel: np.ndarray, bias: np.ndarray, max_weight: int) -> np.ndarray:
    """Returns each output channel's weight scale, within the runtimes' limits and such that `bias` fits int32."""
    scale = np.maximum(np.abs(kernel).max((0, 1, 2)) / max_weight, np.abs(bias) / 2**28)
    return np.clip(scale, 2.0**-24, 128).astype(np.float32)


def compute_channel_means(x: tf.Tensor) -> np.ndarray:
    """Returns the float64 mean of each channel of `x`, [N, height, width, channels]."""
    return tf.reduce_mean(x, [1, 2]).numpy().mean(0, np.float64)


def _sample_patches(conv: nodes.Conv, inputs: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the input patches and target values of randomly sampled output pixels."""
    grid = target.shape[:3]
    indices = np.random.default_rng(0).choice(np.prod(grid), min(int(np.prod(grid)), _MAX_PATCHES), replace=False)
    image, row, column = np.unravel_index(indices, grid)
    padded = np.pad(inputs, [(0, 0), *conv.pads, (0, 0)]) if conv.pads != nodes.NO_PADS else inputs
    row_offsets, column_offsets = np.indices((conv.side, conv.side)).reshape(2, 1, -1)
    rows, columns = row[:, None] * conv.stride + row_offsets, column[:, None] * conv.stride + column_offsets
    return padded[image[:, None], rows, columns].reshape(len(indices), -1), target[image, row, column]


def _round_weights(weights: np.ndarray, covariance: np.ndarray, max_weight: int) -> np.ndarray:
    """Rounds row by row, and compensates each error in the remaining rows, as GPTQ does (Frantar et al., 2022)."""
    order = np.argsort(-np.diag(covariance), kind="stable")  # high-variance inputs first, for most compensation
    # With covariance = U D U', for a unit upper triangle U, column k of U is weight k's factor for each earlier error.
    upper = tf.linalg.cholesky(covariance[np.ix_(order[::-1], order[::-1])]).numpy()[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)
    weights = weights[order].astype(np.float32)
    rounded, errors = np.zeros_like(weights), np.zeros_like(weights)
    for start in range(0, len(order), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        for k, row in enumerate(weights[rows] + tf.matmul(feedback[rows, :start], errors[:start]).numpy(), start):
            value = np.rint(row + feedback[k, start:k] @ errors[start:k]).clip(-max_weight, max_weight)
            rounded[order[k]], errors[k] = value, weights[k] - value
    return rounded
