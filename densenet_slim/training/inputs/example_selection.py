"""Selects a run's training and validation examples, so that the two share no image and no group."""

import dataclasses

import numpy as np
import tensorflow as tf

from densenet_slim.checkpoints import training_set
from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.data import catalog, factory, migration, splitting
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.records import metadata, record_store
from densenet_slim.training import logger
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.inputs import folds
from densenet_slim.training.inputs.examples import Examples, JoinedSplits
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError


def is_record_directory(options: TrainOptions) -> bool:
    """Returns whether --dataset_dir has records, as opposed to class directories or a CSV. Converts nothing."""
    directory = files.make_absolute(options.dataset_dir or "")
    if options.dataset_name not in (None, catalog.GENERIC_DATASET_NAME):
        return True
    return tf.io.gfile.isdir(directory) and bool(
        metadata.read_metadata(directory) or record_store.find_slim_shards("imagenet", directory)
    )


def open_records(options: TrainOptions, resumed_card: ModelCard | None) -> JoinedSplits:
    """Opens the training split. With --validation_fraction or folds, it includes a validation split carved from it."""
    source = options.source
    if resumed_card:
        source = dataclasses.replace(source, is_multi_label_model=resumed_card.multi_label)
    if resumed_card and resumed_card.has_version_1_split:
        source = dataclasses.replace(source, version_1=True)
    elif resumed_card and resumed_card.intensity_range and not source.intensity_range:
        source = source.match_model(resumed_card.intensity_range, resumed_card.multi_label)
    name, splits, dataset_dir = options.dataset_name, options.dataset_split_name, options.dataset_dir or ""
    records = JoinedSplits(name, splits, dataset_dir, source)
    is_carved = any(part.split == "train" and part.split_origin == "carved" for part in records.parts)
    is_redivided = options.validation_fraction is not None or options.num_folds
    if is_carved and is_redivided and _has_unused_validation_split(options, records):
        return JoinedSplits(name, f"{splits}+validation", dataset_dir, source)
    return records


def _has_unused_validation_split(options: TrainOptions, records: JoinedSplits) -> bool:
    split_names = factory.list_split_names(options.dataset_name, options.dataset_dir or "", records.source)
    return "validation" in set(split_names) - {part.split for part in records.parts}


def read_earlier_training_set(options: TrainOptions, prefix: str, card: ModelCard) -> IdentitySet:
    """Returns what the checkpoint `prefix`, which a run resumes or starts from, is known to have trained on."""
    if not card.run:
        return IdentitySet()
    dataset = options.dataset_name, options.dataset_dir or ""
    try:
        stored = training_set.read_training_set(prefix, card)
        if identities := stored or training_set.reconstruct_training_set(card, *dataset, options.source.csv):
            return identities
        reason = f"{prefix} has format version 1, which does not list its training images, and its data was not found"
    except UserError as error:
        reason = str(error)
    logger.warning("%s. If --dataset_dir has any of those images, they can appear in validation.", reason)
    return IdentitySet()


def select_all(records: JoinedSplits, card: ModelCard, options: TrainOptions) -> Examples:
    """Returns every example in `records`, with the class ids of `card`."""
    return Examples(records, np.arange(records.example_count), records.get_labels(card, options.labels_offset))


def assign_folds(examples: Examples, fold_count: int) -> np.ndarray:
    """Returns the fold index of each of `examples`."""
    return folds.assign_folds(examples.labels[examples.indices], *examples.get_hashes(), fold_count)


def check_folds_are_untrained(records: JoinedSplits, trained_on: IdentitySet, source: str) -> None:
    """Raises UserError if the initial weights `source`, whose training set is `trained_on`, have seen `records`."""
    hashes = records.content_hashes, records.group_hashes
    if count := int(trained_on.contains(*hashes).sum()):
        raise UserError(
            f"{source} trained on {count:,} of the images or their groups, so --num_folds cannot hold those out. "
            f"{trained_on.describe_group_collisions(*hashes) or 'Use another --checkpoint_path'}"
        )


def select_examples(
    options: TrainOptions, records: JoinedSplits, card: ModelCard, recipe: str, trained_on: IdentitySet
) -> tuple[Examples, Examples | None]:
    """Returns the training examples, and the validation examples or None. Neither depends on --seed.

    Neither shares an image or a group with the fold --fold_index.

    Args:
        options: The trainer's flags.
        records: The result of `open_records`.
        card: Gives the class ids.
        recipe: The recipe's name.
        trained_on: What the initial weights were trained on, which is never used for validation.
    """
    examples = train = select_all(records, card, options)
    if options.num_folds:
        train = examples.select_subset(assign_folds(examples, options.num_folds) != options.fold_index)
    fraction = options.validation_fraction
    if fraction is None and _has_unused_validation_split(options, records):
        split = JoinedSplits(options.dataset_name, "validation", options.dataset_dir or "", records.source)
        validation = select_all(split, card, options)
        if options.num_folds or (not records.source.version_1 and split.first_split.split_origin != "official"):
            is_trained = trained_on.union(examples.get_identities()).contains(*validation.get_hashes())
            _log_overlap(is_trained)
            validation = validation.select_subset(~is_trained)
        return train, validation or None
    if fraction is None:
        fraction = 0 if recipe == "slim" else training_set.get_default_validation_fraction(len(train))
    if not fraction:
        return train, None
    # A fold's initial weights have seen none of `records`, and its stored training set includes its validation data.
    is_validation = _select_holdout(train, fraction, IdentitySet() if options.num_folds else trained_on)
    if is_validation.any():
        logger.info(
            "Holding out %s training images for validation (--validation_fraction).", f"{is_validation.sum():,}"
        )
    return train.select_subset(~is_validation), train.select_subset(is_validation) or None


def _select_holdout(examples: Examples, fraction: float, trained_on: IdentitySet) -> np.ndarray:
    records = examples.records
    if records.source.version_1:
        return migration.select_trainer_validation(examples.labels, fraction)
    hashes, labels = examples.get_hashes(), examples.labels[examples.indices]
    is_validation = splitting.select_validation(labels, *hashes, fraction, records.first_split.split_seed)
    if (is_trained := is_validation & trained_on.contains(*hashes)).any():
        component_ids = splitting.find_linked_components(*hashes)
        is_trained = np.isin(component_ids, component_ids[is_trained])
    _log_overlap(is_trained)
    return is_validation & ~is_trained


def _log_overlap(is_trained: np.ndarray) -> None:
    if is_trained.any():
        message = "Not validating on %s images: the image or its group is in the training data of these weights."
        logger.info(message, f"{is_trained.sum():,}")
