"""Finds the tables that label the images of a directory: one for all of them, or one for each split."""

import dataclasses
import os
import re

from densenet_slim.data import catalog
from densenet_slim.data.manifest import Source
from densenet_slim.data.options import SourceOptions
from densenet_slim.data.sources import split_names
from densenet_slim.data.sources.tables import csv_file, csv_table
from densenet_slim.data.sources.tables.csv_file import ImageTable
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


def read_source(root: str, tables: dict[str, str | None], options: SourceOptions) -> Source:
    """Reads the result of `list_tables`. Raises UserError if several tables could label the same images."""
    splits = {split for split in tables.values() if split}
    if len(splits) < 2:
        path = _select_table(root, list(tables))
        return _add_message(csv_file.read_source(path, options), f"Labels are from {os.path.relpath(path, root)}")
    parts = {
        split: read_split_table(root, tables, split, options) for split in sorted(splits, key=catalog.SPLITS.index)
    }
    if "test" in parts and not csv_file.has_labels(parts["test"], next(iter(parts.values())), options):
        del parts["test"]
    table, row_splits = csv_file.join_tables(parts, csv_file.create_locator(root, options).root)
    source = csv_file.build_source(table, options, row_splits)
    names = ", ".join(os.path.relpath(part.table.path, root) for part in parts.values())
    return _add_message(source, f"Labels and splits are from {names}")


def read_split_table(root: str, tables: dict[str, str | None], split: str, options: SourceOptions) -> ImageTable:
    """Reads the one table of `split` among `tables`. Raises UserError if there are several."""
    path = _select_table(root, [path for path in tables if tables[path] == split])
    return csv_file.read_image_table(path, csv_file.create_locator(os.path.dirname(path), options), options.csv, split)


def _select_table(root: str, paths: list[str]) -> str:
    if len(paths) > 1:
        names = format_truncated_list([os.path.relpath(path, root) for path in paths])
        raise UserError(f"{root}: each of {names} could contain the labels; pass one as --source or --dataset_dir")
    return paths[0]


def _add_message(source: Source, message: str) -> Source:
    return dataclasses.replace(source, messages=[message, *source.messages])
