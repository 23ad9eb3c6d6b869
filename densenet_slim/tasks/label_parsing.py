"""Parses the text of label cells: one class per row, a list per cell, a column per label, or numbers."""

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from densenet_slim.utils.errors import InapplicableSettingError, UserError
from densenet_slim.utils.progress import format_truncated_list
from densenet_slim.utils.text import normalize_cell, normalize_name

MASKED = -1
LABEL_POLICIES = {"mask": MASKED, "negative": 0, "positive": 1}
MAX_CELLS = 2_000_000_000  # rows times labels, at one byte each
_LIST_COLUMNS = ("labels", "classes", "categories", "tags", "findings", "findinglabels", "targets")
LABEL_COLUMNS = ("label", "class", "classname", "classid", "category", "target", "diagnosis", "species", *_LIST_COLUMNS)
BLANK, _UNCERTAIN = ("", "nan", "na", "n/a", "#n/a", "null"), ("-1", "\u22121")

_POSITIVE, _NEGATIVE = ("1", "+1", "true", "yes", "y"), ("0", "false", "no", "n")
_INDICATOR_VARIANT = re.compile(r"\(1([.,]0+)?\)|1([.,]0+)?-")  # accounting formats of -1, which are reported
_INDICATORS = {*_POSITIVE, *_NEGATIVE, *BLANK, *_UNCERTAIN}
_NUMBER = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_MAX_SPARSE_IDS = 20  # more distinct integers, with gaps between them, could be a measurement


@dataclasses.dataclass(frozen=True)
class LabelCells:
    """The label columns of a source, and the flags that decide how they are read.

    Attributes:
        path: The source, for messages.
        columns: The text of each row, by column name.
        locate_row: Describes a row's position, for messages.
        class_names: The classes in the order of their ids, if each cell is exactly one of them, as for directories.
        label_separator: The value of that flag. Likewise `blank_labels` and `uncertain_labels`.
    """

    path: str
    columns: dict[str, list[str]]
    locate_row: Callable[[int], str]
    class_names: Sequence[str] = ()
    label_separator: str | None = None
    blank_labels: str | None = None
    uncertain_labels: str | None = None

    def __post_init__(self) -> None:
        if len(self.columns) > 1 and self.label_separator:
            names = format_truncated_list(list(self.columns))
            raise InapplicableSettingError(
                "label_separator", f"--label_separator requires one label column, not {names}"
            )
        for flag in ("blank_labels", "uncertain_labels") if len(self.columns) == 1 else ():
            if getattr(self, flag) not in (None, "mask"):
                raise InapplicableSettingError(flag, f"--{flag} is for a CSV with one column for each label")
        if len(self.columns) == 1 and not any(self.first_column[1]):
            raise UserError(f"{self.path}: the column of labels, {self.first_column[0]!r}, is empty")

    @property
    def first_column(self) -> tuple[str, list[str]]:
        return next(iter(self.columns.items()))


def parse_classes(cells: LabelCells) -> tuple[list[str], np.ndarray, list[str]]:
    """Returns the class names, each row's class id or -1 for none, and messages."""
    if cells.class_names:
        ids = {name: index for index, name in enumerate(cells.class_names)}
        return list(ids), np.array([ids.get(text, -1) for text in cells.first_column[1]], np.int64), []
    if len(cells.columns) > 1 or find_separator(cells):
        names, values, *_ = parse_label_sets(cells)
        counts = (values == 1).sum(1)
        if len(rows := np.flatnonzero(counts > 1)):
            raise UserError(
                f"{cells.locate_row(int(rows[0]))}: several labels are positive, but the task is single-label"
            )
        return names, np.where(counts, (values == 1).argmax(1), -1), []
    column, texts = cells.first_column[0], list(map(normalize_cell, cells.first_column[1]))
    nonblank = {text for text in set(texts) if text.lower() not in BLANK}
    if objects := [text for text in nonblank if text.startswith(('{"', "{'")) and text.endswith("}")]:
        raise UserError(
            f"{cells.locate_row(texts.index(min(objects)))}: {column!r} holds an object; write a class, or a|b"
        )
    # In an integer column NaN is a missing value. In a text column it may be a class name.
    names = sort_names(nonblank if _are_integers(nonblank) else filter(None, texts))
    if len(names) < 2:
        raise UserError(f"{cells.path}: {column!r} needs at least two classes, and has {len(names)}")
    ids, messages = {name: index for index, name in enumerate(names)}, _report_case_collisions(names)
    if placeholders := [name for name in names if name.lower() in (*BLANK, "-", "?")]:
        messages.append(f"{placeholders[0]!r} is treated as a class; leave the cell empty for an unlabeled image.")
    return names, np.array([ids.get(text, -1) for text in texts], np.int64), messages


