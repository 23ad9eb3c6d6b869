"""Name-based checkpoints on disk: atomic writes, retention, and reads that fall back to older checkpoints."""

import codecs
import contextlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from absl import logging

from densenet_slim.checkpoints import tensor_bundle
from densenet_slim.checkpoints.model_card import CorruptCheckpointError, ModelCard
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError, get_tensorflow_errors

EMA_SUFFIX = "/ExponentialMovingAverage"
GLOBAL_STEP = "global_step"
BEST_DIRECTORY = "best"  # the subdirectory that holds the checkpoint with the best validation score
_HAS_CARD = "has_model_card"  # distinguishes a checkpoint with a missing card from one that slim wrote
_SUFFIXES = (tensor_bundle.DATA_SUFFIX, ".json", ".index")  # the index comes last: it makes a checkpoint visible
_NEWEST_ENTRY = re.compile(rb'^\s*model_checkpoint_path\s*:\s*"((?:[^"\\]|\\.)*)"', re.MULTILINE)
Result = TypeVar("Result")


def write_checkpoint(directory: str, step: int, tensors: Mapping[str, Any], card: ModelCard, keep: int) -> str:
    """Atomically writes `directory`/model.ckpt-`step` with its `card`, and returns that prefix.

    Earlier checkpoints are then deleted, so that `keep` remain up to `step`. Those without a card, which slim
    wrote, are never deleted.

    Raises:
        UserError: If the write fails. Existing checkpoints are unchanged.
    """
    import tensorflow as tf

    name = f"model.ckpt-{step}"
    prefix, filenames = os.path.join(directory, name), [*(name + suffix for suffix in _SUFFIXES), "checkpoint"]
    earlier_prefixes = [earlier for earlier in _list_numbered_prefixes(directory) if _parse_step(earlier) < step]
    earlier_prefixes = [earlier for earlier in earlier_prefixes if files.exists(earlier + ".json")]
    retained_names = [name, *map(os.path.basename, earlier_prefixes[: keep - 1])]
    state = f"model_checkpoint_path: {json.dumps(name)}\n"
    state += "".join(f"all_model_checkpoint_paths: {json.dumps(entry)}\n" for entry in reversed(retained_names))
    tensors = {**tensors, GLOBAL_STEP: np.int64(step), _HAS_CARD: True}
    with convert_write_errors(prefix), files.write_atomically(directory, filenames, ".saving") as staging_directory:
        with tf.device("CPU:0"):
            staged, values = os.path.join(staging_directory, name), list(map(tf.convert_to_tensor, tensors.values()))
            tf.raw_ops.SaveV2(
                prefix=staged, tensor_names=[*tensors], shape_and_slices=[""] * len(values), tensors=values
            )
        files.write_bytes(staged + ".json", card.to_json(index_digest=_compute_index_digest(staged)).encode())
        files.write_bytes(os.path.join(staging_directory, "checkpoint"), state.encode())
    for old_prefix in earlier_prefixes[keep - 1 :]:
        for suffix in reversed(_SUFFIXES):
            with contextlib.suppress(tf.errors.NotFoundError):
                tf.io.gfile.remove(old_prefix + suffix)
    return prefix


@contextlib.contextmanager
def convert_write_errors(path: str) -> Iterator[None]:
    """Converts a file system error in the block to a UserError that names `path`."""
    try:
        yield
    except get_tensorflow_errors(OSError) as error:
        reason = "the disk is full" if re.search("No space left|quota", str(error)) else str(error).rsplit("; ")[-1]
        raise UserError(f"cannot save {path}: {reason}. Earlier checkpoints are intact") from None


def _parse_step(prefix: str) -> int:
    return int(prefix.rpartition("-")[2])


def _list_prefixes(directory: str) -> list[str]:
    paths = files.list_matching_files(directory, "*.index") if files.is_directory(directory) else []
    return [path.removesuffix(".index") for path in paths]


def _list_numbered_prefixes(directory: str) -> list[str]:
    prefixes = [
        path for path in _list_prefixes(directory) if re.fullmatch(r"model\.ckpt-[0-9]+", os.path.basename(path))
    ]
    return sorted(prefixes, key=_parse_step, reverse=True)


def list_checkpoints(directory: str) -> list[str]:
    """Returns the prefixes in `directory`, from the one that its `checkpoint` file names to the oldest."""
    prefixes = _list_numbered_prefixes(directory) or _list_prefixes(directory)
    names = [os.path.basename(prefix) for prefix in prefixes]
    newest_name = _read_newest_name(directory) if len(prefixes) > 1 else ""
    return prefixes[names.index(newest_name) :] if newest_name in names else prefixes


