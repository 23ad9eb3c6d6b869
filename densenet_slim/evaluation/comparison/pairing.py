"""The paired differences between evaluations, on the images that all of them scored."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from densenet_slim import tasks
from densenet_slim.evaluation.comparison.entries import Entry
from densenet_slim.evaluation.output_directory import ARRAYS
from densenet_slim.tasks.base import Columns, Task
from densenet_slim.tasks.classification import RECALL_AT
from densenet_slim.tasks.scoring import statistics

_Rows = dict[tuple[int, bytes, int], int]  # the row of each content hash, label, and number of earlier copies


def compare_entries(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """Returns, for each entry, `paired_count`, `paired_metrics`, `differences` from the first entry, and `note`.

    A difference has `baseline` and `value`, `difference` (value less baseline) and its `confidence_interval`. Where
    an entry cannot be paired, `differences` is empty and `note` gives the reason. The positive class is the first's.

    Raises:
        UserError: If a scores.npz is corrupt.
    """
    baseline, arrays = entries[0], [entry.read_arrays() for entry in entries]
    results: list[dict[str, Any]] = [
        {"paired_count": 0 if index else None, "paired_metrics": {}, "differences": {}, "note": None}
        for index in range(len(entries))
    ]
    rows = [_index_rows(columns) if columns else {} for columns in arrays]
    shared, paired = set(rows[0]), {0: arrays[0] or {}}
    for index, entry in list(enumerate(entries))[1:]:
        if missing := next(
            (each for each, columns in ((baseline, arrays[0]), (entry, arrays[index])) if not columns), None
        ):
            reason = f"{missing.path} has no {ARRAYS if missing.eval_dir else 'evaluation'}; run eval on it"
        elif len({(task.label_key, task.class_names) for task in map(_read_task, (baseline, entry))}) > 1:
            reason = f"{baseline.path} and {entry.path} have different classes"
        elif shared.isdisjoint(rows[index]):
            reason = f"{baseline.path} and {entry.path} scored no image with the same pixels and label"
        else:
            shared, paired[index] = shared.intersection(rows[index]), arrays[index] or {}
            continue
        results[index]["note"] = f"No paired difference: {reason}"
    if len(paired) < 2:
        return results
    keys, task = sorted(shared, key=rows[0].__getitem__), _read_task(baseline)
    selected = {i: {name: x[[rows[i][key] for key in keys]] for name, x in each.items()} for i, each in paired.items()}
    units = min((statistics.Units(each["group_ids"]) for each in selected.values()), key=lambda each: each.count)
    estimates = {i: task.estimate_metrics(each["labels"], each, units).headline for i, each in selected.items()}
    for index, headline in estimates.items():
        headline = {name: x for name, x in headline.items() if name != "recall_5" or len(task.class_names) > RECALL_AT}
        results[index] |= {"paired_count": len(keys), "paired_metrics": statistics.summarize_estimates(headline)}
        if len(keys) < entries[index].metrics["count"]:
            results[index]["note"] = f"{entries[index].path} is paired on the {len(keys):,} images that all scored"
        results[index]["differences"] = {
            name: {
                "baseline": before.value,
                "value": after.value,
                "difference": after.value - before.value,
                "confidence_interval": statistics.compute_difference_interval(before, after),
            }
            for name, after in headline.items()
            if index and after and (before := estimates[0][name])
        }
    return results


def _read_task(entry: Entry) -> Task:
    mode = {
        key: value for key, value in entry.metrics.items() if key in tasks.TASKS[tasks.DEFAULT_LABEL_MODE].encode_mode()
    }
    task = tasks.decode_task(mode | {"class_names": [row["label"] for row in entry.metrics["classes"]]})
    return task.select_positive_class(entry.metrics.get("positive_class"))


def _index_rows(columns: Columns) -> _Rows:
    copy_counts: collections.Counter[tuple[int, bytes]] = collections.Counter()
    rows: _Rows = {}
    for row, key in enumerate(
        zip(
            columns["content_hashes"].tolist(),
            map(np.ndarray.tobytes, columns["labels"].reshape(len(columns["labels"]), -1).astype(np.float32)),
            strict=True,
        )
    ):
        rows[(*key, copy_counts[key])] = row
        copy_counts[key] += 1
    return rows
