"""Accounts for the tables and lists other than the one with the labels: each is used, or named as unused."""

import dataclasses
import os
import re
from collections.abc import Collection, Sequence

from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import Manifest
from densenet_slim.data.settings import DataSettings
from densenet_slim.data.sources.tables import column_roles, csv_splits, csv_table
from densenet_slim.data.sources.tables.csv_table import Table
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list
from densenet_slim.utils.text import normalize_cell, normalize_name

DOCUMENT_SUFFIXES = (*csv_table.TEXT_SUFFIXES, ".json", ".xlsx", ".xls", ".ods", ".mat", ".parquet")
_MAX_SEARCHED_CHARACTERS = 1 << 22


def join_columns(
    table: Table, path_column: str, siblings: Sequence[str], settings: DataSettings
) -> tuple[Table, dict[str, str]]:
    """Adds the group and the split column of the tables `siblings` that list the same images, where `table` has none.

    A manifest is not such a table.

    Returns:
        The table, and the file of each added column.

    Raises:
        UserError: If a table with such a column is unreadable, or two tables disagree.
    """
    own_names = set(map(normalize_name, table.columns))
    group_names = {name for tier in column_roles.GROUP_COLUMN_TIERS for name in tier}
    group_names = {normalize_name(settings.group_column)} if settings.group_column else group_names
    split_names = {normalize_name(settings.split_column)} if settings.split_column else set(csv_splits.SPLIT_COLUMNS)
    if settings.group_pattern or not settings.detects_groups or own_names & group_names:
        group_names = set()
    if settings.split_lists or table.row_files or own_names & split_names:
        split_names = set()
    key_names = [normalize_name(path_column), *column_roles.PATH_COLUMNS]
    columns, origins = dict[str, list[str]](), dict[str, str]()
    for path in siblings if table.has_header else ():
        header = csv_table.list_header_names(path)
        # A table that repeats other columns of `table` is an alternative to it, with splits of its own.
        is_alternative = not header.isdisjoint(own_names.difference(key_names))
        expected_names = group_names if is_alternative else group_names | split_names
        if header.isdisjoint(key_names) or header.isdisjoint(expected_names) or {"path", "split", "group"} <= header:
            continue
        other = csv_table.read_table(path, [key_names], lambda cell: False)
        by_name = {normalize_name(name): name for name in other.columns}
        key_column = next((by_name[name] for name in key_names if name in by_name), None)
        rows = _match_rows(table.columns[path_column], other.columns[key_column]) if key_column else []
        for key in sorted(by_name.keys() & expected_names) if any(row is not None for row in rows) else ():
            name = next((each for each in columns if normalize_name(each) == key), by_name[key])
            cells = ["" if row is None else other.columns[by_name[key]][row] for row in rows]
            if any(old and new and old != new for old, new in zip(columns.setdefault(name, cells), cells, strict=True)):
                raise UserError(f"{path} and {origins[name]} differ in {name!r}; put the right column in {table.path}")
            columns[name] = [old or new for old, new in zip(columns[name], cells, strict=True)]
            origins.setdefault(name, path)
    return dataclasses.replace(table, columns=table.columns | columns), origins


def _match_rows(cells: Sequence[str], other_cells: Sequence[str]) -> list[int | None]:
    """Returns the row of `other_cells` that names the same image as each of `cells`, with or without its extension."""
    rows = {decoding.remove_image_extension(normalize_cell(cell)): row for row, cell in enumerate(other_cells)}
    return [rows.get(decoding.remove_image_extension(normalize_cell(cell))) for cell in cells]


def describe_unused(documents: Collection[str], root: str) -> list[str]:
    """Returns the message that names `documents`, if there are any."""
    names = format_truncated_list(
        [os.path.relpath(path, root) for path in sorted(documents, key=lambda x: (x.count(os.sep), x))], 8
    )
    return [f"Not used: {names}"] if names else []


def check_unused(documents: Collection[str], used: Collection[str], manifest: Manifest) -> None:
    """Raises UserError if one of the unused `documents` lists images of `manifest`, and so may label or split them.

    A file is exempt if its rows are rows of the `used` files, or if it is one of those in another format.
    """
    used_stems = {os.path.splitext(path)[0] for path in used}
    paths = [path for path in sorted(documents) if path.lower().endswith((*csv_table.TEXT_SUFFIXES, ".json"))]
    if not (paths := [path for path in paths if os.path.splitext(path)[0] not in used_stems]):
        return
    stems = set(map(_get_stem, manifest.names)).difference(manifest.task.class_names)
    used_lines = {line for path in used for line in csv_table.read_text(path).splitlines()}
    match_counts = {}
    for path in paths:
        matches = set()
        for line in set(csv_table.read_start(path, _MAX_SEARCHED_CHARACTERS).splitlines()) - used_lines:
            first, *others = re.split(r"[,;\t|\"]", line)
            # A number that is not in the first column is more likely a class id or a coordinate.
            cells = [first, *first.split()[:1], *(cell for cell in others if not cell.strip().isdecimal())]
            matches |= stems.intersection(map(_get_stem, cells))
        if len(matches) > (len(manifest.task.class_names) if all(map(str.isdecimal, matches)) else 1):
            match_counts[path] = len(matches)
    if match_counts:
        raise UserError(
            f"{max(match_counts, key=match_counts.__getitem__)} lists these images, and would be ignored. If it has "
            "their labels, pass it as the source, or pass --label_columns if each split has such a table. If it is a "
            "split, pass --split_lists=train=FILE,test=FILE. To ignore it, pass --split_lists=none"
        )


def _get_stem(name: str) -> str:
    return decoding.remove_image_extension(name.strip().replace("\\", "/").rpartition("/")[2])
