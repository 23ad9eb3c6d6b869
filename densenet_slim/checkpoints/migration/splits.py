"""Restores the examples of a run of format 1, whose splits depend on row indices and whose card has no training set."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageOps

from densenet_slim import tasks
from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.data import catalog, splitting, store_factory
from densenet_slim.data.conversion import converter
from densenet_slim.data.conversion.image_validation import ValidatedManifest
from densenet_slim.data.factory import DatasetReader
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.images import decoding
from densenet_slim.data.records import metadata, record_store
from densenet_slim.data.records.record_store import RecordStore
from densenet_slim.data.settings import PER_IMAGE, DatasetOptions, DataSettings
from densenet_slim.data.sources import source_factory
from densenet_slim.utils import cache_entries, files
from densenet_slim.utils.errors import UserError

HELD_OUT_KEY = "held_out_indices"  # in `ModelCard.run`, once such a run has resumed
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")


class RestoredSplit(NamedTuple):
    """The run's records, the indices that its trainer held out of them, and what it trained on."""

    reader: DatasetReader
    held_out_indices: np.ndarray
    training_set: IdentitySet


def has_row_split(card: ModelCard) -> bool:
    """Returns whether the run of `card` was started in format 1."""
    return card.run is not None and card.run["settings"].get("split_version") == 1


def restore_split(card: ModelCard, options: DatasetOptions, fraction: float | None = None) -> RestoredSplit | None:
    """Finds the run's records by their fingerprint: in the cache, in --dataset_dir, or by converting that again.

    `fraction` is the run's --validation_fraction, if it is known. The result is None unless the run `has_row_split`
    and its data is found.
    """
    if not card.run or not has_row_split(card):
        return None
    settings = card.run["settings"]
    name, _, splits = settings["dataset"].rpartition(" ")
    for store in _iterate_stores(card, options):
        if name == "imagenet" != store.name:  # Format 1 gave ImageNet's classes to all records with its file names.
            store = dataclasses.replace(
                store, name=name, task=tasks.create_task(catalog.KNOWN_DATASETS[name].get_class_names())
            )
        reader = DatasetReader(store, DataSettings())
        parts = [reader.open_split(split) for split in splits.split("+") if split in store.shards]
        if files.compute_digest(part.fingerprint for part in parts) == settings["fingerprint"]:
            labels, *hashes = (
                np.concatenate([getattr(part, key) for part in parts])
                for key in ("labels", "content_hashes", "group_hashes")
            )
            stored = card.run.get(HELD_OUT_KEY)
            indices = (
                _find_held_out(labels, settings["examples"], fraction) if stored is None else np.array(stored, int)
            )
            return RestoredSplit(
                reader, indices, IdentitySet.from_hashes(*(np.delete(each, indices) for each in hashes))
            )
    return None


def _iterate_stores(card: ModelCard, options: DatasetOptions) -> Iterator[RecordStore]:
    """Yields the records that could be the run's. A cache entry outlives edits to its source."""
    for entry in cache_entries.list_conversions(is_replaceable=False):
        if metadata.read_metadata(entry):
            yield dataclasses.replace(record_store.open_converted(entry), lease=cache_entries.Lease(entry))
    if not (options.dataset_dir or options.dataset_name):
        return
    if not store_factory.is_source(options):
        yield store_factory.locate_store(options)()
        return
    path = files.make_absolute(options.dataset_dir or "")
    fixed = {"masks": "include", "split_lists": ["none"], "group_pattern": "none"}
    # It grouped only by a column for the patient, and had no column of folds.
    for others in (
        {},
        {"group_column": "none"},
        {"split_column": "none"},
        {"group_column": "none", "split_column": "none"},
    ):
        try:
            manifest = source_factory.read_user_manifest(
                path, card.complete_settings(options.data_settings.inherit(fixed | others))
            )
        except UserError:  # The run did not read this source with these settings.
            continue
        conversion = converter.Conversion(manifest, path, PER_IMAGE, splitter=assign_row_splits)
        lease = cache_entries.Lease(conversion.cache_directory)
        converter.write_if_absent(lease.directory, conversion)
        yield dataclasses.replace(record_store.open_converted(lease.directory), lease=lease)
        del lease  # The caller continued, so this conversion is not the run's.
        cache_entries.mark_replaceable(conversion.cache_directory, path)