def parse_label_sets(cells: LabelCells) -> tuple[list[str], np.ndarray, list[str], bool]:
    """Returns the names, int8 [rows, names] of 1, 0 and MASKED, messages, and whether the cells list their labels."""
    column, texts = cells.first_column
    if len(cells.columns) > 1 or (normalize_name(column) not in LABEL_COLUMNS and is_indicator_column(texts)):
        return *_parse_indicator_columns(cells), False
    separator = find_separator(cells) or "\0"
    lists = {text: _split_cell(text, separator) for text in set(texts)}
    names = sort_names(name for each in lists.values() for name in each)
    if set(names) == {"0", "1"} and (vectors := [text for text in texts if len(set(lists[text])) < len(lists[text])]):
        raise UserError(
            f"{cells.locate_row(texts.index(vectors[0]))}: {vectors[0]!r} is a vector of 0 and 1, not a list of names; "
            "write one column for each label, or list the names of the positive labels"
        )
    if not 0 < len(texts) * len(names) <= MAX_CELLS:
        raise UserError(
            f"{cells.path}: {column!r} has {len(names):,} labels in {len(texts):,} rows; "
            f"their product must be between 1 and {MAX_CELLS:,}"
        )
    ids, values = {name: index for index, name in enumerate(names)}, np.zeros((len(texts), len(names)), np.int8)
    for row, text in enumerate(texts):
        values[row, [ids[name] for name in lists[text]]] = 1
    return names, values, _report_case_collisions(names), True


