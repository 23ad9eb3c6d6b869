"""Writes an evaluation's tables, arrays and metrics.json."""

import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from densenet_slim.evaluation.breakdown import GroupScores
from densenet_slim.evaluation.output_directory import (
    ARRAYS,
    CLASSES,
    GROUPS,
    METRICS,
    SCORES,
    SUBGROUPS,
    OutputDirectory,
)
from densenet_slim.evaluation.selection import Selection
from densenet_slim.tasks.base import Row, Scores
from densenet_slim.tasks.scoring.statistics import INTERVALS
from densenet_slim.utils import text


def write_results(
    output: OutputDirectory, results: Row, scores: Scores, selection: Selection, groups: GroupScores | None
) -> None:
    """Writes every file of `output` but the report. `results` is the content of metrics.json."""
    names = selection.examples.names
    tables = {SCORES: scores.task.iterate_score_rows(scores, names), CLASSES: _iterate_class_rows(results["classes"])}
    if groups:
        tables[GROUPS] = _iterate_group_rows(groups, names)
    if results["subgroups"]:
        tables[SUBGROUPS] = _iterate_subgroup_rows(results["subgroups"])
    for filename, rows in tables.items():
        with output.open_file(filename) as file:
            text.write_csv(file, rows)
    arrays: dict[str, Any] = {"labels": scores.labels, "content_hashes": selection.content_hashes, **scores.per_image}
    np.savez(buffer := io.BytesIO(), group_ids=selection.units.indices + 1, **arrays)
    with output.open_file(ARRAYS) as file:
        file.write(buffer.getvalue())
    with output.open_file(METRICS) as file:
        file.write(json.dumps(results, indent=1, allow_nan=False) + "\n")


def _iterate_class_rows(rows: Sequence[Row]) -> Iterator[list[Any]]:
    keys = [key for key in rows[0] if key != INTERVALS]
    yield keys + [f"{name}_{bound}" for name in rows[0][INTERVALS] for bound in ("low", "high")]
    for row in rows:
        bounds = [bound for interval in row[INTERVALS].values() for bound in interval or (None, None)]
        yield [row[key] for key in keys] + bounds


def _iterate_group_rows(groups: GroupScores, names: Sequence[str]) -> Iterator[list[Any]]:
    """A group is named by its first image's path, since records store only a hash of its id."""
    first_names = [names[index] for index in groups.first_images]
    rows = groups.scores.task.iterate_score_rows(groups.scores, first_names) if groups.scores else iter([["path"]])
    yield ["first_path", "image_count", *next(rows)[1:]]
    for (name, *cells), count in zip(rows, groups.image_counts.tolist(), strict=True):
        yield [name, count, *cells]


def _iterate_subgroup_rows(subgroups: dict[str, list[Row]]) -> Iterator[list[Any]]:
    yield ["column", "value", "count", "label", "metric", "estimate", "low", "high"]
    for column, entries in subgroups.items():
        for entry in entries:
            for row in [entry, *entry.get("classes", ())]:
                for name, interval in row[INTERVALS].items():
                    cells = [row.get("label"), name, row[name], *(interval or (None, None))]
                    yield [column, entry["value"], entry["count"], *cells]
