"""The split of each row of a table: from a column of names or fold numbers, or from list files."""

import os
import re
from collections.abc import Sequence

from densenet_slim.data.images import decoding
from densenet_slim.data.sources import split_names
from densenet_slim.data.sources.split_names import SPLIT_ALIASES
from densenet_slim.data.sources.tables import csv_table
from densenet_slim.data.sources.tables.csv_table import Table, normalize_cell
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list

SPLIT_COLUMNS = ("split", "set", "subset", "partition")
FOLD_COLUMNS = ("fold", "folds", "kfold", "foldid", "cvfold")
UNLISTED = ""  # The split of a row that no list file names.


def parse_split_column(table: Table, column: str, validation_fold: int | None) -> list[str]:
    """Returns the split of each row. In a column of fold numbers, `validation_fold` is validation and the rest train.

    Raises UserError for an invalid cell, or if `validation_fold` does not suit the column.
    """
    cells = [normalize_cell(cell).lower() for cell in table.columns[column]]
    if all(re.fullmatch(r"-?\d{1,9}", cell) for cell in set(cells)):
        folds = sorted(set(map(int, cells)))
        if validation_fold not in folds:
            raise UserError(
                f"{table.path}: {column!r} has the fold numbers {format_truncated_list(list(map(str, folds)), 10)}; "
                "pass one as --validation_fold, or pass --split_column=none to ignore them"
            )
        return ["validation" if int(cell) == validation_fold else "train" for cell in cells]
    for row, cell in enumerate(cells):
        if cell not in SPLIT_ALIASES:
            raise UserError(
                f"{table.locate_row(row)}: {column!r} is {table.columns[column][row]!r}, not train, validation or "
                "test; correct it, or pass --split_column=none"
            )
    if validation_fold is not None:
        raise UserError(f"--validation_fold requires a column of fold numbers, but {column!r} has split names")
    return [SPLIT_ALIASES[cell] for cell in cells]


def read_split_lists(
    table: Table, cells: Sequence[str], paths: Sequence[str], flag_values: list[str] | None
) -> tuple[list[str], list[str]] | None:
    """Assigns rows to splits by files that list one image per line.

    Args:
        table: The table. Without `flag_values`, the lists are the files beside it whose names state a split.
        cells: Each row's cell in the path column.
        paths: Each row's path, relative to the image directory.
        flag_values: --split_lists, as SPLIT=FILE items.

    Returns:
        Each row's split or UNLISTED, and the files. None if there are no lists for two splits beside the table.

    Raises:
        UserError: `flag_values` is invalid, a list names no row, or a row is in lists of two splits.
    """
    candidates = _parse_flag(flag_values) if flag_values else _find_lists(table.path)
    if not candidates:
        return None
    rows_by_name: dict[str, set[int]] = {}
    for row, (cell, path) in enumerate(zip(cells, paths, strict=True)):
        for name in map(_normalize_entry, (cell, path, os.path.basename(path))):
            rows_by_name.setdefault(name, set()).add(row)
    lists = {}
    for path, split in candidates.items():
        entries = {_normalize_entry(line.strip().strip(',;"')) for line in csv_table.read_text(path).splitlines()}
        if rows := set().union(*(rows_by_name.get(entry, ()) for entry in entries)):
            lists[path] = split, rows
        elif flag_values or not any(entries):
            raise UserError(f"no line of {path} names an image of {table.path}; correct it, or set --split_lists")
    splits_with_lists = {split for split, _ in lists.values()}
    if not flag_values and len(splits_with_lists) < 2:
        return None
    splits = [UNLISTED] * len(cells)
    for path, (split, rows) in lists.items():
        for row in sorted(rows):
            if splits[row] not in (UNLISTED, split):
                raise UserError(
                    f"{path} lists {cells[row]!r}, which is also in the {splits[row]} list; choose the lists with "
                    "--split_lists=train=FILE,test=FILE, or pass --split_lists=none"
                )
            splits[row] = split
    return [split or (UNLISTED if "train" in splits_with_lists else "train") for split in splits], list(lists)


def _normalize_entry(name: str) -> str:
    return decoding.remove_image_extension(normalize_cell(name).replace("\\", "/").removeprefix("./"))


def _parse_flag(values: list[str]) -> dict[str, str]:
    lists = {}
    for value in values:
        split, _, path = value.partition("=")
        if split.lower() not in SPLIT_ALIASES or not os.path.isfile(files.make_absolute(path)):
            raise UserError(
                f"--split_lists: {value!r} must be train, validation or test, then '=' and an existing file"
            )
        lists[files.make_absolute(path)] = SPLIT_ALIASES[split.lower()]
    return lists


def _find_lists(table_path: str) -> dict[str, str]:
    directory = os.path.dirname(table_path)
    splits = {path: split_names.find_split(os.path.basename(path)) for path in csv_table.list_text_files(directory)}
    lists = {path: split for path, split in splits.items() if split and path != table_path}
    lists = {path: split for path, split in lists.items() if not csv_table.has_several_columns(path)}
    return lists if len(set(lists.values())) > 1 else {}