def parse_numbers(cells: LabelCells) -> np.ndarray:
    """Returns float32 [rows, columns], with NaN for a blank cell. A decimal comma is read where it is unambiguous."""
    columns = []
    for column, texts in cells.columns.items():
        values = dict.fromkeys(texts, math.nan)
        commas = [text for text in values if "," in text]
        if commas and (all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", x) for x in commas) or any("." in x for x in values)):
            location = cells.locate_row(texts.index(commas[0]))
            raise UserError(
                f"{location}: the comma in {commas[0]!r} could mark thousands or decimals; remove it, or use a point"
            )
        for text in (text for text in values if text.lower() not in BLANK):
            if (
                not _NUMBER.fullmatch(text)
                or not abs(value := float(text.replace(",", ".").replace("\u2212", "-"))) < 1e30
            ):
                raise UserError(f"{cells.locate_row(texts.index(text))}: {column!r} is {text!r}, not a number or blank")
            values[text] = value
        columns.append([values[text] for text in texts])
    return np.array(columns, np.float32).T.copy()


def reject_measurements(cells: LabelCells) -> None:
    """Raises UserError if the one column has numbers that need not be class ids."""
    column, texts = cells.first_column
    values = {normalize_cell(text) for text in set(texts) if text.lower() not in BLANK}
    if not values or not all(map(_NUMBER.fullmatch, values)):
        return
    ids = set(map(int, values)) if _are_integers(values) else None
    if ids is None or (len(ids) > _MAX_SPARSE_IDS and (min(ids) not in (0, 1) or max(ids) - min(ids) >= len(ids))):
        raise UserError(
            f"{cells.path}: {column!r} has {len(values):,} different numbers; pass --label_mode=regression if they are "
            "measurements, --label_mode=ordinal for grades, or --label_mode=single for class ids"
        )


def is_one_hot_text(columns: Sequence[list[str]]) -> bool:
    """Returns whether every cell of `columns` is a 0 or a 1, and every row has one 1."""
    value_by_text = dict.fromkeys(_POSITIVE, 1) | dict.fromkeys(_NEGATIVE, 0)
    row_sums = np.zeros(1, np.int64)
    for cells in columns:
        value_by_cell = {cell: value_by_text.get(_normalize_indicator(cell), 2) for cell in set(cells)}
        row_sums = row_sums + np.array([value_by_cell[cell] for cell in cells])
    return bool((row_sums == 1).all())


@functools.lru_cache(1024)
def _normalize_indicator(cell: str) -> str:
    """Returns `cell` in lowercase, with any notation of 0, 1 or -1, such as 1.000 or 1e0, as that integer."""
    if re.fullmatch(r"-?\d(\.\d*)?([eE][-+]?\d+)?", cell) and float(cell) in (0, 1, -1):
        return str(int(float(cell)))
    return normalize_cell(cell).lower()


def is_indicator_column(cells: list[str]) -> bool:
    """Returns whether most cells are indicator values, so that a typo is reported and the column is not ignored."""
    counts = collections.Counter(map(_normalize_indicator, cells))
    is_indicator = {cell: cell in _INDICATORS or bool(_INDICATOR_VARIANT.fullmatch(cell)) for cell in counts}
    indicator_count = sum(count for cell, count in counts.items() if is_indicator[cell] and cell not in BLANK)
    return indicator_count > 2 * sum(count for cell, count in counts.items() if not is_indicator[cell])


def _parse_indicator_columns(cells: LabelCells) -> tuple[list[str], np.ndarray, list[str]]:
    value_by_text = dict.fromkeys(_POSITIVE, 1) | dict.fromkeys(_NEGATIVE, 0)
    value_by_text |= dict.fromkeys(BLANK, LABEL_POLICIES[cells.blank_labels or "mask"])
    value_by_text |= dict.fromkeys(_UNCERTAIN, LABEL_POLICIES[cells.uncertain_labels or "mask"])
    values = np.zeros((len(cells.first_column[1]), len(cells.columns)), np.int8)
    for index, (column, texts) in enumerate(cells.columns.items()):
        value_by_cell = {text: value_by_text.get(_normalize_indicator(text)) for text in dict.fromkeys(texts)}
        for text in (text for text, value in value_by_cell.items() if value is None):
            raise UserError(
                f"{cells.locate_row(texts.index(text))}: {column!r} is {text!r}, not 1, 0, -1 or blank; correct it, "
                "name the labels with --label_columns, or pass --label_mode=regression"
            )
        values[:, index] = np.array([value_by_cell[text] for text in texts])
    messages = []
    if masked_count := int((values < 0).sum()):
        messages.append(f"{masked_count:,} labels are masked; --blank_labels and --uncertain_labels change that.")
    if names := format_truncated_list(list(itertools.compress(cells.columns, (values != 0).all(axis=0)))):
        messages.append(f"No row is negative for {names}; if blank means negative, use --blank_labels=negative.")
    return list(map(normalize_cell, cells.columns)), values, messages


def check_negatives(cells: LabelCells, values: np.ndarray) -> None:
    """Raises UserError if masking by default leaves a column of `values` with positives and no negative."""
    columns = list(itertools.compress(cells.columns, (values != 0).all(axis=0) & (values == 1).any(axis=0)))
    for flag, texts, description in (("blank_labels", BLANK, "blank"), ("uncertain_labels", _UNCERTAIN, "-1")):
        affected = [name for name in columns if any(_normalize_indicator(x) in texts for x in set(cells.columns[name]))]
        if affected and getattr(cells, flag) is None:
            raise UserError(
                f"{cells.path}: {format_truncated_list(affected)} has {description} cells and no 0; pass "
                f"--{flag}=negative if {description} means that the label is absent, or --{flag}=mask if it is unknown"
            )


def find_separator(cells: LabelCells) -> str | None:
    """Returns the separator of the labels in the cells of the one column, or None if each cell is one class."""
    (column, texts), distinct = cells.first_column, dict.fromkeys(cells.first_column[1])
    if cells.label_separator:
        return None if cells.label_separator == "none" else cells.label_separator
    if all(_is_bracketed(text) for text in distinct if text):
        return ","
    for separator in "|;, ":
        list_cells = [text for text in distinct if separator in text]
        if list_cells and (separator == "|" or (separator != " " and normalize_name(column) in _LIST_COLUMNS)):
            return separator
        # "Hot dog" is a class beside "dog", unless "Hot" is one too.
        quantifier = all if separator == " " else any
        for text in list_cells:
            if quantifier(part in distinct for part in _split_cell(text, separator)):
                raise UserError(
                    f"{cells.locate_row(texts.index(text))}: {text!r} could be one class or several; "
                    f"pass --label_separator='{separator}' or --label_separator=none"
                )
    return None


def _is_bracketed(cell: str) -> bool:
    return cell.startswith("[") and cell.endswith("]")


def _split_cell(cell: str, separator: str) -> list[str]:
    if _is_bracketed(cell):  # A list as Python or JSON prints it.
        quoted = [single or double for single, double in re.findall(r"""'([^']*)'|"([^"]*)\"""", cell)]
        parts = quoted or cell[1:-1].split(separator)
    else:
        parts = cell.split(separator)
    return [normalize_cell(part.strip()) for part in parts if part.strip()]


def sort_names(names: Iterable[str]) -> list[str]:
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
