"""The probability that each label is wrong, from a cross-validated kernel discriminant and a model of label noise."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse, special
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics import recall_score
from sklearn.preprocessing import normalize

from densenet_slim.tasks.label_parsing import MASKED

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

    probabilities: np.ndarray  # [N] that the image's most doubtful choice is wrong; NaN if none is checked
    corrections: np.ndarray  # [N, 2]: that decision, and its likeliest other option
    is_checked: np.ndarray  # [decisions, options]
    balanced_accuracy: float | None  # of the held-out predictions, against the given labels


def score_labels(embeddings: np.ndarray, choices: np.ndarray, component_ids: np.ndarray) -> LabelScores:
    """Scores each label with a classifier that was fitted without the image's whole component.

    An option is checked if it occurs in MIN_CLASS_COMPONENTS components, and another option of its decision does too.

    Args:
        embeddings: float32 [N, D], with standardized columns.
        choices: The result of `Task.list_choices`, [N, decisions].
        component_ids: [N], equal for images that must not be evidence for each other.
    """
    shape = choices.shape[1], int(choices.max(initial=0)) + 1
    is_checked = _count_components(_encode_choices(choices), component_ids).reshape(shape) >= MIN_CLASS_COMPONENTS
    is_checked &= is_checked.sum(1, keepdims=True) > 1
    choices = np.where(is_checked[np.arange(shape[0]), choices], choices, MASKED)
    probabilities, corrections = np.full(len(choices), -1.0), np.zeros((len(choices), 2), int)
    if not len(rows := np.flatnonzero((choices != MASKED).any(1))):
        return LabelScores(probabilities * np.nan, corrections, is_checked, None)
    membership = _encode_choices(choices[rows], shape[1])[:, np.flatnonzero(is_checked)]
    features, folds = _map_to_kernel_space(embeddings, rows), assign_folds(membership, component_ids[rows])
    logits, has_evidence = _predict_held_out(features, membership, folds, int(is_checked.any(1).sum()))
    accuracies, column_decisions = [], np.nonzero(is_checked)[0]
    for decision in np.unique(column_decisions):
        options, is_known = np.flatnonzero(is_checked[decision]), choices[rows, decision] != MASKED
        cells = np.ix_(is_known, column_decisions == decision)
        known, labels, known_logits = (
            rows[is_known],
            np.searchsorted(options, choices[rows[is_known], decision]),
            logits[cells],
        )
        accuracies.append(recall_score(labels, known_logits.argmax(1), average="macro"))
        given = np.arange(len(labels)), labels
        errors = np.where(has_evidence[cells][given], _compute_error_probabilities(known_logits, labels), -1)
        known_logits[given], is_worse = -np.inf, errors > probabilities[known]
        probabilities[known[is_worse]] = errors[is_worse]
        corrections[known[is_worse], 0], corrections[known[is_worse], 1] = (
            decision,
            options[known_logits.argmax(1)[is_worse]],
        )
    return LabelScores(
        np.where(probabilities < 0, np.nan, probabilities), corrections, is_checked, float(np.mean(accuracies))
    )


def assign_folds(membership: sparse.csr_array, component_ids: np.ndarray) -> np.ndarray:
    """Returns each image's fold, [N]. Components are sorted by their rarest option, and then assigned in rotation."""
    rarity_ranks = np.argsort(np.argsort(-membership.sum(0))) + 1
    _, inverse = np.unique(component_ids, return_inverse=True)
    keys = np.zeros(inverse.max() + 1)
    np.maximum.at(keys, inverse, membership.multiply(rarity_ranks).max(1).toarray().ravel())
    return np.argsort(np.argsort(keys, kind="stable"))[inverse] % _FOLD_COUNT


def _encode_choices(choices: np.ndarray, option_count: int | None = None) -> sparse.csr_array:
    """Returns [N, decisions * options], with 1 for each selected option."""
    (rows, decisions), count = np.nonzero(choices != MASKED), option_count or int(choices.max(initial=0)) + 1
    entries = np.ones(len(rows), np.float32), (rows, decisions * count + choices[rows, decisions])
    return sparse.csr_array(entries, (len(choices), choices.shape[1] * count))


def _count_components(membership: sparse.csr_array, component_ids: np.ndarray) -> np.ndarray:
    """Returns the number of components that have an image in each column of `membership`, [N, classes]."""
    return ((_encode_choices(component_ids[:, None]).T @ membership) > 0).sum(0)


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


def _predict_held_out(
    features: np.ndarray, membership: sparse.csr_array, folds: np.ndarray, decision_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each option's linear discriminant, fitted on the other folds, and whether those have that option."""
    logits, has_evidence = np.empty(membership.shape, np.float32), np.empty(membership.shape, bool)
    moments, sums, totals = features.T @ features, membership.T @ features, membership.sum(0)
    for rows in (np.flatnonzero(folds == fold) for fold in np.unique(folds)):
        held_out, counts = features[rows], (totals - membership[rows].sum(0)).astype(np.float32)
        means = (sums - membership[rows].T @ held_out) / np.maximum(counts, 1)[:, None]
        # The covariance within an option, averaged over the decisions.
        covariance = (moments - held_out.T @ held_out - (means.T * counts) @ means / decision_count) / max(
            len(folds) - len(rows), 1
        )
        covariance[np.diag_indices_from(covariance)] += _SHRINKAGE * np.trace(covariance) / len(covariance) + 1e-6
        weights = linalg.cho_solve(linalg.cho_factor(covariance), means.T)
        logits[rows], has_evidence[rows] = held_out @ weights - (means.T * weights).sum(0) / 2, counts > 0
    return logits, has_evidence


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
