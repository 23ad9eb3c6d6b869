"""Selects the examples to score: the requested or held-out splits, less those that the model trained on."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from densenet_slim.checkpoints.class_mapping import align_labels
from densenet_slim.checkpoints.migration.splits import has_row_split
from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.checkpoints.training_set import EXPORT_SUFFIX, read_training_set
from densenet_slim.data import factory
from densenet_slim.data.dataset import Dataset
from densenet_slim.data.factory import DatasetReader
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.settings import HELD_OUT
from densenet_slim.evaluation import overlap
from densenet_slim.evaluation.examples import Examples
from densenet_slim.evaluation.options import ALL_SPLITS, EvalOptions
from densenet_slim.inference.predictor import Predictor
from densenet_slim.tasks.scoring.statistics import Units
from densenet_slim.utils import progress
from densenet_slim.utils.errors import UserError

_TRAIN, _VALIDATION = "train", "validation"


@dataclasses.dataclass(frozen=True)
class Selection:
    """The examples of one evaluation.

    Attributes:
        examples: The examples to score.
        split_name: Their name in the outputs.
        excluded_count: The number of examples left out because the model trained on their image or group.
        is_checked: Whether it is known what the model trained on.
        is_training_data: Whether the data set is the one that the model trained on, or None if that is unknown.
        member_mask: bool [models, examples]: the folds of an ensemble that may score each example. A single model has
            one row.
        content_hashes: Each example's, as in `Dataset`.
        group_hashes: Each example's, with 0 for no group.
    """

    examples: Examples
    split_name: str
    excluded_count: int
    is_checked: bool
    is_training_data: bool | None
    member_mask: np.ndarray
    content_hashes: np.ndarray
    group_hashes: np.ndarray

    @functools.cached_property
    def units(self) -> Units:
        return Units(self.group_hashes)


class Selector:
    """Selects examples for one model after another, and keeps the data set open between them."""

    def __init__(self, options: EvalOptions) -> None:
        self._options, self._readers = options, dict[str, DatasetReader]()

    def select(self, predictor: Predictor) -> Selection:
        """Returns the examples to score with `predictor`, with labels mapped to its classes.

        Raises:
            UserError: If the data cannot be read, its classes differ from the model's, the model trained on all of
                it, or it is unsplit and what the model trained on is unknown.
        """
        card, requested = predictor.card, self._options.dataset_split_name
        options = card.complete_settings(self._options)
        if (key := repr(options)) not in self._readers:
            self._readers[key] = factory.open_reader(options)
        reader, members = self._readers[key], predictor.members or (predictor,)
        splits = _open_splits(reader, requested)
        is_pooled = splits[0].is_unsplit and not requested
        if (
            requested == _VALIDATION
            and reader.store.lease
            and splits[0].split_origin == HELD_OUT
            and has_row_split(card)
        ):
            splits = [reader.open_split(_TRAIN), *splits]  # The run divided these two differently.
        training_sets = [read_training_set(member.source, member.card, self._options) for member in members]
        split_name = ALL_SPLITS if is_pooled else requested or splits[0].split
        if not requested and not is_pooled:
            choices = f"{', '.join(reader.split_names)} or {ALL_SPLITS}"
            progress.print_message(f"Using the {split_name} split. --dataset_split_name takes {choices}.")
        for member in (member for member, each in zip(members, training_sets, strict=True) if each is None):
            _check_unknown_training_set(member, options, splits[0])
        trained_on = functools.reduce(IdentitySet.union, filter(None, training_sets), IdentitySet())
        is_training_data = _is_training_data(trained_on, members[0].card, reader, splits) if trained_on else None
        if requested == _TRAIN and not predictor.members:
            is_trained = np.zeros((1, splits[0].num_samples), bool)
        else:
            is_trained = _find_trained([each or IdentitySet() for each in training_sets], trained_on, splits)
        is_excluded = np.logical_and.reduce(is_trained)
        if is_excluded.all():
            raise UserError(
                f"{predictor.source} trained on all {len(is_excluded):,} images of {options.dataset_dir} ({split_name})"
                " or on their groups; pass other images, or --dataset_split_name=train to score the training images"
            )
        examples = _build_examples(splits, np.flatnonzero(~is_excluded), card, options)
        return Selection(
            examples,
            _VALIDATION if is_pooled and is_training_data and not predictor.members else split_name,
            int(is_excluded.sum()),
            all(training_sets),
            is_training_data,
            ~is_trained[:, examples.indices],
            *(hashes[examples.indices] for hashes in overlap.join_hashes(splits)),
        )


def _open_splits(reader: DatasetReader, requested: str | None) -> list[Dataset]:
    """Opens `requested`, or else all of an unsplit source, or else test or validation. Raises UserError if none."""
    if requested and requested != ALL_SPLITS:
        return [reader.open_split(requested)]
    names = reader.split_names
    if requested or reader.store.is_unsplit:
        return list(map(reader.open_split, names))
    if not (default := next((name for name in ("test", _VALIDATION) if name in names), None)):
        path = reader.store.source_path if reader.store.lease else reader.store.directory
        raise UserError(f"{path} has no test or validation split; pass --dataset_split_name={names[0]}")
    return [reader.open_split(default)]


def _check_unknown_training_set(predictor: Predictor, options: EvalOptions, split: Dataset) -> None:
    """Raises UserError unless `split` is a public set's, or `options` accept scoring trained-on images."""
    if predictor.checkpoint:
        reason = f"{predictor.source} has no list of its training images, and {options.dataset_dir} differs from them"
    else:
        reason = f"{predictor.source}{EXPORT_SUFFIX}, the list of the training images, is missing"
    is_accepted = options.assume_unseen_data or options.dataset_split_name in (ALL_SPLITS, _TRAIN)
    if not is_accepted and split.split_origin != "official":
        raise UserError(
            f"{reason}, so eval cannot leave them out; if the model trained on no image that this command scores, "
            "pass --assume_unseen_data"
        )
    progress.print_message(f"Not checking for training images: {reason}.")


