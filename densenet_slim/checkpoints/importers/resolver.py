"""Decides what --checkpoint_path denotes. It reads no weights, and does not import TensorFlow for a local path."""

import os
import re
from typing import Literal, NamedTuple

from densenet_slim.checkpoints import storage
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

HUB_PREFIX = "hf:"
CARD_KEY = "model_card"  # the name of an export's node, signature or metadata entry that stores the model card
EXPORT_FORMATS = ("frozen", "saved_model", "tflite", "onnx")
SAFETENSORS_FILENAME = "model.safetensors"
ZIP_MAGIC = b"PK\x03\x04"
PYTORCH_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # the first pickled value of the legacy serialization
Kind = Literal[
    "hub", "run", "folds", "checkpoint", "safetensors", "keras", "pytorch", "frozen", "saved_model", "tflite", "onnx"
]
_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "safetensors": (".safetensors",),
    "keras": (".h5", ".hdf5", ".keras"),
    "pytorch": (".pt", ".pth", ".pth.tar", ".bin", ".pkl"),
    "tflite": (".tflite",),
    "onnx": (".onnx",),
    "frozen": (".pb",),
}


class Location(NamedTuple):
    """`path` is absolute, except on the Hub. That of a checkpoint is its prefix."""

    kind: Kind
    path: str

    @property
    def is_export(self) -> bool:
        return self.kind in EXPORT_FORMATS


def is_hub_name(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith(HUB_PREFIX)


def resolve_path(checkpoint_path: str | os.PathLike[str]) -> Location:
    """Returns the kind of model at `checkpoint_path`. Raises UserError if there is none."""
    if not checkpoint_path:
        raise UserError("--checkpoint_path is required: a training directory, a checkpoint, weights or an export")
    if is_hub_name(checkpoint_path):
        return Location("hub", os.fspath(checkpoint_path))
    if files.is_directory(path := files.make_absolute(checkpoint_path)):
        if files.exists(os.path.join(path, "saved_model.pb")):
            return Location("saved_model", path)
        if storage.list_checkpoints(path) or list_fold_directories(path):
            return Location("run" if storage.list_checkpoints(path) else "folds", path)
        if not files.exists(weights_path := os.path.join(path, SAFETENSORS_FILENAME)):
            raise UserError(f"no checkpoint in {path}")
        return Location("safetensors", weights_path)
    if files.exists((prefix := re.sub(r"\.(index|meta|json|data-\d+-of-\d+)$", "", path)) + ".index"):
        return Location("checkpoint", prefix)
    if not files.exists(path):
        raise UserError(f"no checkpoint at {path}")
    by_suffix = (kind for kind, suffixes in _SUFFIXES.items() if path.lower().endswith(suffixes))
    return Location(_detect_kind(path) or next(by_suffix, "checkpoint"), path)  # TensorFlow's oldest format is one file


def _detect_kind(path: str) -> Kind | None:
    with files.open_file(path, "rb") as file:
        header = file.read(64)
    if PYTORCH_MAGIC in header[:32] or (header.startswith(ZIP_MAGIC) and not path.lower().endswith(".keras")):
        return "pytorch"
    if header[4:8] == b"TFL3":
        return "tflite"
    if header[:1] == b"\x08" and header[2:17] == b"\x12\x0ddensenet-slim":  # the producer's name
        return "onnx"
    return "frozen" if header[:1] == b"\n" and CARD_KEY.encode() in header else None


def list_fold_directories(path: str) -> list[str]:
    """Returns the directories `path`/fold<i> by number, or an empty list if `path` has a checkpoint of its own."""
    names = files.list_directory(path) if files.is_directory(path) else []
    if any(name.endswith(".index") or name == SAFETENSORS_FILENAME for name in names):
        return []
    folds = sorted((int(name[4:]), os.path.join(path, name)) for name in names if re.fullmatch("fold[0-9]+", name))
    return [directory for _, directory in folds if files.is_directory(directory)]
