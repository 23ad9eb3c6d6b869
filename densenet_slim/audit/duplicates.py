"""Near-duplicates: neighbors by embedding or by thumbnail are candidates, and their aligned pixels decide."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from densenet_slim.audit import alignment, neighbors
from densenet_slim.utils import progress

MIN_THRESHOLD, MAX_THRESHOLD = 0.9, 0.99
_MISMATCH_RATIO = 0.25  # a duplicate's 1 - similarity, at most, as a fraction of that of the reference neighbors
_REFERENCE_RANKS = slice(12, 16)  # neighbors that are assumed to be similar images, not duplicates
_CANDIDATE_COUNT = 3  # per image, from each of the two searches
_POOLED_SIZE = 8
_PAIRS_PER_BATCH = 128


class Duplicates(NamedTuple):
    """Arrays of [N]. An image without a duplicate is alone in its set, with match -1 and similarity NaN."""

    set_ids: np.ndarray
    matches: np.ndarray  # the index of the most similar duplicate
    similarities: np.ndarray


def find_duplicates(
    vectors: np.ndarray, thumbnails: np.ndarray, content_hashes: np.ndarray, threshold: float | None
) -> Duplicates:
    """Links the images that have equal pixels, or a similarity of at least `threshold`.

    Args:
        vectors: float32 [N, D] of unit length, from the embeddings.
        thumbnails: uint8 [N, THUMBNAIL_SIZE, THUMBNAIL_SIZE].
        content_hashes: uint64 [N].
        threshold: The lowest result of `alignment.compute_similarities` for a near-duplicate. With None it is
            MIN_THRESHOLD, and rises to MAX_THRESHOLD for an image that many others resemble, as with digits or scans.
    """
    rows = np.arange(len(vectors))
    _, distinct_rows, inverse = np.unique(content_hashes, return_index=True, return_inverse=True)
    distinct_rows, first_rows = np.sort(distinct_rows), distinct_rows[inverse]
    equal_pairs = np.column_stack([rows, first_rows])[rows != first_rows]
    near_pairs, scores = _find_similar_pairs(vectors[distinct_rows], thumbnails[distinct_rows], threshold)
    pairs, scores = np.vstack([equal_pairs, distinct_rows[near_pairs]]), np.r_[np.ones(len(equal_pairs)), scores]

    set_ids = connected_components(coo_matrix((np.ones(len(pairs)), pairs.T), (len(rows),) * 2), directed=False)[1]
    order = np.argsort(-scores, kind="stable")
    matched_rows, positions = np.unique(pairs[order], return_index=True)  # each image's first position, flattened
    matches, similarities = np.full(len(rows), -1), np.full(len(rows), np.nan)
    matches[matched_rows] = pairs[order, ::-1].ravel()[positions]
    similarities[matched_rows] = scores[order][positions // 2]
    return Duplicates(set_ids, matches, similarities)


def _find_similar_pairs(
    vectors: np.ndarray, thumbnails: np.ndarray, threshold: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index pairs [M, 2] that reach the threshold, and their similarities."""
    rows, indices = np.arange(len(vectors)), _search_neighbors(vectors, thumbnails)
    pairs = np.unique(np.sort(_list_pairs(rows, indices[:, :, :_CANDIDATE_COUNT])), axis=0)
    scores = _compare_pairs(thumbnails, pairs)
    is_similar = scores >= (threshold or MIN_THRESHOLD)
    pairs, scores = pairs[is_similar], scores[is_similar]
    if threshold:
        return pairs, scores
    matched_rows, baselines = np.unique(pairs), np.zeros(len(rows))
    references = _list_pairs(matched_rows, indices[matched_rows, :, _REFERENCE_RANKS])
    np.maximum.at(baselines, references[:, 0], _compare_pairs(thumbnails, references))
    is_similar = scores >= np.minimum(1 - _MISMATCH_RATIO * (1 - baselines[pairs].max(1)), MAX_THRESHOLD)
    return pairs[is_similar], scores[is_similar]


def _search_neighbors(vectors: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Returns indices [N, 2 searches, rank]. Embeddings tolerate crops, and thumbnails blur and compression."""
    rows, factor = np.arange(len(vectors)), alignment.THUMBNAIL_SIZE // _POOLED_SIZE
    pooled = thumbnails.reshape(-1, _POOLED_SIZE, factor, _POOLED_SIZE, factor).mean((2, 4), np.float32)
    gradients = np.hstack([np.diff(pooled, axis=axis).reshape(len(rows), -1) for axis in (1, 2)])
    spaces = vectors, neighbors.reduce_dimensions(gradients, _POOLED_SIZE**2)
    return np.stack([neighbors.find_neighbors(space, _REFERENCE_RANKS.stop, rows)[0] for space in spaces], 1)


def _list_pairs(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns [M, 2], which pairs each of `rows` with each of its neighbors in `indices`, [rows, searches, rank]."""
    return np.column_stack([rows[np.nonzero(indices >= 0)[0]], indices[indices >= 0]])


def _compare_pairs(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    batches = np.array_split(pairs, len(pairs) // _PAIRS_PER_BATCH + 1)
    results = progress.parallel_map(lambda batch: alignment.compute_similarities(*thumbnails[batch.T]), batches)
    return np.concatenate(list(progress.show_progress(results, len(batches), "comparing", "batch")))
