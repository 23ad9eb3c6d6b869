"""Selects the examples to score: the requested or held-out splits, less those that the model trained on."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from densenet_slim.checkpoints.class_mapping import align_labels
from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.data import factory
from densenet_slim.data.dataset import Dataset
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.options import SourceOptions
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


class SplitReader:
    """Opens each split of `options.dataset_dir` once, with the converter's options `source`."""

    def __init__(self, options: EvalOptions, source: SourceOptions) -> None:
        self._name, self._directory, self._source = options.dataset_name, options.dataset_dir or "", source
        self.open_split = functools.cache(self._open_split)

    def _open_split(self, split: str) -> Dataset:
        return factory.get_dataset(self._name, split, self._directory, options=self._source)

    @functools.cached_property
    def split_names(self) -> tuple[str, ...]:
        return factory.list_split_names(self._name, self._directory, self._source)

    def open_requested(self, requested: str | None) -> list[Dataset]:
        """Opens `requested`, or else all of an unsplit source, or else test or validation. Raises UserError if none."""
        if requested and requested != ALL_SPLITS:
            return [self.open_split(requested)]
        names = self.split_names
        default = next((name for name in ("test", _VALIDATION) if name in names), None)
        if requested or self.open_split(default or names[0]).is_unsplit:
            return list(map(self.open_split, names))
        if not default:
            raise UserError(f"{self._directory} has no test or validation split; pass --dataset_split_name={names[0]}")
        return [self.open_split(default)]


class Selector:
    """Selects examples for one model after another, and keeps the data set open between them."""

    def __init__(self, options: EvalOptions) -> None:
        self._options = options
        self._get_reader = functools.cache(self._create_reader)

    def _create_reader(
        self, intensity_range: tuple[float, float] | None, multi_label: bool, version_1: bool
    ) -> SplitReader:
        source = self._options.source.match_model(intensity_range, multi_label)
        return SplitReader(self._options, dataclasses.replace(source, version_1=version_1))

    def select(self, predictor: Predictor) -> Selection:
        """Returns the examples to score with `predictor`, with labels mapped to its classes.

        Raises:
            UserError: If the data cannot be read, its classes differ from the model's, the model trained on all of
                it, or it is unsplit and there is no record of what the model trained on.
        """
        options, card, requested = self._options, predictor.card, self._options.dataset_split_name
        reader = self._get_reader(card.intensity_range, card.multi_label, False)
        splits = reader.open_requested(requested)
        is_pooled = splits[0].is_unsplit and not requested
        if card.has_version_1_split and not is_pooled:
            with contextlib.suppress(UserError):  # the run did not train on a layout that version 1 cannot read
                released_reader = self._get_reader(card.intensity_range, card.multi_label, True)
                reader, splits = released_reader, released_reader.open_requested(requested)
        members = predictor.members or (predictor,)
        records = [_load_record(member, options) for member in members]
        split_name = ALL_SPLITS if is_pooled else requested or splits[0].split
        if not requested and not is_pooled:
            choices = f"{', '.join(reader.split_names)} or {ALL_SPLITS}"
            progress.print_message(f"Using the {split_name} split. --dataset_split_name takes {choices}.")
        for member, record in zip(members, records, strict=True):
            if record is None:
                _report_missing_record(member, options, is_pooled)
        trained_on = functools.reduce(IdentitySet.union, filter(None, records), IdentitySet())
        is_training_data = _is_training_data(trained_on, members[0].card, reader, splits) if trained_on else None
        if requested == _TRAIN and not predictor.members:
            is_trained = np.zeros((1, splits[0].num_samples), bool)
        else:
            is_trained = _find_trained([record or IdentitySet() for record in records], trained_on, splits)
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
            all(records),
            is_training_data,
            ~is_trained[:, examples.indices],
            *(hashes[examples.indices] for hashes in overlap.join_hashes(splits)),
        )


def _load_record(predictor: Predictor, options: EvalOptions) -> IdentitySet | None:
    if checkpoint := predictor.checkpoint:
        return overlap.load_checkpoint_record(checkpoint, options.dataset_name, options.dataset_dir, options.source)
    return overlap.load_export_record(predictor.source)


def _report_missing_record(predictor: Predictor, options: EvalOptions, is_pooled: bool) -> None:
    """Raises UserError if `is_pooled`, since only the record separates an unsplit source's held-out images."""
    if predictor.checkpoint:
        reason = f"{predictor.source} has no record of its training images, and {options.dataset_dir} differs from them"
    else:
        reason = f"{predictor.source}{overlap.EXPORT_SUFFIX}, the record of the training images, is missing"
    if is_pooled:
        raise UserError(
            f"{reason}, so eval cannot leave them out; if the model trained on no image of {options.dataset_dir}, pass "
            f"--dataset_split_name={ALL_SPLITS}"
        )
    progress.print_message(f"Not checking for training images: {reason}.")


def _is_training_data(
    trained_on: IdentitySet, card: ModelCard, reader: SplitReader, splits: Sequence[Dataset]
) -> bool | None:
    if splits[0].split_origin == "official":  # Avoids indexing the training split of a large public set.
        return card.run["settings"]["dataset"].rpartition(" ")[0] == splits[0].name if card.run else None
    if len(splits) == 1 and _TRAIN in reader.split_names:
        splits = [reader.open_split(_TRAIN)]
    return overlap.is_training_data(trained_on, splits)


def _find_trained(records: Sequence[IdentitySet], union: IdentitySet, splits: Sequence[Dataset]) -> np.ndarray:
    """Returns bool [records, examples of `splits`]. A public set's split counts as unseen, unless it was trained on."""
    if message := union.describe_group_collisions(*overlap.join_hashes(splits)):
        progress.print_message(message)
    is_trained = np.array([overlap.find_trained_examples(record, splits) for record in records])
    masks = np.split(is_trained, np.cumsum([split.num_samples for split in splits])[:-1], axis=1)  # views
    for split, mask in zip(splits, masks, strict=True):
        if split.split_origin == "official" and 0 < (count := int(mask.any(0).sum())) < split.num_samples / 2:
            progress.print_message(f"The official {split.split} split keeps its {count:,} trained-on images.")
            mask[:] = False
    return is_trained


def _build_examples(splits: Sequence[Dataset], indices: np.ndarray, card: ModelCard, options: EvalOptions) -> Examples:
    indices = indices[: options.max_num_batches * options.batch_size if options.max_num_batches else None]
    labels = [align_labels(card.class_names, card.multi_label, split, options.labels_offset) for split in splits]
    names = [name for split in splits for name in split.list_filenames()]
    return Examples(splits, card.transform, np.concatenate(labels)[indices], [names[i] for i in indices], indices)
