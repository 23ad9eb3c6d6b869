"""Writes flags.txt: the flags that replay a run, with its versions and initial weights as comments."""

import csv
import importlib.metadata
import io
import json
import os
import platform
import re
from typing import Any

import tensorflow as tf

from densenet_slim.checkpoints import storage
from densenet_slim.data.settings import DataSettings
from densenet_slim.training import logger
from densenet_slim.training.config.planning import TrainingPlan
from densenet_slim.utils import files, hardware
from densenet_slim.utils.image_size import format_image_size
from densenet_slim.utils.version import __version__

_FILENAMES = ("flags.txt", "flags-replay.txt")  # the second is used if the first is the user's
_HEADER = "# Replay with: densenet-slim train --flagfile=THIS_FILE --train_dir=DIRECTORY"
_HISTORY_PREFIX = "# Before step "
_LIBRARIES = ("tensorflow", "numpy", "numba", "scipy", "pillow")
# A resumed run takes these from its checkpoint: the first always, and the second where its command omits them.
_ORIGIN_KEYS = {"# Initial weights", "--checkpoint_path", "--checkpoint_exclude_scopes", "--ignore_missing_vars"}
_INHERITED_KEYS = {"--model_name", "--preprocessing_name", "--train_image_size", "--geometry", "--use_grayscale"}
_INHERITED_KEYS |= {"--selection_metric", *(f"--{field.name}" for field in DataSettings.list_fields())}


def write_flag_file(directory: str, plan: TrainingPlan, step: int) -> None:
    """Writes the flag file of the run in `directory`, which is new or else resumes at `step`.

    When resuming, each line that changes is kept as a comment.
    """
    path = _select_path(directory)
    lines, history = _index_lines([*_describe_environment(plan), *_list_flags(plan)]), []
    if plan.is_resumed and tf.io.gfile.exists(path):
        stored_lines = files.read_bytes(path).decode(errors="replace").splitlines()[1:]
        history = [line for line in stored_lines if line.startswith(_HISTORY_PREFIX)]
        stored = _index_lines([line for line in stored_lines if line.strip() and line not in history])
        lines = {key: line for key, line in lines.items() if key not in _ORIGIN_KEYS}
        lines |= {key: stored[key] for key in stored if key in _ORIGIN_KEYS | (_INHERITED_KEYS - lines.keys())}
        changes = [stored.get(key, f"no {key}") for key in stored | lines if stored.get(key) != lines.get(key)]
        history += [f"{_HISTORY_PREFIX}{step}: {change.removeprefix('# ')}" for change in changes]
    elif plan.is_resumed:
        del lines["# Initial weights"]
        history = [f"{_HISTORY_PREFIX}{step}: the flags and the initial weights were not recorded"]
    _write_lines(path, [_HEADER, *sorted(lines.values()), *history])


def copy_flag_file(fold_directory: str, directory: str) -> None:
    """Writes the flag file of a cross-validation `directory`: that of one of its folds, without --fold_index."""
    if tf.io.gfile.exists(path := _select_path(fold_directory)):
        lines = files.read_bytes(path).decode(errors="replace").splitlines()
        _write_lines(_select_path(directory), [line for line in lines if not line.startswith("--fold_index=")])


def _select_path(directory: str) -> str:
    path, alternative_path = (os.path.join(directory, filename) for filename in _FILENAMES)
    if tf.io.gfile.exists(path) and (tf.io.gfile.isdir(path) or _HEADER.encode() not in files.read_bytes(path)):
        logger.warning("Keeping %s, which train did not write. The run's flags are in %s.", path, alternative_path)
        return alternative_path
    return path


def _write_lines(path: str, lines: list[str]) -> None:
    directory, filename = os.path.split(path)
    with storage.convert_write_errors(path), files.write_atomically(directory, (), ".saving-flags") as staging:
        files.write_bytes(os.path.join(staging, filename), "".join(f"{line}\n" for line in lines).encode())


def _index_lines(lines: list[str]) -> dict[str, str]:
    return {re.split("[=:]", line)[0]: line for line in lines}


def _describe_environment(plan: TrainingPlan) -> list[str]:
    versions = {"densenet-slim": __version__, "python": platform.python_version()}
    versions |= {
        name: tf.__version__ if name == "tensorflow" else importlib.metadata.version(name) for name in _LIBRARIES
    }
    weights = "random, from --seed"
    if source := plan.initial_weights:
        weights = f"digest {source.digest}" + (f", Hub revision {source.revision}" if source.revision else "")
    device = "GPU" if plan.cluster.on_gpu else f"CPU, {platform.machine()}, {hardware.get_cpu_count()} cores"
    replicas = f"{plan.cluster.replica_count} replica(s)"
    return [
        f"# Data: fingerprint {plan.train.records.fingerprint}",
        f"# Device: {device}, {replicas}, {plan.compute.dtype.name}, {plan.compute.name} backend",
        f"# Initial weights: {weights}",
        f"# Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}",
    ]


def _list_flags(plan: TrainingPlan) -> list[str]:
    """Returns a line for each option that differs from its default, and for the recipe and the seed."""
    options = plan.options
    values = options.get_changed_values() | options.encode() | {"recipe": plan.recipe.name, "seed": options.seed}
    values |= {"train_dir": None, "checkpoint_path": plan.initial_weights.pinned_path if plan.initial_weights else None}
    if plan.recipe.name == "finetune" and not plan.recipe.variant:  # or a replay could select a variant
        values["optimizer"] = plan.recipe.optimizer
    values["dataset_dir"] = options.dataset_dir and files.make_absolute(options.dataset_dir)
    values["train_image_size"] = options.train_image_size and format_image_size(options.train_image_size)
    return [f"--{name}={_format_value(value)}" for name, value in values.items() if value is not None]


def _format_value(value: Any) -> str:
    """Returns a flag's text, as a JSON string if a line of a flag file cannot hold it."""
    if isinstance(value, list):
        csv.writer(buffer := io.StringIO(), lineterminator="").writerow(value)
        value = buffer.getvalue()
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if text.isprintable() and text == text.strip() and not text.startswith('"') else json.dumps(text)
