"""Scores for each group with its images averaged, and for the subgroups that a table's columns define."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from densenet_slim.data.sources.tables.table_columns import read_table_columns
from densenet_slim.evaluation import summaries
from densenet_slim.evaluation.options import EvalOptions
from densenet_slim.tasks.base import Batch, Scores, Task
from densenet_slim.tasks.scoring.statistics import Units
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

MAX_SUBGROUPS = 200
_MAX_SUBGROUP_CLASSES = 100
_BATCH_SIZE = 1024
Subgroups = dict[str, list[str]]  # by column, each image's value; blank where it has none


class GroupScores(NamedTuple):
    """The scores of the groups' mean outputs."""

    scores: Scores | None  # None if every group is mixed
    first_images: np.ndarray  # the index of each scored group's first image
    image_counts: np.ndarray
    mixed_count: int  # groups left out because their images have different classes


class GroupAverager:
    """Sums the outputs and thresholds of each unit's images, batch by batch. Without groups it keeps nothing."""

    def __init__(self, task: Task, labels: np.ndarray, units: Units) -> None:
        self._task, self._raw_task, self._labels, self._units, self._start = (
            task,
            task.remove_calibration(),
            labels,
            units,
            0,
        )
        shape = units.count if units.is_grouped else 0, len(task.class_names)
        self._sums = np.zeros((2, *shape))  # after the temperature, and before it
        self._threshold_sums = np.zeros(shape) if task.thresholds else None

    def add_batch(self, batch: Batch) -> Batch:
        """Adds the next images, and returns `batch`."""
        if self._units.is_grouped:
            indices = self._units.indices[self._start : self._start + len(batch.logits)]
            self._start += len(indices)
            for sums, logits in zip(self._sums, (batch.logits, batch.raw_logits), strict=True):
                np.add.at(sums, indices, self._raw_task.compute_outputs(logits.astype(np.float64)))
            if self._threshold_sums is not None:
                thresholds = np.array(self._task.thresholds) if batch.thresholds is None else batch.thresholds
                np.add.at(self._threshold_sums, indices, np.broadcast_to(thresholds, batch.logits.shape))
        return batch

    def compute_scores(self) -> GroupScores | None:
        """Returns the groups' scores, or None without groups."""
        if not self._units.is_grouped:
            return None
        order, counts = np.argsort(self._units.indices, kind="stable"), np.bincount(self._units.indices)
        starts = counts.cumsum() - counts
        labels, is_consistent = self._task.merge_group_labels(self._labels[order], starts)
        kept = np.argsort(order[starts])
        kept = kept[is_consistent[kept]]
        parts = (kept[start : start + _BATCH_SIZE] for start in range(0, len(kept), _BATCH_SIZE))
        batches = (self._average_groups(part, counts[part, None]) for part in parts)
        group_scores = self._task.collect_scores(labels[kept], batches) if len(kept) else None
        return GroupScores(group_scores, order[starts][kept], counts[kept], len(counts) - len(kept))

    def _average_groups(self, indices: np.ndarray, counts: np.ndarray) -> Batch:
        logits = self._raw_task.invert_outputs(self._sums[:, indices] / counts)
        thresholds = None if self._threshold_sums is None else self._threshold_sums[indices] / counts
        return Batch(logits[0], logits[1], thresholds)


def summarize_groups(groups: GroupScores) -> dict[str, Any]:
    """Returns metrics.json's `groups`: the metrics of the whole set and of each class, with one row for each group."""
    if not groups.scores:
        return {"count": 0, "mixed_count": groups.mixed_count}
    summary, rows = summaries.summarize_scores(groups.scores, Units(np.zeros_like(groups.image_counts)))
    return summary | {"mixed_count": groups.mixed_count, "classes": rows}


def read_subgroups(options: EvalOptions, names: Sequence[str]) -> Subgroups:
    """Returns the values of `options.subgroup_columns` for the images `names`.

    Raises:
        UserError: If there is no table, it lacks a column or all of the images, or a column has too many values.
    """
    if not options.subgroup_columns:
        return {}
    table = options.subgroup_table or options.dataset_dir or ""
    if not table or os.path.isdir(files.make_absolute(table)):
        raise UserError("--subgroup_columns needs a CSV; pass the one that lists these images as --subgroup_table")
    subgroups = {}
    for column, values in read_table_columns(table, names, options.subgroup_columns, options).items():
        subgroups[column] = [value or "" for value in values]
        if (count := len(set(subgroups[column]))) > MAX_SUBGROUPS:
            raise UserError(
                f"--subgroup_columns={column} has {count:,} values, and the limit is {MAX_SUBGROUPS}; "
                f"add a column of ranges to {table}"
            )
    return subgroups


def summarize_subgroups(
    model_scores: Scores, group_hashes: np.ndarray, subgroups: Subgroups
) -> dict[str, list[dict[str, Any]]]:
    """Returns metrics.json's `subgroups`: for each column, the metrics of each value, most frequent first."""
    results: dict[str, list[dict[str, Any]]] = {column: [] for column in subgroups}
    for column, values in subgroups.items():
        distinct, indices, counts = np.unique(np.array(values, object), return_inverse=True, return_counts=True)
        for index in np.argsort(-counts, kind="stable"):
            mask = indices == index
            summary, rows = summaries.summarize_scores(model_scores.select_rows(mask), Units(group_hashes[mask]))
            classes = {"classes": rows} if len(rows) <= _MAX_SUBGROUP_CLASSES else {}
            results[column].append({"value": distinct[index], **summary, **classes})
    return results
