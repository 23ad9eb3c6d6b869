"""The probability that each label is wrong, from a cross-validated kernel discriminant and a model of label noise."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse, special
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics import recall_score
from sklearn.preprocessing import normalize

from densenet_slim.data.options import MASKED

MIN_CLASS_COMPONENTS = 5
_FOLD_COUNT = 10
_LANDMARK_COUNT = 1536
_KERNEL_GAMMA = 0.5
_SHRINKAGE = 0.3  # added to the covariance's diagonal, as a fraction of its mean
_CHUNK_ROWS = 4096
_MAX_CALIBRATION_VALUES = 2_000_000
_CALIBRATION_STARTS = [(slope, noise_rate) for slope in (1, 4, 16) for noise_rate in (0.01, 0.1)]
_NOISE_RATE_BOUNDS = (0.001, 0.4)
_NOISE_PRIOR_COUNT = 20  # a pseudocount of correct labels, so that weak evidence is not fitted as noise


class LabelScores(NamedTuple):
    """The result of `score_labels`."""

    probabilities: np.ndarray  # [N] that the label, or the most doubtful of several, is wrong; NaN if not checked
    class_ids: np.ndarray  # [N]: the likeliest other class or, for multi-label data, that most doubtful label
    is_checked: np.ndarray  # [classes]
    balanced_accuracy: float | None  # of the held-out predictions, against the given labels


def score_labels(
    embeddings: np.ndarray, labels: np.ndarray, component_ids: np.ndarray, class_count: int
) -> LabelScores:
    """Scores each label with a classifier that was fitted without the image's whole component.

    A class is checked if it occurs in MIN_CLASS_COMPONENTS components. For multi-label data, its absence must too.

    Args:
        embeddings: float32 [N, D], with standardized columns.
        labels: [N] of class ids, or [N, classes] of 1, 0 and MASKED.
        component_ids: [N], equal for images that must not be evidence for each other.
        class_count: The number of classes.
    """
    is_multi_label = labels.ndim == 2
    if is_multi_label:
        counts = np.minimum(*(_count_components(sparse.csr_array(labels == value), component_ids) for value in (0, 1)))
    else:
        counts = _count_components(_encode_one_hot(labels, class_count), component_ids)
    is_checked = counts >= MIN_CLASS_COMPONENTS
    probabilities, class_ids = np.full(len(labels), np.nan), np.full(len(labels), -1)
    if len(checked_ids := np.flatnonzero(is_checked)) < (1 if is_multi_label else 2):
        return LabelScores(probabilities, class_ids, np.zeros(class_count, bool), None)
    if is_multi_label:
        rows = np.flatnonzero((labels[:, is_checked] != MASKED).any(1))
        score, targets = _score_multi_label, labels[rows][:, is_checked]
    else:
        rows = np.flatnonzero(is_checked[labels])
        score, targets = _score_single_label, np.searchsorted(checked_ids, labels[rows])
    features, folds = _map_to_kernel_space(embeddings, rows), assign_folds(targets, component_ids[rows])
    probabilities[rows], columns, accuracy = score(features, targets, folds)
    class_ids[rows] = checked_ids[columns]
    return LabelScores(probabilities, class_ids, is_checked, accuracy)


def assign_folds(labels: np.ndarray, component_ids: np.ndarray) -> np.ndarray:
    """Returns each image's fold, [N]. Components are sorted by their rarest class, and then assigned in rotation."""
    positives = sparse.csr_array(labels == 1) if labels.ndim == 2 else _encode_one_hot(labels, labels.max() + 1)
    rarity_ranks = np.argsort(np.argsort(-positives.sum(0))) + 1
    _, inverse = np.unique(component_ids, return_inverse=True)
    keys = np.zeros(inverse.max() + 1)
    np.maximum.at(keys, inverse, positives.multiply(rarity_ranks).max(1).toarray().ravel())
    return np.argsort(np.argsort(keys, kind="stable"))[inverse] % _FOLD_COUNT


def _encode_one_hot(ids: np.ndarray, id_count: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(ids), np.float32), (np.arange(len(ids)), ids)), (len(ids), id_count))


def _count_components(membership: sparse.csr_array, component_ids: np.ndarray) -> np.ndarray:
    """Returns the number of components that have an image in each column of `membership`, [N, classes]."""
    return ((_encode_one_hot(component_ids, component_ids.max() + 1).T @ membership) > 0).sum(0)