def _is_training_data(
    trained_on: IdentitySet, card: ModelCard, reader: DatasetReader, splits: Sequence[Dataset]
) -> bool | None:
    if splits[0].split_origin == "official":  # Avoids indexing the training split of a large public set.
        return card.run["settings"]["dataset"].rpartition(" ")[0] == splits[0].name if card.run else None
    if len(splits) == 1 and _TRAIN in reader.split_names:
        splits = [reader.open_split(_TRAIN)]
    return overlap.is_training_data(trained_on, splits)


def _find_trained(training_sets: Sequence[IdentitySet], union: IdentitySet, splits: Sequence[Dataset]) -> np.ndarray:
    """Returns bool [models, examples of `splits`]. A public set's split counts as unseen, unless it was trained on."""
    if message := union.describe_group_collisions(*overlap.join_hashes(splits)):
        progress.print_message(message)
    is_trained = np.array([overlap.find_trained_examples(each, splits) for each in training_sets])
    masks = np.split(is_trained, np.cumsum([split.num_samples for split in splits])[:-1], axis=1)  # views
    for split, mask in zip(splits, masks, strict=True):
        if split.split_origin == "official" and 0 < (count := int(mask.any(0).sum())) < split.num_samples / 2:
            progress.print_message(f"The official {split.split} split keeps its {count:,} trained-on images.")
            mask[:] = False
    return is_trained


def _build_examples(splits: Sequence[Dataset], indices: np.ndarray, card: ModelCard, options: EvalOptions) -> Examples:
    indices = indices[: options.max_num_batches * options.batch_size if options.max_num_batches else None]
    labels = [align_labels(card, split, options.labels_offset) for split in splits]
    names = [name for split in splits for name in split.list_filenames()]
    return Examples(splits, card.transform, np.concatenate(labels)[indices], [names[i] for i in indices], indices)
