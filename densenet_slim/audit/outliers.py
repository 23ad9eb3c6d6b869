"""Outliers: images whose embedding is unusually far from its nearest neighbors."""

import numpy as np
from scipy import special

from densenet_slim.audit import neighbors

MIN_COMPONENTS = 20
_NEIGHBOR_COUNT = 10
_UPPER_QUANTILE = 0.9  # gives the scale; distances are skewed, so a two-sided deviation would be too small


def score_outliers(embeddings: np.ndarray, vectors: np.ndarray, component_ids: np.ndarray) -> np.ndarray:
    """Returns [N]: the mean distance to the nearest images of other components, as a robust z-score.

    Args:
        embeddings: float32 [N, D], not centered. The distance is the cosine distance of their square roots.
        vectors: float32 [N, any] of unit length, which select the neighbors.
        component_ids: [N]. With fewer than MIN_COMPONENTS distinct ids, every score is NaN.
    """
    _, first_rows = np.unique(component_ids, return_index=True)
    if len(first_rows) < MIN_COMPONENTS:
        return np.full(len(embeddings), np.nan)
    indices, _ = neighbors.find_neighbors(vectors, _NEIGHBOR_COUNT, component_ids)
    indices = np.where(indices >= 0, indices, first_rows[:_NEIGHBOR_COUNT])  # a leaf may be all one component
    distances = np.empty(len(embeddings))
    for rows in np.array_split(np.arange(len(embeddings)), len(embeddings) // 256 + 1):
        neighborhoods = embeddings[np.column_stack([rows, indices[rows]])]
        roots = np.copysign(np.sqrt(np.abs(neighborhoods)), neighborhoods)  # so that no few channels dominate
        roots /= np.linalg.norm(roots, axis=2, keepdims=True) + 1e-12
        distances[rows] = 1 - np.einsum("nd,nkd->nk", roots[:, 0], roots[:, 1:]).mean(1)
    median, upper = np.quantile(distances[first_rows], [0.5, _UPPER_QUANTILE])
    return (distances - median) / max((upper - median) / special.ndtri(_UPPER_QUANTILE), 1e-6)
