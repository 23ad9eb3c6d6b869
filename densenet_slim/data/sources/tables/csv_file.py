"""Tables of images and labels, with optional columns for the split and the group."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import Source, build_file_source
from densenet_slim.data.options import CsvOptions, SourceOptions
from densenet_slim.data.sources.tables import csv_groups, csv_labels, csv_splits, csv_table
from densenet_slim.data.sources.tables.csv_table import Table, normalize_name
from densenet_slim.data.sources.tables.image_locator import ImageLocator
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list

# Default column names, in the form of csv_table.normalize_name.
_PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile"),
    *("image", "img", "imagename", "imageindex", "imageid"),
)
_SAMPLE_SIZE = 20  # Distinct cells by which a column is recognized as naming images.


@dataclasses.dataclass(frozen=True, eq=False)
class ImageTable:
    """A table, and the path of each row's image."""

    table: Table
    path_column: str
    paths: list[str]
    root: str


def read_source(path: str, options: SourceOptions) -> Source:
    """Reads the table at `path`. Images are below --image_dir, or else below the table's directory.

    Raises UserError, naming the line, for an invalid row.
    """
    return build_source(read_image_table(path, create_locator(os.path.dirname(path), options), options.csv), options)


def create_locator(directory: str, options: SourceOptions) -> ImageLocator:
    """Returns the locator for the images of a table in `directory`."""
    return ImageLocator(files.make_absolute(options.csv.image_dir or directory), can_search=not options.version_1)


def read_image_table(path: str, locator: ImageLocator, options: CsvOptions, split: str | None = None) -> ImageTable:
    """Reads the table at `path` and finds its images. `split` is that of a table that has one split of a directory."""
    table, column = read_table(path, options, locator.has_image)
    return ImageTable(table, column, locator.resolve_column(table, column, split), locator.root)


def read_table(path: str, options: CsvOptions, has_image: Callable[[str], bool]) -> tuple[Table, str]:
    """Returns the table at `path` and its column of images. `has_image` tells whether a cell names an image."""
    if options.path_column == "none":
        raise UserError("--path_column cannot be 'none': it names the column of image paths")
    path_names = [options.path_column] if options.path_column else _PATH_COLUMNS
    table = csv_table.read_table(path, [path_names, csv_labels.LABEL_COLUMNS], has_image)
    column = table.find_column(options.path_column, _PATH_COLUMNS, "path_column")
    return table, column or _detect_path_column(table, has_image)


def has_labels(image_table: ImageTable, reference: ImageTable, options: SourceOptions) -> bool:
    """Returns whether `image_table` has a value in one of the label columns of `reference`."""
    candidates = _list_label_candidates(reference, options)
    names = set(map(normalize_name, csv_labels.choose_columns(reference.table, candidates, options.csv)))
    return any(normalize_name(name) in names and any(cells) for name, cells in image_table.table.columns.items())


def _list_label_candidates(
    image_table: ImageTable, options: SourceOptions, split_column: str | None = None
) -> list[str]:
    used_columns = image_table.path_column, split_column, csv_groups.find_group_column(image_table.table, options)
    return [column for column in image_table.table.columns if column not in used_columns]


def join_tables(tables: Mapping[str, ImageTable], root: str) -> tuple[ImageTable, list[str]]:
    """Concatenates the table of each split, and returns the result and each row's split."""
    first = next(iter(tables.values()))
    names: dict[str, str] = {}
    for name in (name for part in tables.values() for name in part.table.columns):
        names.setdefault(normalize_name(name), name)
    columns: dict[str, list[str]] = {name: [] for name in names.values()}
    for part in tables.values():
        own_columns = {names[normalize_name(name)]: cells for name, cells in part.table.columns.items()}
        own_columns[first.path_column] = part.table.columns[part.path_column]
        # An export omits the one-hot column of a class that a split lacks.
        others = [cells for name, cells in part.table.columns.items() if name != part.path_column]
        filler = "0" if columns.keys() - own_columns.keys() and csv_labels.is_one_hot_text(others) else ""
        for name, cells in columns.items():
            cells += own_columns.get(name) or [filler] * len(part.paths)
    line_numbers = [line for part in tables.values() for line in part.table.line_numbers]
    row_files = [part.table.path for part in tables.values() for _ in part.paths]
    table = Table(first.table.path, columns, line_numbers, first.table.has_header, row_files)
    paths = [path for part in tables.values() for path in part.paths]
    return ImageTable(table, first.path_column, paths, root), [
        name for name, part in tables.items() for _ in part.paths
    ]


def build_source(image_table: ImageTable, options: SourceOptions, splits: list[str] | None = None) -> Source:
    """Parses the labels, splits and groups of a table. `splits` has each row's split, if the file names state it."""
    table, path_column, paths = image_table.table, image_table.path_column, image_table.paths
    split_column = _find_split_column(table, options, has_splits=splits is not None)
    group_column = csv_groups.find_group_column(table, options)
    other_columns = _list_label_candidates(image_table, options, split_column)
    labels = csv_labels.read_labels(table, other_columns, options)
    splits, split_origin = _assign_splits(image_table, split_column, splits, options)
    groups, group_origin = csv_groups.read_groups(table, path_column, options)
    csv_groups.check_groups(table, groups, splits)

    ignored = format_truncated_list([column for column in other_columns if column not in labels.columns])
    roles = {"paths": path_column, "labels": format_truncated_list(labels.columns, 30), "split": split_origin}
    roles |= {"group": group_column or "", "ignored": ignored}
    summary = "; ".join(f"{role}: {names}" for role, names in roles.items() if names)
    messages = [f"Columns{'' if table.has_header else ', numbered from 0'}: {summary}", *labels.messages]
    rows = _select_rows(table, paths, splits, labels.values, messages)
    paths = [paths[row] for row in rows]
    source = build_file_source(
        labels.class_names, paths, labels.values[rows], [splits[r] for r in rows], image_table.root
    )
    return dataclasses.replace(
        source,
        groups=[groups[row] for row in rows] if groups else None,
        group_origin=group_origin,
        messages=messages,
        root=_find_common_root(paths, image_table.root),
        ambiguities=labels.ambiguities,
    )


