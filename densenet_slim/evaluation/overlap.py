"""Finds the images and groups that a model trained on, for a checkpoint or an export."""

import os
from collections.abc import Sequence

import numpy as np

from densenet_slim.checkpoints import training_set
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.data.dataset import Dataset
from densenet_slim.data.identity import NO_GROUP, IdentitySet
from densenet_slim.data.options import SourceOptions
from densenet_slim.utils import files

EXPORT_SUFFIX = ".trained_on"  # A separate file, so that a deployed model has no hashes of its training data.


def load_export_record(path: str) -> IdentitySet | None:
    """Returns what the export at `path` trained on, or None if the file beside it is absent."""
    record_path = os.path.realpath(files.make_absolute(path)) + EXPORT_SUFFIX
    return IdentitySet.from_bytes(files.read_bytes(record_path), record_path) if os.path.isfile(record_path) else None


def load_checkpoint_record(
    checkpoint: LoadedCheckpoint, dataset_name: str | None, dataset_dir: str | None, source: SourceOptions
) -> IdentitySet | None:
    """Returns what `checkpoint` trained on, which is empty for imported weights.

    For a version 1 run, it is reconstructed from the conversion cache or from the data set that the other arguments
    name. The result is None if neither has the run's data.
    """
    if not checkpoint.card.run:
        return IdentitySet()
    if (stored := training_set.read_training_set(checkpoint.source, checkpoint.card)) is not None:
        return stored
    return training_set.reconstruct_training_set(checkpoint.card, dataset_name, dataset_dir or "", source.csv)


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
