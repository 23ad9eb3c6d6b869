"""Finds the tables that label the images of a directory: one for all of them, or one for each split."""

import dataclasses
import os
import re
from collections.abc import Sequence

from densenet_slim.data import catalog
from densenet_slim.data.manifest import Manifest
from densenet_slim.data.settings import DataSettings
from densenet_slim.data.sources import split_names
from densenet_slim.data.sources.tables import csv_file, csv_table
from densenet_slim.data.sources.tables.csv_file import ImageTable
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list

# Such files contain placeholder labels, or none.
_IGNORED_FILENAME = re.compile(r"submission|readme|license|attribution", re.I)


def list_tables(root: str) -> dict[str, str | None]:
    """Maps each possible table in `root` or in its split directories to the split that its path states, or None.

    A file of one column, such as a list of ids, is not a table. An empty file of a split is one, so that it is
    reported.
    """
    tables = {path: split_names.find_split(os.path.basename(path)) for path in csv_table.list_text_files(root)}
    for name in sorted(os.listdir(root)):
        if (split := split_names.parse_split_directory(name)) and os.path.isdir(os.path.join(root, name)):
            tables |= dict.fromkeys(csv_table.list_text_files(os.path.join(root, name)), split)
    return {
        path: split
        for path, split in tables.items()
        if not _IGNORED_FILENAME.search(os.path.basename(path))
        and (csv_table.has_several_columns(path) or (split and not os.path.getsize(path)))
    }


def read_manifest(
    root: str, tables: dict[str, str | None], settings: DataSettings, documents: Sequence[str]
) -> tuple[Manifest, list[str]]:
    """Reads the result of `list_tables`, and returns the manifest and the files among `documents` that it used.

    Raises:
        UserError: If several tables could label the same images.
    """
    splits = sorted({split for split in tables.values() if split}, key=catalog.SPLITS.index)
    if len(splits) < 2:
        table, row_splits = csv_file.read_image_table(_select_table(root, list(tables)), settings), None
        paths = [table.table.path]
    else:
        parts = {split: read_split_table(root, tables, split, settings) for split in splits}
        is_labeled = settings.label_pattern or "test" not in parts
        if not (is_labeled or csv_file.has_labels(parts["test"], parts[splits[0]], settings)):
            del parts["test"]
        table, row_splits = csv_file.join_tables(parts, files.make_absolute(settings.image_dir or root))
        paths = [part.table.path for part in parts.values()]
    manifest, used = csv_file.build_manifest(table, settings, [x for x in documents if x not in paths], row_splits)
    message = (
        f"Labels{' and splits' * bool(row_splits)} are from {', '.join(os.path.relpath(path, root) for path in paths)}"
    )
    return dataclasses.replace(manifest, messages=[message, *manifest.messages]), paths + used


def read_split_table(root: str, tables: dict[str, str | None], split: str, settings: DataSettings) -> ImageTable:
    """Reads the one table of `split` among `tables`. Raises UserError if there are several."""
    return csv_file.read_image_table(
        _select_table(root, [path for path in tables if tables[path] == split]), settings, split
    )


def _select_table(root: str, paths: list[str]) -> str:
    if len(paths) > 1:
        names = format_truncated_list([os.path.relpath(path, root) for path in paths])
        raise UserError(f"{root}: each of {names} could contain the labels; pass one as --source or --dataset_dir")
    return paths[0]
