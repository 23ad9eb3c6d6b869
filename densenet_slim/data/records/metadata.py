"""The metadata files of converted data: dataset.json and slim's labels.txt."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from densenet_slim import tasks
from densenet_slim.data.settings import IntensitySetting, SplitOrigin
from densenet_slim.tasks.base import Task
from densenet_slim.utils import files
from densenet_slim.utils.cache import Cache
from densenet_slim.utils.errors import UserError

FORMAT_VERSION = 2
FILENAME = "dataset.json"
LABELS_FILENAME = "labels.txt"
INDEX_FILENAME = "{}.index.npz"  # formatted with the split name
STAGING_NAME = ".converting"
MAX_CLASSES = 1_000_000
_SOURCES = Cache("sources")
# Stored key -> field name. Those from `source_status` on are absent in older data.
_STORED_KEYS = {"name": "name", "splits": "splits", "source": "source_digest", "source_status": "status_digest"}
_STORED_KEYS |= {"split_origins": "split_origins", "is_unsplit": "is_unsplit", "seed": "seed"}
_STORED_KEYS |= {"intensity_range": "intensity_range", "settings": "settings"}


@dataclasses.dataclass(frozen=True)
class DatasetMetadata:
    """The contents of dataset.json."""

    name: str
    task: Task
    splits: dict[str, dict[str, int]]  # for each split, each shard's file name and size in bytes
    source_digest: str  # of the files and options that it was converted from
    status_digest: str = ""  # of the files' inodes, and of all else that can change without changing the records
    split_origins: dict[str, SplitOrigin] = dataclasses.field(default_factory=dict)
    is_unsplit: bool = False
    seed: int = 0
    intensity_range: IntensitySetting = None  # None if no image has a high bit depth
    settings: dict[str, Any] | None = None  # from `DataSettings.encode`, without paths

    def write(self, directory: str) -> None:
        """Writes dataset.json and labels.txt to `directory`."""
        document = {
            "format_version": FORMAT_VERSION,
            **self.task.encode(),
            **{key: getattr(self, x) for key, x in _STORED_KEYS.items()},
        }
        files.write_bytes(os.path.join(directory, FILENAME), json.dumps(document, indent=1).encode() + b"\n")
        files.write_bytes(os.path.join(directory, LABELS_FILENAME), format_labels(self.task.class_names))


def format_labels(class_names: Sequence[str]) -> bytes:
    """Returns slim's labels.txt, with one line for each class."""
    lines = (f"{class_id}:{' '.join(name.splitlines())}\n" for class_id, name in enumerate(class_names))
    return "".join(lines).encode(errors="replace")


def store_source_location(source_digest: str, path: str, settings: dict[str, Any]) -> None:
    """Keeps the path and the full settings of a source in the user's cache, since converted data has no local path."""
    _SOURCES.write([source_digest], json.dumps([path, settings]).encode())


def read_source_location(stored: DatasetMetadata) -> tuple[str | None, dict[str, Any] | None]:
    """Returns the arguments of `store_source_location`, or else no path and the stored settings."""
    if (content := _SOURCES.read([stored.source_digest])) is None or stored.settings is None:
        return None, stored.settings
    path, settings = json.loads(content)
    return path, stored.settings | {name: settings[name] for name in settings.keys() & {"image_dir", "split_lists"}}


def is_incomplete(directory: str) -> bool:
    """Returns whether a conversion into `directory` is running or was interrupted."""
    return files.exists(os.path.join(directory, STAGING_NAME))


def read_metadata(directory: str) -> DatasetMetadata | None:
    """Returns the contents of dataset.json in `directory`, or None if it is absent or has no `format_version`.

    Raises UserError if the file is corrupt or has a newer format version.
    """
    path = os.path.join(directory, FILENAME)
    if not files.is_directory(directory) or not files.exists(path):
        return None
    try:
        document = json.loads(files.read_bytes(path))
        if not isinstance(document, dict) or "format_version" not in document:
            return None
        version = document["format_version"]
        if version <= FORMAT_VERSION:
            if isinstance(document.get("intensity_range"), list):
                document["intensity_range"] = tuple(document["intensity_range"])
            fields = {field: document[key] for key, field in _STORED_KEYS.items() if key in document}
            return DatasetMetadata(task=tasks.decode_task(document), **fields)
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is corrupt; convert the data again into an empty directory") from None
    raise UserError(f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade it")


def read_plain_labels(directory: str) -> list[str] | None:
    """Returns the lines of a labels.txt that has one name per line and no ids, or None if there is no such file."""
    names = [line.strip() for line in _read_label_lines(directory) if line.strip()]
    return names if names and not any(re.match(r"\d+\s*:", name) for name in names) else None


def _read_label_lines(directory: str) -> list[str]:
    path = os.path.join(directory, LABELS_FILENAME)
    return files.read_bytes(path).decode("utf-8-sig", "replace").splitlines() if files.exists(path) else []


def read_labels(directory: str) -> list[str] | None:
    """Returns the class names in slim's labels.txt, or None if it is absent. A missing id is named by its number.

    Raises UserError for a line that is not `<id>:<name>`.
    """
    path = os.path.join(directory, LABELS_FILENAME)
    names = {}
    for line_number, line in enumerate(_read_label_lines(directory), 1):
        if not line.strip():
            continue
        class_id, colon, name = line.partition(":")
        if not colon or not class_id.strip().isdecimal() or int(class_id) >= MAX_CLASSES:
            raise UserError(f"{path}, line {line_number}: expected <id>:<name> with id < {MAX_CLASSES:,}: {line!r}")
        names[int(class_id)] = name
    return [names.get(class_id, str(class_id)) for class_id in range(max(names) + 1)] if names else None
