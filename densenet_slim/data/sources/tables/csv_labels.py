"""Parses labels from a table: one class per row, a list per cell, or one column per label."""

import collections
import dataclasses
import functools
import itertools
import re
import shlex
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from densenet_slim.data.manifest import map_class_ids
from densenet_slim.data.options import LABEL_POLICIES, CsvOptions, SourceOptions
from densenet_slim.data.sources.tables.csv_table import Table, normalize_cell, normalize_name
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list

UNLABELED = -1
MAX_CELLS = 2_000_000_000  # Rows times labels, at one byte each.
_LIST_COLUMNS = ("labels", "classes", "categories", "tags", "findings", "findinglabels", "targets")
_CLASS_COLUMNS = ("label", "class", "classname", "classid", "category", "target", "diagnosis", "species")
_FALLBACK_COLUMNS = ("dx", "breed", "grade")  # Used if no other column is a label.
LABEL_COLUMNS = _CLASS_COLUMNS + _LIST_COLUMNS
# 0/1 columns with these words in their names usually describe the subject or the file, and are not labels.
_ATTRIBUTE_WORDS = re.compile(
    r"\b(smok\w*|sex|gender|male|female|age|pregnant|alcohol|drinker|insured|married|inpatient|outpatient|consent\w*"
    r"|train|training|val|valid|validation|test|holdout|fold|verified|reviewed|checked|exclude\w*|include\w*|id"
    r"|weight)\b"
)
_POSITIVE, _NEGATIVE = ("1", "+1", "true", "yes", "y"), ("0", "false", "no", "n")
BLANK, _UNCERTAIN = ("", "nan", "na", "n/a", "#n/a", "null"), ("-1", "\u22121")
_INDICATOR_VARIANT = re.compile(r"\(1([.,]0+)?\)|1([.,]0+)?-")  # Accounting formats of -1, which are reported.
_NUMBER = re.compile(r"[-+\d.,eE]*")
_INDICATORS = {*_POSITIVE, *_NEGATIVE, *BLANK, *_UNCERTAIN}


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """`values` is [rows] of class ids or UNLABELED, or [rows, classes] of 1, 0 and -1."""

    columns: list[str]
    class_names: list[str]
    values: np.ndarray
    messages: Sequence[str] = ()
    ambiguities: Sequence[str] = ()


def read_labels(table: Table, candidates: list[str], source_options: SourceOptions) -> Labels:
    """Parses the labels. `candidates` are the columns other than the path, the split and the group.

    Raises UserError if the label columns are ambiguous or a cell is invalid.
    """
    options = source_options.csv
    columns = choose_columns(table, candidates, options)
    if len(columns) > 1:
        if options.label_separator:
            raise UserError(f"--label_separator requires one label column, not {format_truncated_list(columns)}")
        labels = _parse_indicator_columns(table, columns, options)
        is_reducible = options.label_mode or is_one_hot_text([table.columns[column] for column in columns])
        return _reduce_labels(table, labels, source_options) if is_reducible else labels
    if {options.blank_labels, options.uncertain_labels} - {None, "mask"}:
        raise UserError("--blank_labels and --uncertain_labels are for a CSV with one column for each label")
    (column,) = columns
    if not any(table.columns[column]):
        raise UserError(f"{table.path}: the column of labels, {column!r}, is empty")
    separator = options.label_separator or _detect_separator(table, column)
    if separator == "none" and options.label_mode != "multi":
        return _parse_class_column(table, column)
    labels = _parse_list_column(table, column, "\0" if separator == "none" else separator)
    return _reduce_labels(table, labels, source_options) if options.label_mode else labels


def is_one_hot_text(columns: Sequence[list[str]]) -> bool:
    """Returns whether every cell of `columns` is a 0 or a 1, and every row has one 1."""
    value_by_text = dict.fromkeys(_POSITIVE, 1) | dict.fromkeys(_NEGATIVE, 0)
    row_sums = np.zeros(1, np.int64)
    for cells in columns:
        value_by_cell = {cell: value_by_text.get(_normalize_indicator(cell), 2) for cell in set(cells)}
        row_sums = row_sums + np.array([value_by_cell[cell] for cell in cells])
    return bool((row_sums == 1).all())


def reduce_one_hot(
    values: np.ndarray, options: SourceOptions, locate_row: Callable[[int], str]
) -> tuple[np.ndarray, list[str]]:
    """Converts [rows, classes] of 1, 0 and -1 to [rows] of class ids if `options` or the values say it is single-label.

    Returns:
        The labels, with UNLABELED for a row without a 1, and the messages to print.

    Raises:
        UserError: --label_mode=single, and a row has several positive labels.
    """
    positive_counts, mode = (values == 1).sum(axis=1), options.csv.label_mode
    is_detected = not (mode or options.version_1 or options.is_multi_label_model) and (positive_counts == 1).all()
    if mode != "single" and not is_detected:
        return values, []
    if len(rows := np.flatnonzero(positive_counts > 1)):
        raise UserError(f"{locate_row(int(rows[0]))}: several labels are positive; correct it, or omit --label_mode")
    message = "The labels are one-hot, so each image has one class; --label_mode=multi reads them as multi-label."
    return np.where(positive_counts, (values == 1).argmax(axis=1), UNLABELED), [message] if is_detected else []