def _map_to_kernel_space(embeddings: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns centered float32 [rows, landmarks], whose inner products approximate a Gaussian kernel."""
    landmarks = np.random.default_rng(0).permutation(rows)[:_LANDMARK_COUNT]
    kernel = Nystroem(gamma=_KERNEL_GAMMA, n_components=len(landmarks), random_state=0)
    kernel.fit(normalize(embeddings[landmarks].astype(np.float64)))  # duplicates make the kernel matrix singular
    features = np.empty((len(rows), len(landmarks)), np.float32)
    for chunk in _list_chunks(len(rows)):
        features[chunk] = kernel.transform(normalize(embeddings[rows[chunk]].astype(np.float64)))
    features -= features.mean(0, np.float64)
    return features


def _list_chunks(row_count: int) -> list[slice]:
    return [slice(start, start + _CHUNK_ROWS) for start in range(0, row_count, _CHUNK_ROWS)]


def _iterate_folds(
    features: np.ndarray, membership: sparse.csr_array, folds: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """Yields each fold's rows, and of all other rows: each column's count and mean, and the second-moment matrix."""
    moments, sums, counts = features.T @ features, membership.T @ features, membership.sum(0)
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        held_out, fold_counts = features[rows], (counts - membership[rows].sum(0)).astype(np.float32)
        means = (sums - membership[rows].T @ held_out) / np.maximum(fold_counts, 1)[:, None]
        yield rows, fold_counts, means, moments - held_out.T @ held_out


def _solve_discriminant(scatter: np.ndarray, row_count: int, directions: np.ndarray) -> np.ndarray:
    """Returns [D, K]: the inverse of the shrunk covariance, times each row of `directions`."""
    covariance = scatter / max(row_count, 1)
    ridge = _SHRINKAGE * np.trace(covariance) / len(covariance) + 1e-6
    covariance[np.diag_indices_from(covariance)] += ridge
    return linalg.cho_solve(linalg.cho_factor(covariance), directions.T)


def _score_single_label(
    features: np.ndarray, labels: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns each label's probability of being wrong, each image's likeliest other class, and the accuracy."""
    logits, has_evidence = np.empty((len(labels), labels.max() + 1), np.float32), np.empty(len(labels), bool)
    for rows, counts, means, moments in _iterate_folds(features, _encode_one_hot(labels, logits.shape[1]), folds):
        weights = _solve_discriminant(moments - (means.T * counts) @ means, len(labels) - len(rows), means)
        logits[rows] = features[rows] @ weights - (means.T * weights).sum(0) / 2
        has_evidence[rows] = counts[labels[rows]] > 0
    accuracy = recall_score(labels, logits.argmax(1), average="macro")
    probabilities = np.where(has_evidence, _compute_error_probabilities(logits, labels), np.nan)
    logits[np.arange(len(labels)), labels] = -np.inf
    return probabilities, logits.argmax(1), float(accuracy)


def _score_multi_label(
    features: np.ndarray, labels: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns each image's highest probability of a wrong label, that label's column, and the mean accuracy."""
    margins = np.empty(labels.shape, np.float32)
    membership = sparse.csr_array(np.hstack([labels == 0, labels == 1]), dtype=np.float32)
    for rows, counts, means, moments in _iterate_folds(features, membership, folds):
        negative, positive = np.split(means, 2)
        weights = _solve_discriminant(moments, len(labels) - len(rows), positive - negative)
        margins[rows] = features[rows] @ weights - ((positive + negative).T * weights).sum(0) / 2
        margins[rows] *= np.minimum(*np.split(counts, 2)) > 0
    probabilities, accuracies = np.zeros(labels.shape), []
    for column, is_known in enumerate(labels.T != MASKED):
        targets, logits = labels[is_known, column].astype(int), margins[is_known, column, None] * [0, 1]
        probabilities[is_known, column] = _compute_error_probabilities(logits, targets)
        accuracies.append(recall_score(targets, logits.argmax(1), average="macro"))
    return probabilities.max(1), probabilities.argmax(1), float(np.mean(accuracies))


def _compute_error_probabilities(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the posterior probability that each label is wrong, given `logits` [N, K] that exclude class priors.

    In the noise model, a label is redrawn from the class frequencies at some rate, so that rare classes are no more
    suspect than common ones. That rate and the logits' temperature are fitted to `labels` by maximum likelihood.
    """
    priors = np.bincount(labels, minlength=logits.shape[1]) / len(labels)
    sample = np.random.default_rng(0).permutation(len(labels))[: _MAX_CALIBRATION_VALUES // logits.shape[1]]
    scale = float(logits[sample].std(1).mean()) or 1.0

    def compute_likelihoods(parameters: np.ndarray, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Returns the probability of each given label, and of that label being both given and wrong."""
        slope, noise_rate = np.exp(parameters)
        posteriors = special.softmax(logits[rows] * (slope / scale) + np.log(priors), 1)
        agreement, redrawn = posteriors[np.arange(len(posteriors)), labels[rows]], noise_rate * priors[labels[rows]]
        return (1 - noise_rate) * agreement + redrawn, redrawn * (1 - agreement)

    def compute_loss(parameters: np.ndarray) -> float:
        log_prior = _NOISE_PRIOR_COUNT * np.log1p(-np.exp(parameters[1]))
        return -(np.log(compute_likelihoods(parameters, sample)[0]).sum() + log_prior) / len(sample)

    start = min(np.log(_CALIBRATION_STARTS), key=compute_loss)  # the loss can have two minima
    fitted = optimize.minimize(compute_loss, start, bounds=np.log([(0.01, 20), _NOISE_RATE_BOUNDS])).x
    given, wrong = np.hstack([compute_likelihoods(fitted, chunk) for chunk in _list_chunks(len(labels))])
    return wrong / given
