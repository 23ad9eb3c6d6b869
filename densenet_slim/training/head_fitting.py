"""Fits the classifier to the embeddings of the initial weights, for a run that trains nothing else.

The fit is a ridge regression. Cross-validation on the training examples selects its penalty, and gives the predictions
on which the task's own loss then fits one scale and the biases.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize

from densenet_slim.checkpoints.model_card import LoadedCheckpoint, Weights
from densenet_slim.data import splitting
from densenet_slim.inference.predictor import create_predictor
from densenet_slim.training import logger
from densenet_slim.training.config.planning import TrainingPlan
from densenet_slim.training.inputs import folds
from densenet_slim.training.inputs.examples import Examples
from densenet_slim.training.step import StepResults
from densenet_slim.training.validation import ValidationScore, score_logits

_FOLD_COUNT = 5
_PENALTIES = np.geomspace(0.03, 100, 15)  # as multiples of the number of examples
_VARIANCE_FLOOR = 0.05  # as a fraction of the mean variance, so that an almost constant channel is not amplified
_MAX_SCALE = 30.0
_BIAS_PRIOR_STD = 10.0
LossFunction = Callable[[tf.Tensor], tf.Tensor]  # logits -> each example's loss


class FittedHead(NamedTuple):
    """The classifier's variables, and what the log reports for step 0."""

    weights: Weights
    results: StepResults  # the out-of-fold loss, and the time taken
    score: ValidationScore | None


def fit_head(plan: TrainingPlan, weights: Weights) -> FittedHead:
    """Fits the classifier of `weights` on `plan.train` only. Every worker must call it, and gets the chief's result."""
    start_time, task, labels = time.monotonic(), plan.card.task, plan.train.get_labels()
    logger.info("Fitting the classifier to the embeddings of %s training images.", f"{len(labels):,}")
    backend = "auto" if plan.cluster.on_gpu or plan.compute.name != "cpu" else "cpu"
    predictor = create_predictor(LoadedCheckpoint(plan.card, weights, "the initial weights"), backend=backend)

    def compute_embeddings(examples: Examples) -> np.ndarray:
        return np.concatenate(list(map(predictor.compute_embeddings, examples.iterate_pixels(plan.card.transform))))

    def compute_losses(logits: tf.Tensor) -> tf.Tensor:
        losses = task.compute_losses(logits, tf.constant(labels), plan.recipe.label_smoothing, plan.class_weights)
        return losses / plan.unmasked_fraction

    hashes = plan.train.get_hashes()
    fold_count = min(_FOLD_COUNT, splitting.find_linked_components(*hashes).max() + 1)
    fold_indices = folds.assign_folds(task, labels, *hashes, fold_count)
    embeddings = compute_embeddings(plan.train)
    kernel, biases, loss = fit_linear_model(embeddings, task.encode_targets(labels), fold_indices, compute_losses)
    kernel, biases, score = plan.cluster.broadcast(kernel), plan.cluster.broadcast(biases), None
    results = StepResults(len(labels) / plan.global_batch, loss, time.monotonic() - start_time, 0, False)
    if plan.validation:
        logits = plan.cluster.broadcast(compute_embeddings(plan.validation) @ kernel + biases)
        score = score_logits(plan, plan.validation, [logits])
    return FittedHead(dict(zip(plan.variables.head_names, (kernel[None, None], biases), strict=True)), results, score)


def fit_linear_model(
    features: np.ndarray, targets: np.ndarray, fold_indices: np.ndarray, compute_losses: LossFunction
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the float32 kernel [channels, outputs], the biases, and the out-of-fold loss.

    Args:
        features: [N, channels].
        targets: [N, outputs], with NaN for masked.
        fold_indices: Each example's cross-validation fold, [N].
        compute_losses: Returns the loss of each of the N examples, given their logits.
    """
    features, is_known = features.astype(np.float64), ~np.isnan(targets)
    mean, variance = features.mean(0), features.var(0)
    deviation = np.sqrt(variance + _VARIANCE_FLOOR * variance.mean() + 1e-12)
    inputs = (features - mean) / deviation
    targets = np.where(is_known, targets - np.nansum(targets, 0) / np.maximum(is_known.sum(0), 1), 0)
    errors, held_out_scores = np.zeros(len(_PENALTIES)), np.zeros(targets.shape)
    solvers = [(rows := fold_indices == i, _Ridge(inputs[~rows], targets[~rows])) for i in np.unique(fold_indices)]
    for rows, solver in solvers:
        errors += [np.square(inputs[rows] @ solver.solve(x) - targets[rows])[is_known[rows]].sum() for x in _PENALTIES]
    penalty = _PENALTIES[errors.argmin()]
    for rows, solver in solvers:
        held_out_scores[rows] = inputs[rows] @ solver.solve(penalty)
    scale, biases, loss = _fit_scale_and_biases(held_out_scores, compute_losses)
    kernel = scale * _Ridge(inputs, targets).solve(penalty) / deviation[:, None]
    return kernel.astype(np.float32), (biases - mean @ kernel).astype(np.float32), loss


class _Ridge:
    """A ridge regression without an intercept, factorized once for every penalty."""

    def __init__(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        self._row_count, is_wide = max(len(inputs), 1), len(inputs) < inputs.shape[1]
        self._eigenvalues, vectors = np.linalg.eigh(inputs @ inputs.T if is_wide else inputs.T @ inputs)
        self._basis = inputs.T @ vectors if is_wide else vectors
        self._coefficients = vectors.T @ (targets if is_wide else inputs.T @ targets)

    def solve(self, penalty: float) -> np.ndarray:
        return self._basis @ (self._coefficients / (self._eigenvalues[:, None] + penalty * self._row_count))


def _fit_scale_and_biases(scores: np.ndarray, compute_losses: LossFunction) -> tuple[float, np.ndarray, float]:
    """Minimizes the mean loss of `scale * scores + biases`. A prior bounds the bias of a constant output."""
    prior_weight = 1 / (scores.size * _BIAS_PRIOR_STD**2)

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        with tf.device("CPU:0"), tf.GradientTape() as tape:
            tape.watch(logits := tf.constant(parameters[0] * scores + parameters[1:], tf.float32))
            loss = tf.reduce_mean(compute_losses(logits))
        gradient, biases = np.asarray(tape.gradient(loss, logits), np.float64), parameters[1:]
        gradients = np.append((gradient * scores).sum(), gradient.sum(0) + prior_weight * biases)
        return float(loss) + prior_weight * (biases @ biases) / 2, gradients

    start, bounds = np.append(1.0, np.zeros(scores.shape[1])), [(1, _MAX_SCALE), *[(None, None)] * scores.shape[1]]
    result = optimize.minimize(compute_objective, start, jac=True, bounds=bounds, options={"ftol": 1e-7})
    return result.x[0], result.x[1:], float(result.fun)
