"""Tables of images and labels, with optional columns for the split and the group."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence

from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import Manifest, build_file_manifest, parse_group
from densenet_slim.data.settings import DataSettings
from densenet_slim.data.sources import path_patterns
from densenet_slim.data.sources.tables import column_roles, csv_splits, csv_table, related_tables
from densenet_slim.data.sources.tables.csv_table import Table
from densenet_slim.data.sources.tables.image_locator import ImageLocator
from densenet_slim.tasks import label_parsing
from densenet_slim.utils import files
from densenet_slim.utils.errors import InapplicableSettingError, UserError
from densenet_slim.utils.progress import format_truncated_list
from densenet_slim.utils.text import normalize_name

_SAMPLE_SIZE = 20  # distinct cells by which a column is recognized as naming images


@dataclasses.dataclass(frozen=True, eq=False)
class ImageTable:
    """A table, and the path of each row's image."""

    table: Table
    path_column: str
    paths: list[str]
    root: str


def read_manifest(path: str, settings: DataSettings) -> Manifest:
    """Reads the table at `path`. Images are below --image_dir, or else below the table's directory.

    Raises UserError, naming the line, for an invalid row.
    """
    siblings = [each for each in csv_table.list_text_files(os.path.dirname(path)) if each != path]
    manifest, used = build_manifest(read_image_table(path, settings), settings, siblings)
    messages = related_tables.describe_unused(set(siblings).difference(used), os.path.dirname(path))
    return dataclasses.replace(manifest, messages=[*manifest.messages, *messages])


def read_image_table(path: str, settings: DataSettings, split: str | None = None) -> ImageTable:
    """Reads the table at `path` and finds its images. `split` is that of a table that has one split of a directory."""
    locator = ImageLocator(files.make_absolute(settings.image_dir or os.path.dirname(path)))
    table, column = read_table(path, settings, locator.has_image)
    table, paths = locator.resolve_column(table, column, split)
    return ImageTable(table, column, paths, locator.root)


def read_table(path: str, settings: DataSettings, has_image: Callable[[str], bool]) -> tuple[Table, str]:
    """Returns the table at `path` and its column of images. `has_image` tells whether a cell names an image."""
    if settings.path_column == "none":
        raise UserError("--path_column cannot be 'none': it names the column of image paths")
    known_names = [[settings.path_column or ""], column_roles.PATH_COLUMNS, label_parsing.LABEL_COLUMNS]
    table = csv_table.read_table(path, known_names[not settings.path_column :], has_image)
    column = table.find_column(settings.path_column, column_roles.PATH_COLUMNS, "path_column")
    return table, column or _detect_path_column(table, has_image)


def has_labels(image_table: ImageTable, reference: ImageTable, settings: DataSettings) -> bool:
    """Returns whether `image_table` has a value in one of the label columns of `reference`."""
    other_columns = reference.path_column, column_roles.find_group_column(reference.table, settings)
    candidates = [column for column in reference.table.columns if column not in other_columns]
    names = set(map(normalize_name, column_roles.find_label_columns(reference.table, candidates, settings)))
    return any(normalize_name(name) in names and any(cells) for name, cells in image_table.table.columns.items())


def join_tables(tables: Mapping[str, ImageTable], root: str) -> tuple[ImageTable, list[str]]:
    """Concatenates the table of each split, and returns the result and each row's split."""
    first = next(iter(tables.values()))
    names: dict[str, str] = {}
    for name in (name for part in tables.values() for name in part.table.columns):
        names.setdefault(normalize_name(name), name)
    columns: dict[str, list[str]] = {name: [] for name in names.values()}
    for part in tables.values():
        part_columns = {names[normalize_name(name)]: cells for name, cells in part.table.columns.items()}
        part_columns[first.path_column] = part.table.columns[part.path_column]
        # An export omits the one-hot column of a class that a split lacks.
        others = [cells for name, cells in part.table.columns.items() if name != part.path_column]
        filler = "0" if columns.keys() - part_columns.keys() and label_parsing.is_one_hot_text(others) else ""
        for name, cells in columns.items():
            cells += part_columns.get(name) or [filler] * len(part.paths)
    line_numbers = [line for part in tables.values() for line in part.table.line_numbers]
    row_files = [part.table.path for part in tables.values() for _ in part.paths]
    table = Table(first.table.path, columns, line_numbers, first.table.has_header, row_files)
    paths = [path for part in tables.values() for path in part.paths]
    return ImageTable(table, first.path_column, paths, root), [
        name for name, part in tables.items() for _ in part.paths
    ]


