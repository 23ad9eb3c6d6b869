"""Assigns examples to stratified cross-validation folds, so that no group and no duplicate spans two folds."""

import numpy as np
from scipy.sparse import csr_matrix

from densenet_slim.data import splitting
from densenet_slim.tasks.base import Task
from densenet_slim.utils.errors import UserError


def assign_folds(
    task: Task, labels: np.ndarray, content_hashes: np.ndarray, group_hashes: np.ndarray, fold_count: int
) -> np.ndarray:
    """Returns each example's fold index, int64 [N]. It depends neither on a seed nor on the examples' order.

    Examples with equal pixels or an equal group form a component. Components are taken by descending fraction of a
    class that they hold. Each goes to the fold that minimizes the sum of the folds' squared class fractions.

    Args:
        task: Gives the classes of `labels`.
        labels: Each example's.
        content_hashes: uint64 [N].
        group_hashes: uint64 [N], with NO_GROUP for an example without a group.
        fold_count: The number of folds, none of which is empty.

    Raises:
        UserError: If there are fewer components than folds.
    """
    component_ids = splitting.find_linked_components(content_hashes, group_hashes)
    if (component_count := int(component_ids.max()) + 1) < fold_count:
        raise UserError(f"--num_folds={fold_count}, but the data has {component_count} groups or distinct images")
    rows, class_ids = task.list_memberships(labels)
    columns = np.concatenate([class_ids + 1, np.zeros(len(labels), int)])  # column 0 counts every example
    counts = csr_matrix((np.ones(len(columns)), (np.concatenate([component_ids[rows], component_ids]), columns)))
    fractions = counts.data / np.bincount(columns)[counts.indices]
    keys = np.full(component_count, np.iinfo(np.uint64).max)
    np.minimum.at(keys, component_ids, content_hashes)
    fold_fractions, fold_indices = np.zeros((counts.shape[1], fold_count)), np.zeros(component_count, np.int64)
    for component in np.lexsort((keys, -np.maximum.reduceat(fractions, counts.indptr[:-1]))):
        entries = slice(*counts.indptr[component : component + 2])
        fold_index = fold_indices[component] = (fractions[entries] @ fold_fractions[counts.indices[entries]]).argmin()
        fold_fractions[counts.indices[entries], fold_index] += fractions[entries]
    return fold_indices[component_ids]