def _detect_path_column(table: Table, has_image: Callable[[str], bool]) -> str:
    """Returns the column whose cells name images. File names outrank ids, and then more distinct cells do."""
    ranks = {}
    for column, cells in table.columns.items():
        distinct_cells = list(dict.fromkeys(cells))
        sample = distinct_cells[:: max(1, len(distinct_cells) // _SAMPLE_SIZE)]
        if normalize_name(column) not in csv_labels.LABEL_COLUMNS and any(map(has_image, sample)):
            ranks[column] = any(map(decoding.has_image_extension, sample)), len(distinct_cells)
    matches = [column for column, rank in ranks.items() if rank == max(ranks.values())]
    if len(matches) != 1:
        problem = f"{format_truncated_list(matches)} each name" if matches else "no column names"
        raise UserError(
            f"{table.path}: {problem} existing images; set --path_column or --image_dir. "
            f"Its columns are {table.format_columns()}"
        )
    return matches[0]


def _find_split_column(table: Table, options: SourceOptions, has_splits: bool) -> str | None:
    csv = options.csv
    if csv.split_column or csv.validation_fold is None:
        if not csv.split_column and (has_splits or csv.split_lists not in (None, ["none"])):
            return None
        column = table.find_column(csv.split_column, csv_splits.SPLIT_COLUMNS, "split_column")
        if column or csv.split_column or options.version_1:
            return column
    column = table.find_column(None, csv_splits.FOLD_COLUMNS, "split_column")
    return column or table.find_column(None, csv_splits.SPLIT_COLUMNS, "split_column")


def _assign_splits(
    image_table: ImageTable, column: str | None, file_splits: list[str] | None, options: SourceOptions
) -> tuple[list[str], str]:
    """Returns the split of each row, and the names of the column or files that it comes from."""
    table, csv, splits, origins = image_table.table, options.csv, file_splits, []
    if csv.validation_fold is not None and not column:
        raise UserError(f"--validation_fold requires a column of fold numbers in {table.path}; set --split_column")
    if csv.split_lists != ["none"] and (
        csv.split_lists or not (splits or column or csv.split_column or options.version_1)
    ):
        paths = [path.removeprefix(os.path.join(image_table.root, "")) for path in image_table.paths]
        if listed := csv_splits.read_split_lists(table, table.columns[image_table.path_column], paths, csv.split_lists):
            splits, origins = listed[0], [os.path.basename(path) for path in listed[1]]
    if csv.validation_fold is not None and not splits:
        named_column = table.find_column(None, csv_splits.SPLIT_COLUMNS, "split_column")
        if named_column not in (None, column):
            splits, origins = csv_splits.parse_split_column(table, str(named_column), None), [str(named_column)]
    splits = splits or ["train"] * len(image_table.paths)
    if column:  # It divides the rows that are not yet held out.
        rows = [row for row, split in enumerate(splits) if split == "train"]
        parsed = csv_splits.parse_split_column(table.select_rows(rows), column, csv.validation_fold)
        for row, split in zip(rows, parsed, strict=True):
            splits[row] = split
        origins.append(column)
    return splits, ", ".join(origins)


def _find_common_root(paths: list[str], root: str) -> str:
    """Returns `root` if it contains all `paths`, and otherwise their innermost common directory."""
    prefix = os.path.join(root, "")
    return root if all(path.startswith(prefix) for path in paths) else os.path.dirname(os.path.commonprefix(paths))


def _select_rows(
    table: Table, paths: Sequence[str], splits: list[str], labels: np.ndarray, messages: list[str]
) -> list[int]:
    """Returns the labeled, distinct rows sorted by path, and appends a report of the others to `messages`."""
    row_by_key: dict[tuple[str, str], int] = {}
    excluded_lines: dict[str, list[str]] = {"have no label": [], "repeat an earlier row": [], "no split list names": []}
    for row, key in enumerate(zip(paths, splits, strict=True)):
        if splits[row] == csv_splits.UNLISTED:
            excluded_lines["no split list names"].append(str(table.line_numbers[row]))
        elif labels.ndim == 1 and labels[row] == csv_labels.UNLABELED:
            excluded_lines["have no label"].append(str(table.line_numbers[row]))
        elif (first_row := row_by_key.setdefault(key, row)) != row:
            if not np.array_equal(labels[first_row], labels[row]):
                raise UserError(
                    f"{table.locate_row(row)}: {paths[row]} has another label on line {table.line_numbers[first_row]}; "
                    "give each image one row, with several labels written as a|b"
                )
            excluded_lines["repeat an earlier row"].append(str(table.line_numbers[row]))
    for reason, lines in excluded_lines.items():
        if lines:
            messages.append(f"Excluded {len(lines):,} rows that {reason}: line {format_truncated_list(lines)}")
    return [row_by_key[key] for key in sorted(row_by_key)]
