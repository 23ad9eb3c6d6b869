"""The metadata files of converted data: dataset.json and slim's labels.txt."""

import dataclasses
import json
import os
import re

from densenet_slim.data.options import IntensitySetting, SplitOrigin
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

FORMAT_VERSION = 1
FILENAME = "dataset.json"
LABELS_FILENAME = "labels.txt"
INDEX_FILENAME = "{}.index.npz"  # Formatted with the split name.
STAGING_NAME = ".converting"
MAX_CLASSES = 1_000_000
_STORED_KEYS = ("name", "class_names", "multi_label", "splits", "source")
_OPTIONAL_KEYS = ("source_status", "split_origins", "is_unsplit", "seed", "intensity_range")  # Not in release 0.2.0.


@dataclasses.dataclass(frozen=True)
class DatasetMetadata:
    """The contents of dataset.json."""

    name: str
    class_names: list[str]
    multi_label: bool
    splits: dict[str, dict[str, int]]  # For each split, each shard's file name and size in bytes.
    source: str  # A digest of the files and options that it was converted from.
    source_status: str = ""  # The `files.compute_status_digest` of those files.
    split_origins: dict[str, SplitOrigin] = dataclasses.field(default_factory=dict)
    is_unsplit: bool = False
    seed: int = 0
    intensity_range: IntensitySetting = None  # None if no image is deep.

    def write(self, directory: str) -> None:
        """Writes dataset.json and labels.txt to `directory`."""
        document = {
            "format_version": FORMAT_VERSION,
            **{key: getattr(self, key) for key in _STORED_KEYS + _OPTIONAL_KEYS},
        }
        files.write_bytes(os.path.join(directory, FILENAME), json.dumps(document, indent=1).encode() + b"\n")
        lines = (f"{class_id}:{' '.join(name.splitlines())}\n" for class_id, name in enumerate(self.class_names))
        files.write_bytes(os.path.join(directory, LABELS_FILENAME), "".join(lines).encode(errors="replace"))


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
            keys = [*_STORED_KEYS, *document.keys() & _OPTIONAL_KEYS]
            return DatasetMetadata(**{key: document[key] for key in keys})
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
