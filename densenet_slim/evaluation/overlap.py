"""Finds the examples whose images or groups a model trained on."""

from collections.abc import Sequence

import numpy as np

from densenet_slim.data.dataset import Dataset
from densenet_slim.data.identity import NO_GROUP, IdentitySet


def find_trained_examples(trained_on: IdentitySet, splits: Sequence[Dataset]) -> np.ndarray:
    """Returns bool [examples of `splits`]: whether each one's image or group was trained on.

    A group also counts if `splits` give it a trained-on image, since the run may have had other group ids or none.
    """
    content_hashes, group_hashes = join_hashes(splits)
    is_trained = trained_on.contains(content_hashes, group_hashes)
    has_group = group_hashes != NO_GROUP
    return is_trained | (has_group & np.isin(group_hashes, group_hashes[is_trained & has_group], kind="sort"))


def is_training_data(trained_on: IdentitySet, splits: Sequence[Dataset]) -> bool:
    """Returns whether at least half of the images of `splits` were trained on, or they make up half of `trained_on`."""
    content_hashes, group_hashes = join_hashes(splits)
    shared_count = int(trained_on.contains(content_hashes, np.zeros_like(group_hashes)).sum())
    return shared_count > 0 and 2 * shared_count >= min(len(content_hashes), len(trained_on))


def join_hashes(splits: Sequence[Dataset]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the content hashes and the group hashes of all examples of `splits`."""
    content_hashes = np.concatenate([split.content_hashes for split in splits])
    return content_hashes, np.concatenate([split.group_hashes for split in splits])
