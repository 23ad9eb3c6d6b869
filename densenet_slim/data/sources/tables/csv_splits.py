"""The split of each row of a table: from a column of names or fold numbers, or from list files."""

import os
import re
from collections.abc import Sequence

from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import UNLISTED
from densenet_slim.data.settings import DataSettings
from densenet_slim.data.sources import split_names
from densenet_slim.data.sources.split_names import SPLIT_ALIASES
from densenet_slim.data.sources.tables import csv_table
from densenet_slim.data.sources.tables.csv_table import Table
from densenet_slim.data.sources.tables.image_locator import SuffixIndex
from densenet_slim.utils import files
from densenet_slim.utils.errors import InapplicableSettingError, UserError
from densenet_slim.utils.progress import format_truncated_list
from densenet_slim.utils.text import normalize_cell

SPLIT_COLUMNS = ("split", "set", "subset", "partition")
FOLD_COLUMNS = ("fold", "folds", "kfold", "foldid", "cvfold")
_ADVICE = "choose the lists with --split_lists=train=FILE,test=FILE, or pass --split_lists=none"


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
        raise InapplicableSettingError(
            "validation_fold", f"--validation_fold requires a column of fold numbers, but {column!r} has split names"
        )
    return [SPLIT_ALIASES[cell] for cell in cells]


def apply_split_lists(
    paths: Sequence[str], splits: list[str], documents: Sequence[str], settings: DataSettings
) -> tuple[list[str], list[str]]:
    """Assigns images to splits by --split_lists, or else by those `documents` that are lists named like a split.

    Args:
        paths: Each row's image. A line of a list is the end of a path, with or without the extension.
        splits: Each row's split so far. Lists that were detected must agree with any but train.
        documents: The files that could be lists.
        settings: The data settings.

    Returns:
        Each row's split, which is UNLISTED for a row that a train list omits, and the lists that were used.

    Raises:
        UserError: If --split_lists is invalid, a list names no image, or an image would be in two splits.
    """
    is_given, index, listed = bool(settings.split_lists), SuffixIndex(list(dict.fromkeys(paths))), dict[str, str]()
    has_own_splits, used = set(splits) != {"train"}, {}
    for list_path, split in (_parse_flag(settings.split_lists or []) if is_given else find_lists(documents)).items():
        entries = filter(None, (line.strip().strip(',;"') for line in csv_table.read_text(list_path).splitlines()))
        matches = [path for entry in entries for path in index.find_longest(decoding.remove_image_extension(entry))]
        if not matches and (is_given or not os.path.getsize(list_path)):
            raise UserError(f"no line of {list_path} names one of the images; correct it, or set --split_lists")
        for path in matches:
            used[list_path] = split
            if listed.setdefault(path, split) != split:
                raise UserError(f"{list_path} lists {path}, which is also in the {listed[path]} list; {_ADVICE}")
    if not used:
        return splits, []
    if has_own_splits and not is_given:
        for path, split in zip(paths, splits, strict=True):
            if listed.get(path, split) not in (split, "train" if split == "validation" else split):
                raise UserError(
                    f"{path} is in {split}, but also in the {listed[path]} list of {', '.join(used)}; {_ADVICE}"
                )
        return splits, list(used)
    if not is_given and set(used.values()) == {"train"} and len(listed) < len(set(paths)):
        raise UserError(f"{', '.join(used)} lists only some images, and no list has the others; {_ADVICE}")
    default, keeps_folds = (
        UNLISTED if "train" in used.values() else "train",
        settings.split_column or settings.validation_fold is not None,
    )
    pairs = zip((listed.get(path, default) for path in paths), splits, strict=True)
    return [own if split == "train" and keeps_folds else split for split, own in pairs], list(used)


def _parse_flag(values: list[str]) -> dict[str, str]:
    lists = {}
    for split, _, path in (value.partition("=") for value in values if values != ["none"]):
        if split.lower() not in SPLIT_ALIASES or not os.path.isfile(files.make_absolute(path)):
            raise UserError(
                f"--split_lists: '{split}={path}' must be train, validation or test, '=' and an existing file"
            )
        lists[files.make_absolute(path)] = SPLIT_ALIASES[split.lower()]
    return lists


def find_lists(documents: Sequence[str]) -> dict[str, str]:
    """Maps those `documents` that have one column and are named like a split to that split."""
    texts = (path for path in documents if path.lower().endswith(csv_table.TEXT_SUFFIXES))
    splits = {path: split_names.find_split(os.path.basename(path)) for path in texts}
    return {path: split for path, split in splits.items() if split and not csv_table.has_several_columns(path)}
