"""Looks up other columns of a table, such as the site or the sex, for images that are already converted."""

from collections.abc import Sequence

from densenet_slim.data.settings import DataSettings
from densenet_slim.data.sources.tables import csv_file
from densenet_slim.data.sources.tables.image_locator import SuffixIndex
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.text import normalize_cell


def read_table_columns(
    path: str, filenames: Sequence[str], columns: Sequence[str], settings: DataSettings | None = None
) -> dict[str, list[str | None]]:
    """Returns the text of each of `columns` for each image, with None for an image without a row. No image is opened.

    Args:
        path: The table. A cell matches an image if either is a suffix of the other, with or without the extension.
        filenames: The images, as in `Dataset.list_filenames`.
        columns: Column names, in any case and punctuation. They are the keys of the result.
        settings: Its `path_column` is used.

    Raises:
        UserError: The table is invalid, lacks a column or names none of the images, or its rows are ambiguous.
    """
    index = SuffixIndex(list(dict.fromkeys(filenames)))

    def find_names(cell: str) -> tuple[int, Sequence[str]]:
        """Returns the number of path components by which `cell` differs from its matches, and the matches."""
        parts = cell.replace("\\", "/").removeprefix("./").split("/")
        for start in range(len(parts)):
            matches = index.find("/".join(parts[start:]))
            if full_matches := [name for name in matches if name.count("/") == len(parts) - start - 1]:
                return start, full_matches
            if matches and not start:
                return matches[0].count("/") + 1 - len(parts), matches
        return 0, ()

    path = files.make_absolute(path)
    table, path_column = csv_file.read_table(path, settings or DataSettings(), lambda cell: bool(find_names(cell)[1]))
    cells_by_column = {column: table.columns[table.get_column(column, "subgroup_columns")] for column in columns}
    cells = table.columns[path_column]
    row_by_name: dict[str, tuple[int, int]] = {}
    matches = [(*find_names(cell), row) for row, cell in enumerate(cells)]
    for distance, names, row in sorted(matches, key=lambda match: match[0]):
        for name in names:
            first_distance, first_row = row_by_name.setdefault(name, (distance, row))
            if first_distance == distance and (len(names) > 1 or cells[first_row] != cells[row]):
                raise UserError(f"{table.locate_row(row)}: {cells[row]!r} is ambiguous; write the path, such as {name}")
    if not row_by_name:
        raise UserError(f"{path}: {path_column!r} names none of the images, such as {filenames[0]}")
    return {
        column: [normalize_cell(values[row_by_name[name][1]]) if name in row_by_name else None for name in filenames]
        for column, values in cells_by_column.items()
    }
