"""Selects the columns of a table that hold its labels and its groups."""

import re
import shlex

from densenet_slim.data.settings import DataSettings
from densenet_slim.data.sources import split_names
from densenet_slim.data.sources.tables.csv_table import Table
from densenet_slim.tasks import label_parsing
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list
from densenet_slim.utils.text import normalize_name

# Column names are in the form of `normalize_name`.
PATH_COLUMNS = (
    *("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile"),
    *("image", "img", "imagename", "imageindex", "imageid"),
)
GROUP_COLUMN_TIERS = (  # from the largest unit to the smallest
    ("group", "groupid", "patient", "patientid", "subject", "subjectid"),
    ("participant", "participantid", "personid", "patientnumber", "patientno"),
    ("caseid",),
    ("lesionid",),
    ("studyid", "studyuid", "studyinstanceuid", "examid"),
    ("slide", "slideid", "slidename", "wsi", "wsiid"),
)
_FALLBACK_LABEL_COLUMNS = ("dx", "breed", "grade")  # if no other column is a label
_NUMBER = re.compile(r"[-+\d.,eE]*")


def find_group_column(table: Table, settings: DataSettings) -> str | None:
    """Returns the column of groups, or None. Raises UserError if it is ambiguous."""
    if settings.group_pattern not in (None, "none"):
        return None
    label_names = set(map(normalize_name, settings.label_columns or ()))
    for tier in GROUP_COLUMN_TIERS:
        if column := table.find_column(
            settings.group_column, [x for x in tier if x not in label_names], "group_column"
        ):
            return column
    return None


def find_label_columns(table: Table, candidates: list[str], settings: DataSettings) -> list[str]:
    """Returns --label_columns, or else the labels among `candidates`. Raises UserError unless the table proves them."""
    if settings.label_columns:
        return list(dict.fromkeys(table.get_column(name, "label_columns") for name in settings.label_columns))
    if settings.label_mode and candidates and is_manifest(table):
        return candidates
    indicators = [column for column in candidates if label_parsing.is_indicator_column(table.columns[column])]
    if not table.has_header and indicators != candidates:
        # After a class name, further columns are numbers such as a bounding box.
        texts = [column for column in candidates if not all(map(_NUMBER.fullmatch, set(table.columns[column])))]
        if len(candidates) == 1 or (texts == candidates[:1] and not set(candidates[1:]) <= set(indicators)):
            return candidates[:1]
        raise UserError(
            f"{table.path} has no header; pass the numbers of its label columns, from 0, as --label_columns"
        )
    named_column = table.find_column(None, label_parsing.LABEL_COLUMNS, "label_columns")
    if named_column and not (named_column in indicators and len(indicators) > 1):
        return [named_column]
    if len(indicators) > 1:
        if not named_column and _are_labels(table, indicators, candidates, settings):
            return label_parsing.sort_names(indicators)
        flag = shlex.quote(f"--label_columns={','.join(label_parsing.sort_names(indicators))}")
        others = format_truncated_list([repr(column) for column in candidates if column not in indicators], 30)
        raise UserError(
            f"{table.path} does not show which columns are labels; pass {flag} if all its yes/no columns are, or name "
            f"others with --label_columns{f', of {others}' if others else ''}"
        )
    if len(candidates) == 1:
        return candidates
    if fallback_column := table.find_column(None, _FALLBACK_LABEL_COLUMNS, "label_columns"):
        return [fallback_column]
    raise UserError(f"{table.path}: name the labels with --label_columns; its columns are {table.format_columns()}")


def _are_labels(table: Table, indicators: list[str], candidates: list[str], settings: DataSettings) -> bool:
    """They are if they are one-hot, if no other column could be, or if a flag describes their cells."""
    if label_parsing.is_one_hot_text([table.columns[column] for column in indicators]):
        return True
    is_contiguous = candidates.index(indicators[-1]) - candidates.index(indicators[0]) < len(indicators)
    is_described = is_contiguous and bool(settings.blank_labels or settings.uncertain_labels)
    return (indicators == candidates or is_described) and not any(map(split_names.find_split, indicators))


def is_manifest(table: Table) -> bool:
    """Returns whether the table has the columns of --manifest_file, between which all are labels."""
    names = list(map(normalize_name, table.columns))
    return names[0] == "path" and names[-2:] == ["split", "group"]
