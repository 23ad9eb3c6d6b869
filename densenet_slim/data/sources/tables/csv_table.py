"""A CSV or a list file as named columns of trimmed text."""

import collections
import csv
import dataclasses
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence

from densenet_slim.data.images import decoding
from densenet_slim.utils.errors import InapplicableSettingError, UserError
from densenet_slim.utils.progress import format_truncated_list
from densenet_slim.utils.text import normalize_name, unescape_formula

MAX_BYTES = 1 << 30
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_HEAD_CHARACTERS = 1 << 20


@dataclasses.dataclass(frozen=True)
class Table:
    """The non-empty rows below the header. Without a header, the columns are named by their numbers, from 0."""

    path: str
    columns: dict[str, list[str]]
    line_numbers: list[int]  # Each row's line in the file.
    has_header: bool = True
    row_files: Sequence[str] = ()  # Each row's file, in a concatenation of tables.

    def select_rows(self, rows: Sequence[int]) -> "Table":
        """Returns the table of `rows`."""
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        row_files = [self.row_files[row] for row in rows] if self.row_files else ()
        return Table(self.path, columns, [self.line_numbers[row] for row in rows], self.has_header, row_files)

    def locate_row(self, row: int) -> str:
        """Returns the path and the line number of `row`, for error messages."""
        return f"{self.row_files[row] if self.row_files else self.path}, line {self.line_numbers[row]}"

    def get_column(self, name: str, flag: str) -> str:
        """Returns the column that matches `name`, the value of --`flag`. Raises UserError unless exactly one does."""
        matches = [column for column in self.columns if normalize_name(column) == normalize_name(name)]
        if name not in self.columns and len(matches) != 1:
            raise InapplicableSettingError(
                flag, f"--{flag}: {self.path} has no column {name!r}; it has {self.format_columns()}"
            )
        return name if name in self.columns else matches[0]

    def find_column(self, flag_value: str | None, default_names: Sequence[str], flag: str) -> str | None:
        """Returns the column named by `flag_value` (None for 'none'), or else the only one in `default_names`."""
        if flag_value:
            return None if flag_value == "none" else self.get_column(flag_value, flag)
        matches = [column for column in self.columns if normalize_name(column) in default_names]
        if len(matches) > 1:
            raise UserError(f"{self.path} has both {matches[0]!r} and {matches[1]!r}; choose with --{flag}")
        return matches[0] if matches else None

    def format_columns(self) -> str:
        """Returns the quoted column names, for error messages."""
        return format_truncated_list([repr(column) for column in self.columns], 30)


def list_text_files(directory: str) -> list[str]:
    """Returns the sorted readable tables and lists in `directory` that are not hidden."""
    names = os.listdir(directory) if os.access(directory, os.R_OK) else []
    names = [name for name in names if name.lower().endswith(TEXT_SUFFIXES) and name[0] != "."]
    paths = (os.path.join(directory, name) for name in sorted(names))
    return [path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)]


def has_several_columns(path: str) -> bool:
    """Returns whether the first lines of a file are those of a table. In a .txt file, a row has an image or numbers."""
    for line in [line for line in _list_first_lines(read_start(path)) if line.strip(_DELIMITERS + '" \r\n')][-2:]:
        for delimiter, cells in _split_line(line, _DELIMITERS + " "):
            is_delimited = delimiter != " " and path.lower().endswith(("sv", ".jsonl"))
            if (
                is_delimited
                or all(map(str.isdecimal, cells[1:]))
                or any(map(decoding.has_image_extension, cells[: 1 if delimiter == " " else None]))
            ):
                return True
    return False


def read_start(path: str, character_count: int = _HEAD_CHARACTERS) -> str:
    """Returns the start of a file of any encoding, to decide whether to read it. `read_text` is strict."""
    with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
        return file.read(character_count).replace("\0", "")


def list_header_names(path: str) -> set[str]:
    """Returns the cells of the lines that could be a header, in the form of `normalize_name`."""
    lines = _list_first_lines(read_start(path))
    return {normalize_name(cell) for line in lines for cell in re.split(f"[{_DELIMITERS}:]", line)}


def read_text(path: str) -> str:
    """Returns the contents of a UTF-8 file. Raises UserError if it is too large or has another encoding."""
    if os.path.getsize(path) > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB for a CSV")
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            return file.read()
    except UnicodeDecodeError:
        raise UserError(
            f"{path} is neither a directory nor UTF-8 text; from a spreadsheet, save as 'CSV UTF-8'"
        ) from None


