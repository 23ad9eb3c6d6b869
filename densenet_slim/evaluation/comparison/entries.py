"""Reads what compare shows of each eval directory or run."""

import dataclasses
import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from densenet_slim.checkpoints import storage
from densenet_slim.checkpoints.importers import resolver
from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.evaluation import output_directory, summaries
from densenet_slim.evaluation.options import create_entry_error
from densenet_slim.evaluation.report import rendering
from densenet_slim.tasks.base import Columns
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

_EVAL_KEYS = {"count", "checkpoint", "split", "dataset", "transform", "classes"}
_EVAL_SETTINGS = (
    "model_name",
    "transform",
    "averaged",
    "compute_precision",
    "step",
    "temperature",
    "positive_class",
    "label_mode",
    "data_settings",
)
_PREFERRED_SPLITS = ("test", "validation")
gfile = tf.io.gfile


@dataclasses.dataclass(frozen=True)
class Entry:
    """One argument of compare.

    Attributes:
        path: The argument.
        eval_dir: The directory of its evaluation, or None for a run without one.
        metrics: The content of that directory's metrics.json, or else empty.
        settings: The run's and the evaluation's settings, by dotted name.
        history: The rows of the run's metrics.jsonl. Those of a cross-validation directory are its first fold's.
    """

    path: str
    eval_dir: str | None
    metrics: dict[str, Any]
    settings: dict[str, Any]
    history: list[dict[str, Any]]

    def read_arrays(self) -> Columns | None:
        """Returns the arrays of scores.npz, or None without that file. Raises UserError if it is corrupt."""
        if not self.eval_dir or not gfile.exists(path := os.path.join(self.eval_dir, output_directory.ARRAYS)):
            return None
        try:
            arrays = dict(np.load(io.BytesIO(files.read_bytes(path)), allow_pickle=False))
            if {len(arrays[key]) for key in ("labels", "content_hashes", "group_ids")} == {self.metrics["count"]}:
                return arrays
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            pass
        raise UserError(f"{path} is corrupt or belongs to another evaluation; run eval again")


def read_entries(paths: Sequence[str]) -> list[Entry]:
    """Reads `paths`. A run's evaluation is the one on the data that most of `paths` share, test before validation.

    Raises:
        UserError: If a path is neither an eval directory nor a run.
    """
    candidates = [_find_evaluations(files.make_absolute(path)) for path in paths]
    keys = [{_get_data_key(metrics) for metrics in each.values()} for each in candidates]

    def rank_evaluation(item: tuple[str, dict[str, Any]]) -> tuple[Any, ...]:
        key = _get_data_key(item[1])
        return -sum(key in each for each in keys), [key[0] != split for split in _PREFERRED_SPLITS], key, item[0]

    chosen = [min(each.items(), key=rank_evaluation) if each else (None, {}) for each in candidates]
    return [_read_entry(path, *evaluation) for path, evaluation in zip(paths, chosen, strict=True)]


def _get_data_key(metrics: dict[str, Any]) -> tuple[str, str]:
    return metrics["split"], metrics["dataset"]


def _find_evaluations(directory: str) -> dict[str, dict[str, Any]]:
    """Returns the metrics of `directory` if it is an eval directory, or else those of its subdirectories, by path."""
    if (metrics := output_directory.read_metrics(directory)).keys() >= _EVAL_KEYS:
        return {directory: metrics}
    names = gfile.listdir(directory) if gfile.isdir(directory) else []
    children = (path for name in names if gfile.isdir(path := os.path.join(directory, name.rstrip("/"))))
    is_run = bool(names) and _find_checkpoint(directory) is not None
    return {
        path: each for path in children if is_run and (each := output_directory.read_metrics(path)).keys() >= _EVAL_KEYS
    }


def _find_checkpoint(directory: str) -> str | None:
    run_directory = (resolver.list_fold_directories(directory) or [directory])[0]
    return next(iter(storage.list_checkpoints(run_directory)), None) if gfile.isdir(run_directory) else None


def _read_entry(path: str, eval_dir: str | None, metrics: dict[str, Any]) -> Entry:
    directory = files.make_absolute(path)
    local_prefix = _find_checkpoint(directory) or _find_checkpoint(os.path.dirname(directory.rstrip("/")))
    if metrics:
        prefix, description = (metrics.get("folds") or [metrics["checkpoint"]])[0], metrics
        if local_prefix and not resolver.is_hub_name(prefix) and not gfile.exists(os.path.dirname(prefix)):
            prefix = local_prefix  # the run was moved
    elif (prefix := _find_checkpoint(directory)) is None:
        raise create_entry_error(path)
    else:
        description = _describe_card(storage.read_card(prefix))
    is_run = not resolver.is_hub_name(prefix) and (not metrics or bool(metrics.get("step") or metrics.get("folds")))
    run_settings = description.get("run_settings")
    if is_run and "run_settings" not in description:  # an eval directory of release 0.2.0
        run_settings = _describe_card(storage.read_card(prefix)).get("run_settings")
    settings = {key: description[key] for key in _EVAL_SETTINGS if key in description} | (run_settings or {})
    history = rendering.read_history(prefix) if is_run else []
    return Entry(path, eval_dir, metrics, dict(_flatten_settings(settings)), history)


def _describe_card(card: ModelCard | None) -> dict[str, Any]:
    return summaries.describe_card(card) if card else {}


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
