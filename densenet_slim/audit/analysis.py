"""The three checks of an audit, on arrays. This module reads no file and runs no network."""

import dataclasses

import numpy as np

from densenet_slim.audit import duplicates, label_errors, neighbors, outliers
from densenet_slim.data.splitting import find_linked_components

_SEARCH_DIMENSIONS = 128


@dataclasses.dataclass(frozen=True, eq=False)
class ImageArrays:
    """What the checks know about N images."""

    embeddings: np.ndarray  # float32 [N, D]
    thumbnails: np.ndarray  # uint8 [N, THUMBNAIL_SIZE, THUMBNAIL_SIZE]
    choices: np.ndarray  # from `Task.list_choices`
    content_hashes: np.ndarray
    group_hashes: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    """The scores of every image."""

    duplicates: duplicates.Duplicates
    labels: label_errors.LabelScores
    outlier_scores: np.ndarray
    component_ids: np.ndarray


def analyze_images(arrays: ImageArrays, duplicate_threshold: float | None = None) -> Analysis:
    """Runs every check. `duplicate_threshold` is that of `duplicates.find_duplicates`.

    Duplicates and images of one group form a component. No image is evidence for another of its component.
    """
    embeddings = arrays.embeddings - arrays.embeddings.mean(0, np.float64).astype(np.float32)
    deviations = np.sqrt(np.einsum("nd,nd->d", embeddings, embeddings) / len(embeddings))
    embeddings /= deviations + (1e-3 * deviations.mean() or 1)
    vectors = neighbors.reduce_dimensions(embeddings, _SEARCH_DIMENSIONS)
    matches = duplicates.find_duplicates(vectors, arrays.thumbnails, arrays.content_hashes, duplicate_threshold)
    component_ids = find_linked_components(matches.set_ids, arrays.group_hashes)
    return Analysis(
        matches,
        label_errors.score_labels(embeddings, arrays.choices, component_ids),
        outliers.score_outliers(arrays.embeddings, vectors, component_ids),
        component_ids,
    )
