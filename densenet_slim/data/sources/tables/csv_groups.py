"""The group of each row of a table: from one of its columns, or from a table of metadata beside it."""

import contextlib
import os

from densenet_slim.data.options import SourceOptions
from densenet_slim.data.sources.tables import csv_labels, csv_table
from densenet_slim.data.sources.tables.csv_table import Table, normalize_cell, normalize_name
from densenet_slim.utils.errors import UserError

# From the largest unit to the smallest. The first tier with a match is used, and format version 1 has only tier 0.
_COLUMN_TIERS = (
    ("group", "groupid", "patient", "patientid", "subject", "subjectid"),
    ("participant", "participantid", "personid", "patientnumber", "patientno"),
    ("caseid",),
    ("lesionid",),
    ("studyid", "studyuid", "studyinstanceuid", "examid"),
    ("slide", "slideid", "slidename", "wsi", "wsiid"),
)


def find_group_column(table: Table, options: SourceOptions) -> str | None:
    """Returns the column of groups, or None. Raises UserError if it is ambiguous."""
    flag_value = options.csv.group_column
    if options.layout.group_pattern not in (None, "none"):
        if flag_value not in (None, "none"):
            raise UserError("--group_column and --group_pattern each define the groups; pass one of them")
        return None
    label_names = set(map(normalize_name, options.csv.label_columns or ()))
    for tier_index, tier in enumerate(_COLUMN_TIERS[: 1 if options.version_1 else None]):
        names = [name for name in tier if not tier_index or name not in label_names]
        if column := table.find_column(flag_value, names, "group_column"):
            return column
    return None


def read_groups(table: Table, path_column: str, options: SourceOptions) -> tuple[list[str], str]:
    """Returns each row's group, or '' for none, and a description of their origin. Both are empty without groups."""
    if column := find_group_column(table, options):
        return _parse_groups(table.columns[column], options), f"the column {column!r}"
    if options.version_1 or options.csv.group_column or options.layout.group_pattern or not table.has_header:
        return [], ""
    for path in csv_table.list_text_files(os.path.dirname(table.path)):
        if "metadata" in normalize_name(os.path.basename(path)) and path != table.path:
            with contextlib.suppress(UserError):  # The file is not a table of these images.
                other = csv_table.read_table(path, [[path_column]], lambda cell: False)
                if column := find_group_column(other, options):
                    cells = other.columns[other.get_column(path_column, "path_column")]
                    group_by_cell = dict(zip(cells, _parse_groups(other.columns[column], options), strict=True))
                    if any(groups := [group_by_cell.get(cell, "") for cell in table.columns[path_column]]):
                        return groups, f"the column {column!r} of {os.path.basename(path)}"
    return [], ""


def check_groups(table: Table, groups: list[str], splits: list[str]) -> None:
    """Raises UserError if a group has rows in two splits. A row whose split is '' is ignored."""
    first_rows: dict[str, int] = {}
    for row, group in enumerate(groups):
        if group and splits[row] and splits[first_row := first_rows.setdefault(group, row)] != splits[row]:
            raise UserError(
                f"{table.locate_row(row)}: group {group!r} is in {splits[row]} here and in {splits[first_row]} at "
                f"{table.locate_row(first_row)}; use one split, or pass --split_column=none or --group_column=none"
            )


def _parse_groups(cells: list[str], options: SourceOptions) -> list[str]:
    groups = map(normalize_cell, cells)
    return [group if options.version_1 or group.lower() not in csv_labels.BLANK else "" for group in groups]
