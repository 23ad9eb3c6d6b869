"""The training set of a model: hashes of the images and groups that it, or a run that it started from, trained on.

It is one file beside a run's checkpoints, or beside an export. The model card stores the file's digest.
"""

import os
import re

from densenet_slim.checkpoints import storage
from densenet_slim.checkpoints.migration import splits
from densenet_slim.checkpoints.model_card import CorruptCheckpointError, ModelCard
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.settings import DatasetOptions
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

FILENAME = "training-set-{}.bin"
EXPORT_SUFFIX = ".trained_on"  # a separate file, so that a deployed model has no hashes of its training data
EXPORT_CARD_SUFFIX = ".card.json"


def compute_digest(training_set: IdentitySet) -> str:
    """Returns the value of `ModelCard.training_set_digest`."""
    return files.compute_digest([training_set.to_bytes()])[:16]


def write_training_set(directory: str, training_set: IdentitySet) -> None:
    """Atomically writes the file of `training_set` into a run's `directory`."""
    with storage.convert_write_errors(directory), files.write_atomically(directory) as staging_directory:
        filename = FILENAME.format(compute_digest(training_set))
        files.write_bytes(os.path.join(staging_directory, filename), training_set.to_bytes())


def read_training_set(source: str, card: ModelCard, options: DatasetOptions | None = None) -> IdentitySet | None:
    """Returns what a model trained on, which is empty for imported weights.

    Args:
        source: The checkpoint's prefix, or the export's path.
        card: Its model card.
        options: Data in which to look for the examples of a run that stored no training set.

    Returns:
        None if it is unknown: the file beside an export is absent, or that run's data is not found.

    Raises:
        UserError: If a run's file is missing, or a file is corrupt or belongs to another model.
    """
    if (digest := card.training_set_digest) == "":
        return IdentitySet()
    if card.run and digest is None:
        restored = splits.restore_split(card, options or DatasetOptions())
        return restored.training_set if restored else None
    if not re.fullmatch("[0-9a-f]+", str(digest or 0)):
        raise CorruptCheckpointError(f"the model card of {source} is corrupt")
    export = os.path.realpath(files.make_absolute(source))
    path = os.path.join(os.path.dirname(source), FILENAME.format(digest)) if card.run else export + EXPORT_SUFFIX
    if not files.exists(path):
        if card.run:
            raise UserError(
                f"{path} is missing; it lists what {source} trained on, so copy it from the training directory"
            )
        return None
    training_set = IdentitySet.from_bytes(files.read_bytes(path), path)
    # An export without a digest is bound to its files only by the copy of its card among them.
    has_other_card = not digest and os.path.exists(card_path := export + EXPORT_CARD_SUFFIX)
    if (digest and compute_digest(training_set) != digest) or (
        has_other_card and ModelCard.from_json(files.read_bytes(card_path), source) != card
    ):
        raise UserError(f"{path} belongs to another model than {source}; copy the file that was written with it")
    return training_set
