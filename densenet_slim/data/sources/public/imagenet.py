"""ILSVRC 2012, as the two tar files or extracted, with slim's labels: 1 to 1000 by sorted WordNet id."""

import array
import os
import re
import tarfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from densenet_slim import tasks
from densenet_slim.data import catalog
from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import Manifest
from densenet_slim.utils import files, progress
from densenet_slim.utils.errors import UserError

_SPLIT_ENTRY_NAMES = {
    "train": ("ILSVRC2012_img_train.tar", "train", "ILSVRC2012_img_train"),
    "validation": ("ILSVRC2012_img_val.tar", "val", "validation", "ILSVRC2012_img_val"),
}
_WORDNET_ID = re.compile(r"(?:^|/)(n\d{8})(?=[_/.])")
_VALIDATION_NUMBER = re.compile(r"ILSVRC2012_val_(\d{8})")
_UNARCHIVED = -1

# An image's name, the file that contains it, and its byte offset and length in that file.
_Entry = tuple[str, str, int, int]


def read_manifest(path: str) -> Manifest:
    """Lists the images under `path` without extracting archives. Raises UserError for an image without a class."""
    class_names = catalog.KNOWN_DATASETS["imagenet"].get_class_names()
    ids, validation_ids = (
        {name: index for index, name in enumerate(class_names)},
        catalog.read_imagenet_list("validation_labels.txt"),
    )
    names, containers, splits = [], [], []
    labels, spans = array.array("q"), array.array("q")
    for split, split_path in _find_split_paths(path).items():
        for name, container, start, length in _list_entries(split_path):
            wordnet_id = _parse_wordnet_id(name.removeprefix(split_path), validation_ids)
            if wordnet_id not in ids:
                raise UserError(f"{name}: its path has no ImageNet class (such as n01440764) or validation number")
            names.append(name)
            containers.append(container)
            splits.append(split)
            labels.append(ids[wordnet_id])
            spans.extend((start, length))
    if not names:
        expected = "; ".join(" or ".join(entry_names[:2]) for entry_names in _SPLIT_ENTRY_NAMES.values())
        raise UserError(f"{path} contains no ImageNet images; expected {expected}")

    def read_row(row: int) -> str | bytes:
        start, length = spans[2 * row : 2 * row + 2]
        if length == _UNARCHIVED:
            return containers[row]
        with open(containers[row], "rb") as file:
            file.seek(start)
            return file.read(min(length, decoding.MAX_FILE_BYTES))

    file_paths = list(dict.fromkeys(containers))
    file_status = files.stat_files(file_paths)
    source_digest = files.compute_listing_digest(file_paths, path, file_status)
    root = os.path.dirname(path) if path in _find_split_paths(path).values() else path
    return Manifest(
        tasks.create_task(class_names),
        names,
        np.array(labels, np.int64),
        splits,
        read_row,
        digest=source_digest,
        root=root,
        file_status=file_status,
    )


def _find_split_paths(path: str) -> dict[str, str]:
    """Returns the archive or directory of each split that is present. `path` may itself be one."""
    split_paths = {}
    for split, entry_names in _SPLIT_ENTRY_NAMES.items():
        candidates = [os.path.join(path, entry) for entry in entry_names]
        candidates += [path] if os.path.basename(path) in entry_names else []
        if entry := next(filter(os.path.exists, candidates), None):
            split_paths[split] = entry
    return split_paths


def _parse_wordnet_id(name: str, validation_ids: list[str]) -> str:
    if id_match := _WORDNET_ID.search(name):
        return id_match[1]
    number = int(match[1]) if (match := _VALIDATION_NUMBER.search(name)) else 0
    return validation_ids[number - 1] if 0 < number <= len(validation_ids) else ""


def _list_entries(split_path: str) -> Iterator[_Entry]:
    archives = [split_path]
    if os.path.isdir(split_path):
        image_paths = decoding.find_images([split_path])
        yield from ((path, path, 0, _UNARCHIVED) for path in image_paths)
        archives = [] if image_paths else files.list_matching_files(split_path, "*.tar")
    for path in archives:
        try:
            with open(path, "rb") as file:
                yield from _list_archive_members(file, path, path, 0, nested=True)
        except tarfile.TarError as error:
            raise UserError(f"{path} is not a valid, uncompressed tar archive ({error})") from None


def _list_archive_members(file: IO[bytes], name: str, container: str, start: int, nested: bool) -> Iterator[_Entry]:
    """Yields the images of the archive at offset `start` in `container` and, if `nested`, of archives inside it."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members = sorted((member for member in archive if member.isfile()), key=lambda member: member.name)
        for member in progress.show_progress(members, len(members), "Listing images", "file") if nested else members:
            path, offset = f"{name}/{member.name.removeprefix('./')}", start + member.offset_data
            if nested and member.name.endswith(".tar") and (inner := archive.extractfile(member)):
                yield from _list_archive_members(inner, path, container, offset, nested=False)
            elif member.name.lower().endswith((".jpeg", ".jpg")) and not os.path.basename(path).startswith("."):
                yield path, container, offset, member.size
