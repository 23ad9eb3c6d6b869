"""Nearest neighbors in O(N log N) time and O(N) memory: exact in small sets, and by random projection trees."""

from collections.abc import Iterator

import numpy as np
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

MAX_EXACT_COUNT = 8192
_LEAF_SIZE = 1024
_TREE_COUNT = 8
_MAX_PCA_ROWS = 8192


def reduce_dimensions(vectors: np.ndarray, dimension_count: int) -> np.ndarray:
    """Projects float32 [N, D] on its first principal components, and returns rows of unit length."""
    if min(vectors.shape) > dimension_count:
        sample = vectors[:: -(-len(vectors) // _MAX_PCA_ROWS)]
        with np.errstate(invalid="ignore"):  # equal rows have no variance to explain
            vectors = PCA(dimension_count, svd_solver="covariance_eigh").fit(sample).transform(vectors)
    return normalize(vectors)


def find_neighbors(vectors: np.ndarray, neighbor_count: int, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds each row's most similar rows outside its group. Above MAX_EXACT_COUNT rows, the search is approximate.

    Args:
        vectors: float32 [N, D], of unit length.
        neighbor_count: K.
        group_ids: [N]. Rows with equal ids are never neighbors.

    Returns:
        Row indices [N, K] and cosine similarities [N, K], most similar first. A missing neighbor has -1 and -inf.
    """
    indices = np.full((len(vectors), neighbor_count), -1)
    similarities = np.full(indices.shape, -np.inf, np.float32)
    for queries, candidates in _iterate_blocks(vectors):
        block = vectors[queries] @ vectors[candidates].T
        block[group_ids[queries, None] == group_ids[candidates]] = -np.inf
        count = min(neighbor_count, len(candidates))
        columns = np.argpartition(block, -count)[:, -count:]
        new_indices, new_similarities = candidates[columns], np.take_along_axis(block, columns, 1)
        new_similarities[(new_indices[:, :, None] == indices[queries, None]).any(2)] = -np.inf
        merged = np.hstack([similarities[queries], new_similarities])
        order = np.argsort(-merged, kind="stable")[:, :neighbor_count]
        indices[queries] = np.take_along_axis(np.hstack([indices[queries], new_indices]), order, 1)
        similarities[queries] = np.take_along_axis(merged, order, 1)
    return indices, similarities


def _iterate_blocks(vectors: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the query rows and the candidate rows of each block of similarities to compute."""
    all_rows, random = np.arange(len(vectors)), np.random.default_rng(0)
    if len(vectors) <= MAX_EXACT_COUNT:
        yield from ((all_rows[start : start + _LEAF_SIZE], all_rows) for start in range(0, len(vectors), _LEAF_SIZE))
        return
    nodes = [all_rows] * _TREE_COUNT
    while nodes:
        if len(rows := nodes.pop()) <= _LEAF_SIZE:
            yield rows, rows
            continue
        node_vectors = vectors[rows]
        sample = node_vectors[random.choice(len(rows), 64)]
        sample -= sample.mean(0)
        direction = sample.T @ (sample @ sample[0])  # a power iteration: high variance separates few close pairs
        nodes += np.array_split(rows[np.argsort(node_vectors @ direction)], 2)
