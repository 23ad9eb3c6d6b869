"""Escaping and normalization of user-supplied text, such as file and class names."""

import csv
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, TextIO

# Control characters, line separators, overrides of writing direction, and a file name's undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?[0-9.]+")


def escape_unprintable(text: str) -> str:
    """Replaces control characters, line separators and direction overrides with backslash escapes."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def truncate_text(text: str, limit: int) -> str:
    """Escapes `text` and shortens it to at most `limit` characters."""
    text = escape_unprintable(text)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def escape_surrogates(text: str) -> str:
    """Replaces the surrogates of an undecodable filename with backslash escapes, so that it encodes as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def write_csv(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """Writes `rows`. Text that a spreadsheet would evaluate gets a leading apostrophe, and None is an empty cell."""
    csv.writer(file).writerows(map(_format_cell, row) for row in rows)


def _format_cell(value: Any) -> Any:
    if isinstance(value, str):
        return escape_surrogates("'" + value if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value)
    if isinstance(value, bool):
        return int(value)
    return f"{value:.6g}" if isinstance(value, float) else value


def unescape_formula(cell: str) -> str:
    """Removes the apostrophe that `write_csv` puts before text that a spreadsheet would evaluate."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell


def normalize_name(name: str) -> str:
    """Removes case, spaces and punctuation from a column name, so that 'Patient ID' equals 'patient_id'."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


def normalize_cell(cell: str) -> str:
    """Returns the canonical form of a value: 3 for 3.0 and 3E+00, and NFC for text."""
    if re.fullmatch(r"[-+]?\d(\.\d+)?[eE]\+0\d", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    if integer_match := re.fullmatch(r"([-+\u2212]?\d+)[.,]0{1,2}", cell):
        return integer_match[1]
    return unicodedata.normalize("NFC", cell.replace("\r\n", "\n").replace("\u00a0", " "))