def _read_newest_name(directory: str) -> str:
    """Returns the base name of the prefix in the `checkpoint` file, a text protocol buffer, or '' if it has none."""
    with contextlib.suppress(OSError, ValueError):
        if match := _NEWEST_ENTRY.search(files.read_bytes(os.path.join(directory, "checkpoint"))):
            return os.path.basename(os.fsdecode(codecs.escape_decode(match[1])[0]))
    return ""


def read_checkpoint(
    prefix: str, is_selected: Callable[[str], bool] = bool
) -> tuple[dict[str, np.ndarray], ModelCard | None]:
    """Returns the tensors whose names satisfy `is_selected`, and the model card, or None for slim's checkpoints.

    Raises:
        CorruptCheckpointError: If a checksum fails, a file is unreadable, or a required model card is missing.
        UserError: If the model card belongs to other weights.
    """
    has_card = files.exists(prefix + ".json")
    read_tensors = tensor_bundle.read_tensors if has_card and not files.is_remote(prefix) else _read_with_tensorflow
    try:
        tensors = read_tensors(prefix, lambda name: name == _HAS_CARD or is_selected(name))
    except get_tensorflow_errors(OSError, ValueError, IndexError, RuntimeError) as error:
        raise CorruptCheckpointError(f"{prefix} is corrupt ({str(error).splitlines()[0][:200]})") from None
    card, filename = read_card(prefix), f"{os.path.basename(prefix)}.json"
    if card is None and _HAS_CARD in tensors:
        raise CorruptCheckpointError(f"{prefix} lacks its model card, {filename}")
    digest = card and json.loads(files.read_bytes(prefix + ".json")).get("index_digest")
    if card and (_HAS_CARD not in tensors or digest not in (None, _compute_index_digest(prefix))):
        raise UserError(
            f"{filename} is the model card of other weights than {prefix}; copy theirs, or delete it if slim wrote them"
        )
    return {name: value for name, value in tensors.items() if is_selected(name)}, card


def _compute_index_digest(prefix: str) -> str:
    """The index has a checksum of every tensor, so its digest identifies the weights."""
    return files.compute_digest([files.read_bytes(prefix + ".index")])[:16]


def _read_with_tensorflow(prefix: str, is_selected: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """Reads any of TensorFlow's checkpoints, which may have shards, partitioned variables or the oldest format."""
    import tensorflow as tf

    with _get_literal_prefix(prefix) as literal_prefix:
        reader = tf.train.load_checkpoint(literal_prefix)
        tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map() if is_selected(name)}
        del reader  # closes its files
    return tensors


@contextlib.contextmanager
def _get_literal_prefix(prefix: str) -> Iterator[str]:
    """Yields `prefix`, or that of a temporary copy if it has glob characters.

    TensorFlow's reader uses a prefix both as a pattern and as a literal path, so escaping it does not work.
    """
    if files.escape_glob(prefix) == prefix:
        yield prefix
        return
    directory, name = os.path.split(prefix)
    with tempfile.TemporaryDirectory() as copy_directory:
        for filename in files.list_directory(directory or os.curdir):
            if match := re.fullmatch(re.escape(name) + r"(|\.index|\.data-\d+-of-\d+)", filename):
                content = files.read_bytes(os.path.join(directory, filename))
                files.write_bytes(os.path.join(copy_directory, "copy" + match[1]), content)
        yield os.path.join(copy_directory, "copy")


def read_card(prefix: str) -> ModelCard | None:
    """Returns the model card of the checkpoint `prefix`, or None if it has none."""
    return ModelCard.from_json(files.read_bytes(prefix + ".json"), prefix) if files.exists(prefix + ".json") else None


def read_newest_checkpoint(directory: str, reader: Callable[[str], Result]) -> Result | None:
    """Returns `reader(prefix)` for the newest readable checkpoint in `directory`, or None if it has none.

    Raises:
        CorruptCheckpointError: If every checkpoint is corrupt.
    """
    prefixes = list_checkpoints(directory)
    for prefix, fallback_prefix in zip(prefixes, [*prefixes[1:], None], strict=False):
        try:
            return reader(prefix)
        except CorruptCheckpointError as error:
            if fallback_prefix is None:
                raise
            logging.get_absl_logger().warning("%s; falling back to %s", error, fallback_prefix)
    return None