def assign_row_splits(conversion: converter.Conversion, validated: ValidatedManifest) -> dict[str, np.ndarray]:
    """The `converter.Splitter` of format 1."""
    manifest, rng = conversion.manifest, np.random.default_rng(conversion.seed)
    splits = {
        split: np.array([row for row in rows.tolist() if _was_readable(manifest.names[row])], int)
        for split, rows in validated.group_rows_by_split().items()
    }
    if conversion.holds_out and len(train := splits["train"]):
        info = validated.image_info[train]
        digests = info["content_hash"] + info["shape"][:, 2].astype(
            np.uint64
        )  # A gray image differed from its RGB copy.
        component_ids = splitting.find_linked_components(digests, validated.group_hashes[train])
        mask = _select_stratified_rows(manifest.labels[train], component_ids, conversion.fraction, rng)
        splits["train"], splits["validation"] = train[~mask], train[mask]
    return {split: rng.permutation(rows) for split, rows in splits.items() if len(rows)}


def _was_readable(path: str) -> bool:
    """Format 1 skipped newer file formats, and images with malformed EXIF data."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(*decoding.DECODER_ERRORS, AttributeError):
        with Image.open(path, formats=_FORMATS) as image:
            ImageOps.exif_transpose(image, in_place=True)
        return True
    return False


def _find_held_out(labels: np.ndarray, train_count: int, fraction: float | None) -> np.ndarray:
    """Returns the trainer's hold-out. Without `fraction`, those of all fractions that give `train_count` intersect."""
    count, masks = len(labels) - train_count, []
    default = splitting.get_default_validation_fraction(len(labels))
    margin = (labels.shape[1] if labels.ndim == 2 else labels.max() + 1) + 1  # Each class can add one example.
    for candidates in ([default if fraction is None else fraction], np.arange(1, 91) / 100):
        for each in (x for x in candidates if count and x and abs(x * len(labels) - count) <= margin):
            mask = _select_stratified_rows(labels, np.arange(len(labels)), each, np.random.default_rng(0))
            masks += [mask] if mask.sum() == count else []
        if masks and fraction is not None:
            break
    return np.flatnonzero(np.all(masks, 0)) if masks else np.zeros(0, int)


def _select_stratified_rows(
    labels: np.ndarray, component_ids: np.ndarray, fraction: float, rng: Generator
) -> np.ndarray:
    """Returns a boolean mask [rows] that selects about `fraction` of each class, in whole components.

    `labels` is [rows] or [rows, classes], and `component_ids` is [rows]. A component is stratified by its rarest class.
    A class with two or more components keeps at least one in each split.
    """
    sizes = np.bincount(component_ids)
    strata = np.full(len(sizes), np.iinfo(np.int64).max)
    np.minimum.at(strata, component_ids, _rank_class_rarity(labels))
    order = rng.permutation(len(sizes))
    order = order[np.argsort(strata[order], kind="stable")]
    is_validation = np.zeros(len(sizes), bool)
    remaining_quota = 0.0  # The rounding error carries over between classes, so the total matches `fraction`.
    for components in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        remaining_quota += fraction * sizes[components].sum()
        selected: list[int] = []
        for component in components:
            if sizes[component] < 2 * remaining_quota and len(selected) < len(components) - 1:
                selected.append(component)
                remaining_quota -= sizes[component]
        if not selected and len(components) > 1:
            selected.append(components[np.argmin(sizes[components])])
            remaining_quota -= sizes[selected[0]]
        is_validation[selected] = True
        remaining_quota = float(np.clip(remaining_quota, -1, 1))
    return is_validation[component_ids]


def _rank_class_rarity(labels: np.ndarray) -> np.ndarray:
    """Returns the frequency rank of each row's rarest class, from 0. Rows with no positive label rank last."""
    counts = np.bincount(labels) if labels.ndim == 1 else (labels == 1).sum(axis=0)
    order = np.argsort(counts, kind="stable")
    if labels.ndim == 1:
        return np.argsort(order)[labels]
    positive = labels[:, order] == 1
    return np.where(positive.any(axis=1), positive.argmax(axis=1), len(counts))
