"""The training set of a run: hashes of the images and groups that it, or a run that it started from, trained on.

It is one file in each directory that holds the run's checkpoints. Their model cards store the file's digest.
"""

import contextlib
import os
import re

import numpy as np
import tensorflow as tf

from densenet_slim.checkpoints import storage
from densenet_slim.checkpoints.model_card import TRAINING_SET_KEY, CorruptCheckpointError, ModelCard
from densenet_slim.data import factory, migration
from densenet_slim.data.dataset import Dataset
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.options import CsvOptions, SourceOptions
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

FILENAME = "training-set-{}.bin"


def compute_digest(training_set: IdentitySet) -> str:
    """Returns the value that a model card stores under `run.training_set`."""
    return files.compute_digest([training_set.to_bytes()])[:16]


def write_training_set(directory: str, training_set: IdentitySet) -> None:
    """Atomically writes the file of `training_set` into `directory`."""
    with storage.convert_write_errors(directory), files.write_atomically(directory) as staging_directory:
        filename = FILENAME.format(compute_digest(training_set))
        files.write_bytes(os.path.join(staging_directory, filename), training_set.to_bytes())


def find_training_set(prefix: str, card: ModelCard) -> str | None:
    """Returns the path of the training set of the checkpoint `prefix`, or None if `card` names none.

    Imported weights and runs of format version 1 name none.

    Raises:
        UserError: If `card` names a file that is not beside the checkpoint.
    """
    if not (digest := (card.run or {}).get(TRAINING_SET_KEY)):
        return None
    if not re.fullmatch("[0-9a-f]+", str(digest)):
        raise CorruptCheckpointError(f"the model card of {prefix} is corrupt")
    path = os.path.join(os.path.dirname(prefix), FILENAME.format(digest))
    if not tf.io.gfile.exists(path):
        raise UserError(f"{path} is missing; it lists what {prefix} trained on, so copy it from the training directory")
    return path


def read_training_set(prefix: str, card: ModelCard | None = None) -> IdentitySet | None:
    """Returns the training set of a checkpoint, or None if its model card names none.

    Args:
        prefix: The checkpoint's prefix, such as `LoadedCheckpoint.source`.
        card: Its model card, which is read if omitted.

    Raises:
        UserError: If the file that the card names is missing or corrupt.
    """
    card = card or storage.read_card(prefix)
    path = find_training_set(prefix, card) if card else None
    return IdentitySet.from_bytes(files.read_bytes(path), path) if path else None


def reconstruct_training_set(
    card: ModelCard, dataset_name: str | None, dataset_dir: str, csv: CsvOptions | None = None
) -> IdentitySet | None:
    """Returns the training set of a run of format version 1, whose model card stores only a fingerprint.

    Args:
        card: The run's model card.
        dataset_name: As for `factory.get_dataset`.
        dataset_dir: Data that may be the run's. The user's cache is searched too, for a source that was since edited.
        csv: The flags for a CSV.

    Returns:
        None if `card` has no run, or no data with the run's fingerprint is found.
    """
    if not card.run:
        return None
    settings = card.run["settings"]
    splits = settings["dataset"].rpartition(" ")[2].split("+")
    options = SourceOptions(csv or CsvOptions(), version_1=True)
    cached_directory = migration.find_cached_conversion(settings["fingerprint"], splits)
    candidates = [(None, cached_directory, SourceOptions())] if cached_directory else []
    for name, directory, source_options in [*candidates, (dataset_name, dataset_dir, options)]:
        with contextlib.suppress(UserError):  # other data need not have these splits
            parts = [factory.get_dataset(name, split, directory, options=source_options) for split in splits]
            if files.compute_digest(part.fingerprint for part in parts) == settings["fingerprint"]:
                return _select_version_1_examples(parts, settings["examples"])
    return None


def _select_version_1_examples(parts: list[Dataset], train_count: int) -> IdentitySet:
    """Returns `parts` without the trainer's hold-out, whose fraction is inferred from `train_count`.

    An example is left out only if every plausible fraction that gives `train_count` holds it out.
    """
    labels = np.concatenate([part.labels for part in parts])
    holdout_count, holdouts = len(labels) - train_count, []
    if holdout_count:
        fractions = [get_default_validation_fraction(len(labels)), *(np.arange(1, 91) / 100).tolist()]
        margin = len(parts[0].class_names) + 1  # each class can add one example to the hold-out
        for fraction in (x for x in fractions if abs(x * len(labels) - holdout_count) <= margin):
            if (is_validation := migration.select_trainer_validation(labels, fraction)).sum() == holdout_count:
                holdouts.append(is_validation)
    is_train = ~np.all(holdouts, 0) if holdouts else np.ones(len(labels), bool)
    content_hashes = np.concatenate([part.content_hashes for part in parts])
    group_hashes = np.concatenate([part.group_hashes for part in parts])
    return IdentitySet.from_hashes(content_hashes[is_train], group_hashes[is_train])


def get_default_validation_fraction(example_count: int) -> float:
    """Returns the trainer's default hold-out: a tenth, capped at 1,000 images, but at least a fiftieth."""
    return min(0.1, max(1000 / example_count, 0.02))