def read_table(path: str, known_names: Sequence[Sequence[str]], has_image: Callable[[str], bool]) -> Table:
    """Reads the table at `path`.

    Args:
        path: A UTF-8 file.
        known_names: Lists of column names, by priority. The first line with such a name is the header.
        has_image: Whether a cell names an image. It finds the first row of a table without a known column name.

    Raises:
        UserError: The file is too large, is not UTF-8 or is malformed.
    """
    text = read_text(path)
    if path.lower().endswith(".jsonl"):
        return _parse_json_lines(path, text)
    first_lines = _list_first_lines(text[:_HEAD_CHARACTERS])
    header_line, delimiter, header = _find_header(first_lines, known_names) or _find_rows(path, first_lines, has_image)
    if not (has_header := bool(header)):
        _, cells = next(_read_rows(path, text, delimiter, header_line))
        header = [str(index) for index in range(_count_columns(cells))]
    if duplicate_names := [name for name, count in collections.Counter(header).items() if name and count > 1]:
        raise UserError(f"{path}, line {header_line}: two columns are named {duplicate_names[0]!r}")
    columns: dict[str, list[str]] = {name: [] for name in header if name}
    width = _count_columns(header)
    lines = []
    for line, cells in _read_rows(path, text, delimiter, header_line):
        if not any(cells) or (has_header and cells == header):
            continue
        if any(cells[len(header) :]) or len(cells) < width:
            reference = "under a header" if has_header else "after a row"
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells {reference} of {width}; "
                f"each row needs every cell, and a cell that contains {delimiter!r} needs quotes"
            )
        lines.append(line)
        for name, cell in zip(header, cells, strict=False):
            if name:
                columns[name].append(cell)
    if not lines:
        raise UserError(f"{path} has no rows below its header")
    return Table(path, columns, lines, has_header)


def _parse_json_lines(path: str, text: str) -> Table:
    rows: dict[int, dict[str, str]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            cells = {name: value for name, value in json.loads(line.strip() or "{}").items() if value is not None}
        except (ValueError, AttributeError, RecursionError):
            raise UserError(f"{path}, line {number}: not a JSON object") from None
        if cells:
            rows[number] = {
                name: x.strip() if isinstance(x, str) else json.dumps(x, ensure_ascii=False)
                for name, x in cells.items()
            }
    if not (names := dict.fromkeys(name for row in rows.values() for name in row)):
        raise UserError(f"{path} has no rows")
    return Table(path, {name: [row.get(name, "") for row in rows.values()] for name in names}, list(rows))


def _list_first_lines(text: str) -> list[str]:
    return list(itertools.islice(io.StringIO(text, newline=""), _MAX_TITLE_LINES))


def _count_columns(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _split_line(line: str, delimiters: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each delimiter that gives two or more non-empty cells, and the cells. The most frequent is first."""
    for delimiter in sorted(delimiters, key=lambda delimiter: (delimiter == " ", -line.count(delimiter))):
        reader = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
        cells = [cell.strip() for cell in next(reader)]
        if sum(map(bool, cells)) > 1:
            yield delimiter, cells


def _find_header(lines: list[str], known_names: Sequence[Sequence[str]]) -> tuple[int, str, list[str]] | None:
    """Returns the header's line number, delimiter and cells."""
    for names in known_names:
        expected_names = set(map(normalize_name, names))
        for line_number, line in enumerate(lines, 1):
            for delimiter, cells in _split_line(line, _DELIMITERS):
                is_row = any(map(decoding.has_image_extension, cells))
                if not is_row and expected_names.intersection(map(normalize_name, cells)):
                    return line_number, delimiter, cells
    return None


def _find_rows(path: str, lines: list[str], has_image: Callable[[str], bool]) -> tuple[int, str, list[str]]:
    """Returns the number of lines before the first row, the delimiter, and the header, which may be empty."""
    # A file name is a stronger sign of a row than an id, which a number in a title can resemble.
    for names_image in (decoding.has_image_extension, has_image):
        for line_index, line in enumerate(lines):
            for delimiter, cells in _split_line(line, _DELIMITERS + " "):
                for column_index, cell in enumerate(cells[: 1 if delimiter == " " else None]):
                    if names_image(cell) and not set(cell).intersection(_DELIMITERS):
                        return _find_header_above(lines[:line_index], delimiter, cells, column_index)
    raise UserError(
        f"{path} has no header with a column of image paths and one of labels, and no row that names an image; "
        "start it with a line such as 'path,label', or set --path_column or --image_dir"
    )


def _find_header_above(lines: list[str], delimiter: str, row: list[str], path_index: int) -> tuple[int, str, list[str]]:
    """Returns the result of `_find_rows`, given the `lines` above `row`. An id with digits is a row's missing image."""
    skipped_count = len(lines)
    for line_number in range(len(lines), 0, -1):
        for _, cells in _split_line(lines[line_number - 1], delimiter):
            if _count_columns(cells) < _count_columns(row) or (delimiter == " " and len(cells) > len(row)):
                return skipped_count, delimiter, []
            if decoding.has_image_extension(row[path_index]) or not any(map(str.isdigit, cells[path_index])):
                return line_number, delimiter, cells
            skipped_count = line_number - 1
    return skipped_count, delimiter, []


def _read_rows(path: str, text: str, delimiter: str, skipped_line_count: int) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.islice(io.StringIO(text, newline=""), skipped_line_count, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped_line_count + 1
    try:
        for cells in reader:
            yield line, [unescape_formula(cell.strip()) for cell in cells]
            line = skipped_line_count + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: not valid CSV ({error}); check its quotes") from None