def build_manifest(
    image_table: ImageTable, settings: DataSettings, documents: Sequence[str] = (), splits: list[str] | None = None
) -> tuple[Manifest, list[str]]:
    """Parses the labels, splits and groups of a table.

    Args:
        image_table: The table.
        settings: The data settings.
        documents: Other files, which may have a column of groups or splits, or be split lists.
        splits: Each row's split, if the names of the tables state it.

    Returns:
        The manifest, and those `documents` that it used.
    """
    path_column, paths, root = image_table.path_column, image_table.paths, image_table.root
    texts = [path for path in documents if path.lower().endswith(csv_table.TEXT_SUFFIXES)]
    table, origins = related_tables.join_columns(image_table.table, path_column, texts, settings)
    split_columns = _find_split_columns(table, settings, has_splits=splits is not None)
    group_column = column_roles.find_group_column(table, settings)
    candidates = [name for name in image_table.table.columns if name not in (path_column, group_column, *split_columns)]
    if (is_manifest := column_roles.is_manifest(table)) and "label_pattern" in settings.inherited:
        raise InapplicableSettingError("label_pattern", f"{table.path} is a manifest, which has its own labels")
    if settings.label_pattern:
        columns = {"label": path_patterns.match_paths("label_pattern", settings.label_pattern, paths, root)}
    else:
        columns = {name: table.columns[name] for name in column_roles.find_label_columns(table, candidates, settings)}
    policies = settings.label_separator, settings.blank_labels, settings.uncertain_labels
    cells = label_parsing.LabelCells(table.path, columns, table.locate_row, (), *policies)
    splits = splits or ["train"] * len(paths)
    for column in split_columns:  # Each divides the rows that are still in train.
        rows, fold = [row for row, split in enumerate(splits) if split == "train"], settings.validation_fold
        parsed = csv_splits.parse_split_column(
            table.select_rows(rows), column, fold if column == split_columns[-1] else None
        )
        for row, split in zip(rows, parsed, strict=True):
            splits[row] = split
    splits, lists = csv_splits.apply_split_lists(paths, splits, texts, settings)
    groups = [parse_group(cell, is_manifest) for cell in table.columns[group_column]] if group_column else []
    _check_groups(table, groups, splits)
    manifest = build_file_manifest(paths, cells, splits, groups, root, settings)

    def describe_column(name: str, text: str = "") -> str:
        return (text or name) + (f" of {os.path.basename(origins[name])}" if name in origins else "")

    roles = {
        "paths": path_column,
        "labels": "--label_pattern" if settings.label_pattern else format_truncated_list(list(columns), 30),
        "split": ", ".join([*map(os.path.basename, lists), *map(describe_column, split_columns)]),
        "group": describe_column(group_column or ""),
        "ignored": format_truncated_list(
            [name for name in candidates if settings.label_pattern or name not in columns]
        ),
    }
    summary = "; ".join(f"{role}: {names}" for role, names in roles.items() if names)
    messages = [f"Columns{'' if table.has_header else ', numbered from 0'}: {summary}", *manifest.messages]
    origin = describe_column(group_column, f"the column {group_column!r}") if group_column else ""
    return dataclasses.replace(manifest, messages=messages, group_origin=origin), [*lists, *origins.values()]


def _detect_path_column(table: Table, has_image: Callable[[str], bool]) -> str:
    """Returns the column whose cells name images. File names outrank ids, and then more distinct cells do."""
    ranks = {}
    for column, cells in table.columns.items():
        distinct_cells = list(dict.fromkeys(cells))
        sample = distinct_cells[:: max(1, len(distinct_cells) // _SAMPLE_SIZE)]
        if normalize_name(column) not in label_parsing.LABEL_COLUMNS and any(map(has_image, sample)):
            ranks[column] = any(map(decoding.has_image_extension, sample)), len(distinct_cells)
    matches = [column for column, rank in ranks.items() if rank == max(ranks.values())]
    if len(matches) != 1:
        problem = f"{format_truncated_list(matches)} each name" if matches else "no column names"
        raise UserError(
            f"{table.path}: {problem} existing images; set --path_column or --image_dir. "
            f"Its columns are {table.format_columns()}"
        )
    return matches[0]


def _find_split_columns(table: Table, settings: DataSettings, has_splits: bool) -> list[str]:
    """Returns the column of split names or of fold numbers. With --validation_fold, it returns both."""
    is_detected = not has_splits and settings.split_lists in (None, ["none"])
    column = table.find_column(settings.split_column, (), "split_column")
    if not settings.split_column and (is_detected or settings.validation_fold is not None):
        named_column = table.find_column(None, csv_splits.SPLIT_COLUMNS, "split_column")
        is_named = named_column and settings.validation_fold is None
        column = (
            named_column
            if is_named
            else table.find_column(None, csv_splits.FOLD_COLUMNS, "split_column") or named_column
        )
    if settings.validation_fold is None:
        return [column] if column else []
    if not column:
        message = f"--validation_fold requires a column of fold numbers in {table.path}; set --split_column"
        raise InapplicableSettingError("validation_fold", message)
    named_column = table.find_column(None, csv_splits.SPLIT_COLUMNS if is_detected else (), "split_column")
    return list(dict.fromkeys([named_column or column, column]))


def _check_groups(table: Table, groups: list[str], splits: list[str]) -> None:
    first_rows: dict[str, int] = {}
    for row, group in enumerate(groups):
        if group and splits[row] and splits[first_row := first_rows.setdefault(group, row)] != splits[row]:
            raise UserError(
                f"{table.locate_row(row)}: group {group!r} is in {splits[row]} here and in {splits[first_row]} at "
                f"{table.locate_row(first_row)}; use one split, or pass --split_column=none or --group_column=none"
            )
