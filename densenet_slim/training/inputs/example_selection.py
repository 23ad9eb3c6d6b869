"""Selects a run's training and validation examples, so that the two share no image and no group."""

import numpy as np

from densenet_slim.checkpoints import training_set
from densenet_slim.checkpoints.migration import splits
from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.data import factory, splitting
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.settings import GROUP_SETTINGS, HELD_OUT
from densenet_slim.tasks.base import Task
from densenet_slim.training import logger
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.inputs import folds
from densenet_slim.training.inputs.examples import Examples, JoinedSplits
from densenet_slim.utils.errors import UserError


def open_records(
    options: TrainOptions, resumed_card: ModelCard | None, initial_card: ModelCard | None = None
) -> tuple[JoinedSplits, splits.RestoredSplit | None]:
    """Opens the training split. With --validation_fraction or folds, it includes a validation split held out of it.

    A resumed run reads its data as it did. A new one groups images as its initial weights' run did, so that it can
    keep their groups out of validation. The second result is the fixed split of a migrated run.
    """
    if resumed_card and (restored := splits.restore_split(resumed_card, options, options.validation_fraction)):
        return JoinedSplits(restored.reader, options.dataset_split_name), restored
    if resumed_card and resumed_card.run:
        options = resumed_card.complete_settings(options)
        if not resumed_card.intensity_range:  # The data decides, as it did, and the run's comparison checks the result.
            options = options.remove(options.inherited & {"intensity_window"})
    elif initial_card:
        stored = initial_card.data_settings
        options = options.inherit(
            {name: stored[name] for name in GROUP_SETTINGS if stored.get(name) not in (None, "none")}
        )
    records = JoinedSplits(factory.open_reader(options), options.dataset_split_name)
    is_pooled = any(part.split == "train" and part.split_origin == HELD_OUT for part in records.parts)
    if (
        is_pooled
        and (options.validation_fraction is not None or options.num_folds)
        and _has_unused_validation_split(records)
    ):
        records = JoinedSplits(records.reader, f"{options.dataset_split_name}+validation")
    return records, None


def _has_unused_validation_split(records: JoinedSplits) -> bool:
    return "validation" in set(records.reader.split_names) - {part.split for part in records.parts}


def read_earlier_training_set(options: TrainOptions, prefix: str, card: ModelCard) -> IdentitySet:
    """Returns what the checkpoint `prefix`, which a run resumes or starts from, trained on.

    Raises:
        UserError: If that is unknown, unless --assume_unseen_data is set.
    """
    try:
        if (identities := training_set.read_training_set(prefix, card, options)) is not None:
            return identities
        reason = f"{prefix} does not list its training images, and --dataset_dir is not its data"
    except UserError as error:
        reason = str(error)
    if not options.assume_unseen_data:
        raise UserError(
            f"{reason}. If validation and later evaluations have none of those images, pass --assume_unseen_data"
        )
    return IdentitySet()


def select_all(records: JoinedSplits, card: ModelCard, options: TrainOptions) -> Examples:
    """Returns every example in `records`, with the class ids of `card`."""
    return Examples(records, np.arange(records.example_count), records.get_labels(card, options.labels_offset))


def assign_folds(task: Task, examples: Examples, fold_count: int) -> np.ndarray:
    """Returns the fold index of each of `examples`."""
    return folds.assign_folds(task, examples.get_labels(), *examples.get_hashes(), fold_count)


def check_folds_are_untrained(records: JoinedSplits, trained_on: IdentitySet, source: str) -> None:
    """Raises UserError if the initial weights `source`, whose training set is `trained_on`, have seen `records`."""
    hashes = records.content_hashes, records.group_hashes
    if count := int(trained_on.contains(*hashes).sum()):
        raise UserError(
            f"{source} trained on {count:,} of the images or their groups, so --num_folds cannot hold those out. "
            f"{trained_on.describe_group_collisions(*hashes) or 'Use another --checkpoint_path'}"
        )


def select_examples(
    options: TrainOptions,
    records: JoinedSplits,
    card: ModelCard,
    recipe: str,
    trained_on: IdentitySet,
    fixed_split: splits.RestoredSplit | None = None,
) -> tuple[Examples, Examples | None]:
    """Returns the training examples, and the validation examples or None. Neither depends on --seed.

    Neither shares an image or a group with the fold --fold_index.

    Args:
        options: The trainer's flags.
        records: The first result of `open_records`.
        card: Gives the class ids.
        recipe: The recipe's name.
        trained_on: What the initial weights were trained on, which is never used for validation.
        fixed_split: The second result of `open_records`.
    """
    examples = train = select_all(records, card, options)
    if options.num_folds:
        train = examples.select_subset(assign_folds(card.task, examples, options.num_folds) != options.fold_index)
    fraction = options.validation_fraction
    if fraction is None and _has_unused_validation_split(records):
        split = JoinedSplits(records.reader, "validation")
        validation = select_all(split, card, options)
        if options.num_folds or (not fixed_split and split.first_split.split_origin != "official"):
            is_trained = trained_on.union(examples.get_identities()).contains(*validation.get_hashes())
            _log_overlap(is_trained)
            validation = validation.select_subset(~is_trained)
        return train, validation or None
    if fixed_split:
        is_validation = np.isin(train.indices, fixed_split.held_out_indices)
        return train.select_subset(~is_validation), train.select_subset(is_validation) or None
    if fraction is None:
        fraction = 0 if recipe == "slim" else splitting.get_default_validation_fraction(len(train))
    if not fraction:
        return train, None
    # A fold's initial weights have seen none of `records`, and its stored training set includes its validation data.
    is_validation = _select_holdout(card.task, train, fraction, IdentitySet() if options.num_folds else trained_on)
    if is_validation.any():
        logger.info(
            "Holding out %s training images for validation (--validation_fraction).", f"{is_validation.sum():,}"
        )
    return train.select_subset(~is_validation), train.select_subset(is_validation) or None


def _select_holdout(task: Task, examples: Examples, fraction: float, trained_on: IdentitySet) -> np.ndarray:
    hashes, seed = examples.get_hashes(), examples.records.first_split.split_seed
    is_validation = splitting.select_validation(task, examples.get_labels(), *hashes, fraction, seed)
    if (is_trained := is_validation & trained_on.contains(*hashes)).any():
        component_ids = splitting.find_linked_components(*hashes)
        is_trained = np.isin(component_ids, component_ids[is_trained])
    _log_overlap(is_trained)
    return is_validation & ~is_trained


def _log_overlap(is_trained: np.ndarray) -> None:
    if is_trained.any():
        message = "Not validating on %s images: the image or its group is in the training data of these weights."
        logger.info(message, f"{is_trained.sum():,}")