def _reduce_labels(table: Table, labels: Labels, options: SourceOptions) -> Labels:
    values, messages = reduce_one_hot(labels.values, options, table.locate_row)
    if values.ndim == 2:
        return labels
    ambiguities = () if options.csv.label_mode and options.csv.label_columns else labels.ambiguities
    return dataclasses.replace(labels, values=values, messages=messages, ambiguities=ambiguities)


def choose_columns(table: Table, candidates: list[str], options: CsvOptions) -> list[str]:
    """Returns the label columns: --label_columns, or else those detected among `candidates`."""
    if options.label_columns:
        return list(dict.fromkeys(table.get_column(name, "label_columns") for name in options.label_columns))
    indicators = [column for column in candidates if _is_indicator_column(table.columns[column])]
    if not table.has_header and indicators != candidates:
        # After a class name, further columns are numbers such as a bounding box.
        texts = [column for column in candidates if not all(map(_NUMBER.fullmatch, set(table.columns[column])))]
        if len(candidates) == 1 or (texts == candidates[:1] and not set(candidates[1:]) <= set(indicators)):
            return candidates[:1]
        raise UserError(
            f"{table.path} has no header; pass the numbers of its label columns, from 0, as --label_columns"
        )
    default_column = table.find_column(None, LABEL_COLUMNS, "label_columns")
    if default_column and not (default_column in indicators and len(indicators) > 1):
        return [default_column]
    if default_column:
        raise UserError(f"{table.path}: {format_truncated_list(indicators)} could each be a label; set --label_columns")
    if len(indicators) > 1:
        return _sort_names(indicators)
    if len(candidates) == 1:
        return candidates
    if fallback_column := table.find_column(None, _FALLBACK_COLUMNS, "label_columns"):
        return [fallback_column]
    raise UserError(f"{table.path}: name the labels with --label_columns; its columns are {table.format_columns()}")


@functools.lru_cache(1024)
def _normalize_indicator(cell: str) -> str:
    """Returns `cell` in lowercase, with any notation of 0, 1 or -1, such as 1.000 or 1e0, as that integer."""
    if re.fullmatch(r"-?\d(\.\d*)?([eE][-+]?\d+)?", cell) and float(cell) in (0, 1, -1):
        return str(int(float(cell)))
    return normalize_cell(cell).lower()


def _is_indicator_column(cells: list[str]) -> bool:
    """Returns whether most cells are indicator values, so that a typo is reported and the column is not ignored."""
    counts = collections.Counter(map(_normalize_indicator, cells))
    is_indicator = {cell: cell in _INDICATORS or bool(_INDICATOR_VARIANT.fullmatch(cell)) for cell in counts}
    indicator_count = sum(count for cell, count in counts.items() if is_indicator[cell] and cell not in BLANK)
    return indicator_count > 2 * sum(count for cell, count in counts.items() if not is_indicator[cell])


def _parse_indicator_columns(table: Table, columns: list[str], options: CsvOptions) -> Labels:
    value_by_text = dict.fromkeys(_POSITIVE, 1) | dict.fromkeys(_NEGATIVE, 0)
    value_by_text |= dict.fromkeys(BLANK, LABEL_POLICIES[options.blank_labels or "mask"])
    value_by_text |= dict.fromkeys(_UNCERTAIN, LABEL_POLICIES[options.uncertain_labels or "mask"])
    values = np.zeros((len(table.line_numbers), len(columns)), np.int8)
    for column_index, column in enumerate(columns):
        cells = table.columns[column]
        value_by_cell = {cell: value_by_text.get(_normalize_indicator(cell)) for cell in dict.fromkeys(cells)}
        for cell, value in value_by_cell.items():
            if value is None:
                raise UserError(
                    f"{table.locate_row(cells.index(cell))}: {column!r} is {cell!r}, not 1, 0, -1 or blank; "
                    "correct it, or name the labels with --label_columns"
                )
        values[:, column_index] = np.array([value_by_cell[cell] for cell in cells])
    messages = []
    if masked_count := int((values < 0).sum()):
        messages.append(f"{masked_count:,} labels are masked; --blank_labels and --uncertain_labels change that.")
    if names := format_truncated_list(list(itertools.compress(columns, (values != 0).all(axis=0)))):
        messages.append(f"No row is negative for {names}; if blank means negative, use --blank_labels=negative.")
    positive_only = list(itertools.compress(columns, (values != 0).all(axis=0) & (values == 1).any(axis=0)))
    ambiguities = _list_ambiguities(table, columns, positive_only, options)
    return Labels(columns, [normalize_cell(column) for column in columns], values, messages, ambiguities)


