"""Checks and locks a training directory, and reads its latest checkpoint."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator

import filelock
import tensorflow as tf

from densenet_slim.checkpoints import storage
from densenet_slim.checkpoints.importers import slim_weights
from densenet_slim.checkpoints.model_card import ModelCard, Weights, encode_fields
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.outputs import OutputGuard

METRICS_FILENAME = "metrics.jsonl"
# The contents of the files that a run replaces. The last row of metrics.jsonl can be truncated.
_STATE_PATTERN = rb"(?s)(model_checkpoint_path: .*)?"
_OUTPUT_PATTERNS = {
    METRICS_FILENAME: rb'(\{"step": \d+, "epoch": .*"images_per_second": .*\n)*(\{"step": [^}\n]*\}?)?',
    "checkpoint": _STATE_PATTERN,
    os.path.join(storage.BEST_DIRECTORY, "checkpoint"): _STATE_PATTERN,
}
# Stored JSON key -> field name of Progress.
_PROGRESS_KEYS = {"seconds": "elapsed_seconds", "best": "best_rank", "best_step": "best_step"}
_PROGRESS_KEYS |= {"waited": "validations_since_best", "stopped_early": "stopped_early"}
_PROGRESS_KEYS |= {"best_metrics": "best_metrics", "is_finished": "is_finished"}


@dataclasses.dataclass
class Progress:
    """Elapsed time, best validation score and early-stopping state, stored in the model card."""

    elapsed_seconds: float = 0
    best_rank: list[float] | None = None  # the best ValidationScore.rank
    best_step: int = 0
    validations_since_best: int = 0
    stopped_early: bool = False
    best_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    is_finished: bool = False  # whether the command that saved the checkpoint would take no further step

    def to_dict(self) -> dict[str, object]:
        """Returns the fields under their stored keys."""
        return encode_fields(self, _PROGRESS_KEYS)


@dataclasses.dataclass(frozen=True)
class RestoredCheckpoint:
    """A checkpoint to resume from. `tensors` includes the optimizer slots and the step."""

    prefix: str
    tensors: Weights
    card: ModelCard

    @property
    def progress(self) -> Progress:
        stored = self.card.run["progress"] if self.card.run else {}
        return Progress(**{_PROGRESS_KEYS[key]: value for key, value in stored.items() if key in _PROGRESS_KEYS})


def check_directory(train_dir: str, input_paths: list[str]) -> None:
    """Raises UserError if a new run in `train_dir` would write into an input, or replace another program's file."""
    if storage.list_checkpoints(train_dir):
        return
    guard, best_directory = OutputGuard("train", input_paths), os.path.join(train_dir, storage.BEST_DIRECTORY)
    guard.check_location(train_dir)
    foreign_paths = [path for path in (train_dir, best_directory) if _is_file(path)]
    for name, pattern in _OUTPUT_PATTERNS.items():
        if _is_file(path := os.path.join(train_dir, name)) and not re.fullmatch(pattern, files.read_bytes(path)):
            foreign_paths.append(path)
    if foreign_paths:
        raise UserError(f"{foreign_paths[0]} exists, and train did not write it; move it, or change --train_dir")


def _is_file(path: str) -> bool:
    return tf.io.gfile.exists(path) and not tf.io.gfile.isdir(path)


@contextlib.contextmanager
def lock_directory(train_dir: str) -> Iterator[None]:
    """Creates and locks `train_dir`. The system releases the lock if the process dies.

    Raises:
        UserError: If another trainer holds the lock.
    """
    tf.io.gfile.makedirs(train_dir)
    lock_path = os.path.join(train_dir, ".lock")
    lock = contextlib.nullcontext() if files.is_remote(train_dir) else filelock.FileLock(lock_path, timeout=0)
    try:
        with lock:
            yield
    except filelock.Timeout:
        raise UserError(f"another trainer is using --train_dir={train_dir}; stop it, or choose another") from None


def read_latest_checkpoint(train_dir: str) -> RestoredCheckpoint | None:
    """Returns the newest readable checkpoint in `train_dir`, else in its best/, which a killed run can leave alone."""

    def read_prefix(prefix: str) -> RestoredCheckpoint:
        tensors, card = storage.read_checkpoint(prefix)
        if card is None:
            tensors, card = slim_weights.import_slim_checkpoint(tensors, prefix)
        return RestoredCheckpoint(prefix, tensors, card)

    directories = train_dir, os.path.join(train_dir, storage.BEST_DIRECTORY)
    return next(filter(None, (storage.read_newest_checkpoint(each, read_prefix) for each in directories)), None)
