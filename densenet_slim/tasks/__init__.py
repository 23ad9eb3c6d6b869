"""Tasks. One `Task` owns all that differs between them: labels, loss, outputs, calibration, metrics and report.

Only the methods that build a graph import TensorFlow, and only those that score import SciPy.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from densenet_slim.tasks import label_parsing
from densenet_slim.tasks.base import ParsedLabels, Task
from densenet_slim.tasks.label_parsing import LabelCells
from densenet_slim.tasks.multi_label import MultiLabelTask
from densenet_slim.tasks.ordinal import OrdinalTask
from densenet_slim.tasks.regression import RegressionTask
from densenet_slim.tasks.single_label import SingleLabelTask
from densenet_slim.utils.settings import COMMON, Settings, define

TASKS: dict[str, type[Task]] = {
    each.name: each for each in (SingleLabelTask, MultiLabelTask, RegressionTask, OrdinalTask)
}
LABEL_MODES = tuple(TASKS)
DEFAULT_LABEL_MODE = SingleLabelTask.name
SELECTION_METRICS = tuple(dict.fromkeys(name for each in TASKS.values() for name in ("loss", *each.selection_metrics)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    label_mode: str | None = define(
        None,
        "The task, where the labels or the weights do not show it.",
        choices=LABEL_MODES,
        group=COMMON,
        effect="resolved",
    )


def create_task(class_names: Sequence[str], label_mode: str | None = None, **fields: Any) -> Task:
    """Returns the task of --label_mode, which is single-label by default."""
    return TASKS[label_mode or DEFAULT_LABEL_MODE](tuple(class_names), **fields)


def decode_task(document: Mapping[str, Any]) -> Task:
    """Inverts `Task.encode`, on a document that may have other keys too."""
    label_mode = document.get("label_mode") or (MultiLabelTask if document["multi_label"] else SingleLabelTask).name
    return TASKS[label_mode].decode(document)


def parse_labels(cells: LabelCells, label_mode: str | None) -> ParsedLabels:
    """Parses `cells` as the task of --label_mode, or else as the one that they prove.

    Raises:
        UserError: If a cell is invalid, or the cells have two readings.
    """
    if label_mode:
        return TASKS[label_mode].parse_cells(cells)
    if cells.class_names:
        return SingleLabelTask.parse_cells(cells)
    if len(cells.columns) > 1 and label_parsing.is_one_hot_text(list(cells.columns.values())):
        message = "The labels are one-hot, so each image has one class; --label_mode=multi reads them as multi-label."
        return SingleLabelTask.parse_cells(cells)._replace(messages=[message])
    if len(cells.columns) > 1 or label_parsing.find_separator(cells):
        return MultiLabelTask.parse_cells(cells)
    label_parsing.reject_measurements(cells)
    return SingleLabelTask.parse_cells(cells)