def _list_ambiguities(table: Table, columns: list[str], positive_only: list[str], options: CsvOptions) -> list[str]:
    """Returns an error message for each assumption about the indicator `columns` that no flag confirms."""
    ambiguities = []
    attributes = [column for column in columns if _ATTRIBUTE_WORDS.search(column.lower().replace("_", " "))]
    if attributes and not options.label_columns:
        suggestion = ",".join([column for column in columns if column not in attributes] or columns)
        ambiguities.append(
            f"{table.path}: {format_truncated_list(attributes)} could be a label or an attribute of the subject; "
            f"name the labels, as in --label_columns={shlex.quote(suggestion)}"
        )
    for flag, texts, description in (("blank_labels", BLANK, "blank"), ("uncertain_labels", _UNCERTAIN, "-1")):
        affected = [
            column
            for column in positive_only
            if any(_normalize_indicator(cell) in texts for cell in set(table.columns[column]))
        ]
        if affected and getattr(options, flag) is None:
            ambiguities.append(
                f"{table.path}: {format_truncated_list(affected)} has {description} cells and no 0; pass "
                f"--{flag}=negative if {description} means that the label is absent, or --{flag}=mask if it is unknown"
            )
    return ambiguities


def _detect_separator(table: Table, column: str) -> str:
    """Returns the separator of the labels in the cells of `column`, or 'none' if each cell is one class."""
    cells = dict.fromkeys(table.columns[column])
    if all(_is_bracketed(cell) for cell in cells if cell):
        return ","
    for separator in "|;, ":
        list_cells = [cell for cell in cells if separator in cell]
        if list_cells and (separator == "|" or (separator != " " and normalize_name(column) in _LIST_COLUMNS)):
            return separator
        # "Hot dog" is a class beside "dog", unless "Hot" is one too.
        quantifier = all if separator == " " else any
        for cell in list_cells:
            if quantifier(part in cells for part in _split_cell(cell, separator)):
                raise UserError(
                    f"{table.locate_row(table.columns[column].index(cell))}: {cell!r} could be one class or several; "
                    f"pass --label_separator='{separator}' or --label_separator=none"
                )
    return "none"


def _is_bracketed(cell: str) -> bool:
    return cell.startswith("[") and cell.endswith("]")


def _split_cell(cell: str, separator: str) -> list[str]:
    if _is_bracketed(cell):  # A list as Python or JSON prints it.
        quoted = [single or double for single, double in re.findall(r"""'([^']*)'|"([^"]*)\"""", cell)]
        parts = quoted or cell[1:-1].split(separator)
    else:
        parts = cell.split(separator)
    return [normalize_cell(part.strip()) for part in parts if part.strip()]


def _parse_list_column(table: Table, column: str, separator: str) -> Labels:
    cells = table.columns[column]
    lists = {cell: _split_cell(cell, separator) for cell in set(cells)}
    class_names = _sort_names(name for names in lists.values() for name in names)
    if not 0 < len(cells) * len(class_names) <= MAX_CELLS:
        raise UserError(
            f"{table.path}: {column!r} has {len(class_names):,} labels in {len(cells):,} rows; "
            f"their product must be between 1 and {MAX_CELLS:,}"
        )
    ids = map_class_ids(class_names)
    values = np.zeros((len(cells), len(class_names)), np.int8)
    for row, cell in enumerate(cells):
        values[row, [ids[name] for name in lists[cell]]] = 1
    return Labels([column], class_names, values, _report_case_collisions(class_names))


def _parse_class_column(table: Table, column: str) -> Labels:
    cells = [normalize_cell(cell) for cell in table.columns[column]]
    nonblank_cells = {cell for cell in set(cells) if cell.lower() not in BLANK}
    # In an integer column NaN is a missing value. In a text column it may be a class name.
    class_names = _sort_names(nonblank_cells if _are_integers(nonblank_cells) else filter(None, cells))
    if len(class_names) < 2:
        raise UserError(f"{table.path}: {column!r} needs at least two classes, and has {len(class_names)}")
    ids = map_class_ids(class_names)
    values = np.array([ids.get(cell, UNLABELED) for cell in cells], np.int64)
    messages = _report_case_collisions(class_names)
    if placeholders := [name for name in class_names if name.lower() in (*BLANK, "-", "?")]:
        messages.append(f"{placeholders[0]!r} is treated as a class; leave the cell empty for an unlabeled image.")
    return Labels([column], class_names, values, messages)


def _sort_names(names: Iterable[str]) -> list[str]:
    """Sorts the distinct names, numerically if all are integers, so that classes 0 to 11 keep their ids."""
    ordered = sorted(set(names))
    return sorted(ordered, key=int) if _are_integers(ordered) else ordered


def _are_integers(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"[-+]?\d{1,18}", name) for name in names)


def _report_case_collisions(class_names: list[str]) -> list[str]:
    variants = collections.defaultdict(list)
    for name in class_names:
        variants[name.casefold()].append(repr(name))
    collisions = format_truncated_list([" and ".join(names) for names in variants.values() if len(names) > 1])
    return [f"These classes differ only in case, and remain separate: {collisions}"] if collisions else []
