"""The paired difference between two evaluations, on the images that both scored."""

import collections
from typing import Any

import numpy as np

from densenet_slim.evaluation import figures
from densenet_slim.evaluation.comparison.entries import Entry
from densenet_slim.evaluation.figures import Columns
from densenet_slim.evaluation.output_directory import ARRAYS
from densenet_slim.tasks.scoring import statistics


def compare_pair(baseline: Entry, other: Entry) -> dict[str, Any]:
    """Returns `count`, the number of shared images, `differences` by figure, and `note`.

    A difference has `baseline` and `value` on the shared images, `difference` (value less baseline) and its
    `confidence_interval`. Where the two cannot be paired, `differences` is empty and `note` gives the reason.

    Raises:
        UserError: If a scores.npz is corrupt.
    """
    arrays = []
    for entry in (baseline, other):
        if (columns := entry.read_arrays()) is None:
            return _describe_unpaired(
                f"{entry.path} has no {ARRAYS if entry.eval_dir else 'evaluation'}; run eval on it"
            )
        arrays.append(columns)
    class_names, other_names = ([row["label"] for row in entry.metrics["classes"]] for entry in (baseline, other))
    if class_names != other_names or baseline.metrics["multi_label"] != other.metrics["multi_label"]:
        return _describe_unpaired(f"{baseline.path} and {other.path} have different classes")
    if not len(pairs := _match_images(*arrays)):
        return _describe_unpaired(f"{baseline.path} and {other.path} scored no image with the same pixels and label")
    first, second = ({name: each[name][rows] for name in each} for each, rows in zip(arrays, pairs.T, strict=True))
    units = min(
        statistics.Units(first["group_ids"]), statistics.Units(second["group_ids"]), key=lambda each: each.count
    )
    positive_name = baseline.metrics["positive_class"]
    is_same_positive = positive_name == other.metrics["positive_class"]
    positive_class = class_names.index(positive_name) if positive_name is not None and is_same_positive else None
    before, after = (
        figures.estimate_figures(each["labels"], each, units, len(class_names), positive_class).headline
        for each in (first, second)
    )
    differences = {
        name: {
            "baseline": before[name].value,
            "value": after[name].value,
            "difference": after[name].value - before[name].value,
            "confidence_interval": statistics.compute_difference_interval(before[name], after[name]),
        }
        for name in before
        if name in after and (name != "recall_5" or len(class_names) > figures.RECALL_AT)
    }
    notes = [] if is_same_positive else ["The positive classes differ, so the operating points are not paired"]
    if len(pairs) < max(baseline.metrics["count"], other.metrics["count"]):
        notes.append(f"{baseline.path} and {other.path} are paired on the {len(pairs):,} images that both scored")
    return {"count": len(pairs), "differences": differences, "note": ". ".join(notes) or None}


def _describe_unpaired(reason: str) -> dict[str, Any]:
    return {"count": 0, "differences": {}, "note": f"No paired difference: {reason}"}


def _match_images(first: Columns, second: Columns) -> np.ndarray:
    """Returns [pairs, 2]: the rows of `first` and `second` with equal pixels and labels. Copies pair in order."""

    def list_keys(columns: Columns) -> list[tuple[int, bytes]]:
        labels = columns["labels"].astype(np.int8 if columns["labels"].ndim == 2 else np.int64)
        return list(zip(columns["content_hashes"].tolist(), (row.tobytes() for row in labels), strict=True))

    unmatched: dict[tuple[int, bytes], collections.deque[int]] = collections.defaultdict(collections.deque)
    for index, key in enumerate(list_keys(second)):
        unmatched[key].append(index)
    return np.array([(index, unmatched[key].popleft()) for index, key in enumerate(list_keys(first)) if unmatched[key]])
