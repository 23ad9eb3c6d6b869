"""The splitter of the converter and the trainer. Membership is a function of an example's group or pixels."""

import hashlib

import numpy as np
from scipy.sparse import coo_matrix, csr_matrix
from scipy.sparse.csgraph import connected_components

from densenet_slim.data.identity import NO_GROUP
from densenet_slim.tasks.base import Task

_MAX_HASH = np.iinfo(np.uint64).max


def select_validation(
    task: Task, labels: np.ndarray, content_hashes: np.ndarray, group_hashes: np.ndarray, fraction: float, seed: int = 0
) -> np.ndarray:
    """Selects about `fraction` of the examples for validation.

    Examples with equal pixels or an equal group form a component. It is selected if its hash, mapped to [0, 1), is
    below `fraction`, so neither labels, order nor other examples affect it. The one exception: a class that would be
    absent from a split gets one component moved there, unless that removes a class from the training split.

    Args:
        task: Gives the classes of `labels`.
        labels: Each example's.
        content_hashes: uint64 [N].
        group_hashes: uint64 [N], with NO_GROUP for an example without a group.
        fraction: The probability that a component is selected, in [0, 1).
        seed: Selects an independent split.

    Returns:
        bool [N], true for validation examples. At least one example is not selected.
    """
    if not fraction or not len(labels):
        return np.zeros(len(labels), bool)
    component_ids = find_linked_components(content_hashes, group_hashes)
    has_group = group_hashes != NO_GROUP
    keys = np.full(component_ids.max() + 1, _MAX_HASH, np.uint64)
    is_key = has_group | ~np.isin(component_ids, component_ids[has_group])
    np.minimum.at(keys, component_ids[is_key], np.where(has_group, group_hashes, content_hashes)[is_key])
    scores = _map_to_unit_interval(keys, seed)
    is_validation = scores < fraction
    _cover_classes(is_validation, scores, _build_membership(*task.list_memberships(labels), component_ids))
    return is_validation[component_ids]


def get_default_validation_fraction(example_count: int) -> float:
    """Returns the trainer's default hold-out: a tenth, capped at 1,000 images, but at least a fiftieth."""
    return min(0.1, max(1000 / example_count, 0.02))


def find_linked_components(content_hashes: np.ndarray, group_hashes: np.ndarray) -> np.ndarray:
    """Returns [N] of component ids. Examples with an equal content hash or an equal group share an id."""
    rows = np.arange(len(content_hashes))
    group_rows = np.where(group_hashes == NO_GROUP, rows, _find_first_rows(group_hashes))
    edges = (np.tile(rows, 2), np.concatenate([_find_first_rows(content_hashes), group_rows]))
    return connected_components(coo_matrix((np.ones(2 * len(rows)), edges), (len(rows),) * 2), directed=False)[1]


def _find_first_rows(hashes: np.ndarray) -> np.ndarray:
    _, first_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first_rows[inverse]


def _map_to_unit_interval(keys: np.ndarray, seed: int) -> np.ndarray:
    """Mixes `seed` into `keys` with SplitMix64's finalizer. Changing this changes every user's split."""
    mixed = keys ^ np.frombuffer(hashlib.sha256(str(seed).encode()).digest(), "<u8")[0]
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(multiplier)
    return ((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


def _build_membership(rows: np.ndarray, class_ids: np.ndarray, component_ids: np.ndarray) -> csr_matrix:
    """Returns the 0/1 matrix [components, classes + 1]. The last column is a class that every component has."""
    class_ids = np.unique(class_ids, return_inverse=True)[1]
    columns = np.concatenate([class_ids, np.full(len(component_ids), class_ids.max(initial=-1) + 1)])
    entries = (np.ones(len(columns), bool), (np.concatenate([component_ids[rows], component_ids]), columns))
    return csr_matrix(entries).astype(np.int64)


def _cover_classes(is_validation: np.ndarray, scores: np.ndarray, membership: csr_matrix) -> None:
    """Updates `is_validation` [components] so that each class is in train, and where possible in validation."""
    by_class = membership.tocsc()
    totals = np.diff(by_class.indptr)
    train_counts = membership.T @ ~is_validation

    def list_components(class_id: int) -> np.ndarray:
        components = by_class.indices[by_class.indptr[class_id] : by_class.indptr[class_id + 1]]
        return components[np.argsort(scores[components])]

    def list_classes(component: int) -> np.ndarray:
        return membership.indices[membership.indptr[component] : membership.indptr[component + 1]]

    rarest_first = np.argsort(totals, kind="stable")
    for class_id in rarest_first:
        if not train_counts[class_id]:
            component = list_components(class_id)[-1]
            is_validation[component] = False
            train_counts[list_classes(component)] += 1
    for class_id in rarest_first:
        if train_counts[class_id] == totals[class_id]:
            for component in list_components(class_id):
                if (train_counts[list_classes(component)] > 1).all():
                    is_validation[component] = True
                    train_counts[list_classes(component)] -= 1
                    break
