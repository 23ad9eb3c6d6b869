"""Finds the image file that a table's cell names: by path, by file name, or by id without an extension."""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Sequence

from densenet_slim.data.images import decoding
from densenet_slim.data.sources import masks, split_names
from densenet_slim.data.sources.tables.csv_table import Table
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.text import normalize_cell


class SuffixIndex:
    """Finds paths by their last components, with or without the extension."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._paths_by_suffix: dict[int, dict[str, list[str]]] = {}  # By the number of components.

    def find(self, cell: str) -> Sequence[str]:
        """Returns the paths that end with the components of `cell`."""
        key = normalize_cell(cell).replace("\\", "/").removeprefix("./").lstrip("/")
        depth = key.count("/") + 1
        if depth not in self._paths_by_suffix:
            index = self._paths_by_suffix[depth] = collections.defaultdict(list)
            for path in self._paths:
                suffix = normalize_cell("/".join(path.split(os.sep)[-depth:]))
                for name in {suffix, decoding.remove_image_extension(suffix)}:
                    index[name].append(path)
        return self._paths_by_suffix[depth].get(key, ())

    def find_longest(self, cell: str) -> Sequence[str]:
        """Like `find`. If no path ends with all of `cell`, it omits leading directories, but keeps the innermost."""
        parts = cell.replace("\\", "/").split("/")
        return next(filter(None, (self.find("/".join(parts[start:])) for start in range(max(len(parts) - 1, 1)))), ())


class ImageLocator:
    """Resolves cells below the directory `root`, which is listed at most once, when a cell is not a path."""

    def __init__(self, root: str) -> None:
        self.root = root

    def has_image(self, cell: str) -> bool:
        """Returns whether `cell` names at least one image."""
        if not cell or "\0" in cell:
            return False
        if decoding.has_image_extension(cell) and os.path.isfile(self._join(cell)):
            return True
        return bool(self._index.find(cell) or self._remove_prefix(cell))

    def resolve_column(self, table: Table, column: str, split: str | None = None) -> tuple[Table, list[str]]:
        """Returns the table with a row for each image, and the images' paths. That of a missing image does not exist.

        A cell that is a directory stands for every image in it. Among files of one name, the only one in a directory
        of `split` is selected.

        Raises:
            UserError: A cell is empty or names several files, or no image exists.
        """
        cells = table.columns[column]
        for row, cell in enumerate(cells):
            if not cell or "\0" in cell:
                raise UserError(f"{table.locate_row(row)}: {column!r} contains no path")
        paths = list(map(self._join, cells))
        missing_rows = [row for row, path in enumerate(paths) if not os.path.isfile(path)]
        # Where most cells are paths, a missing file must not be replaced by one of its name in another directory.
        is_searched, unresolved_rows, directory_images = 2 * len(missing_rows) >= len(paths), [], {}
        cell_by_path: dict[str, str] = {}
        for row in missing_rows:
            location = f"{table.locate_row(row)}: {cells[row]!r}"
            if is_searched and (matches := self._index.find(cells[row])):
                paths[row] = self._select_match(matches, split, location)
            elif path := paths[row] if os.path.isdir(paths[row]) else is_searched and self._remove_prefix(cells[row]):
                if cell_by_path.setdefault(path, cells[row]) != cells[row]:
                    raise UserError(f"{location} and {cell_by_path[path]!r} would both be {path}; set --image_dir")
                directory_images[row] = _list_images(path) if os.path.isdir(path) else [path]
            else:
                unresolved_rows.append(row)
        if len(unresolved_rows) == len(paths):
            raise UserError(
                f"{table.path}: none of its images exist, starting with {paths[0]}; "
                "--image_dir sets the base directory of its paths"
            )
        for row in unresolved_rows:
            # A missing image is skipped later, but the label of a row such as "Total" must not become a class.
            if not os.path.splitext(cells[row])[1] and not (is_searched and any(map(str.isdigit, cells[row]))):
                raise UserError(
                    f"{table.locate_row(row)}: {cells[row]!r} is not an image file; correct or delete the row"
                )
        if not directory_images:
            return table, paths
        pairs = [(row, image) for row, path in enumerate(paths) for image in directory_images.get(row) or [path]]
        return table.select_rows([row for row, _ in pairs]), [image for _, image in pairs]

    def _remove_prefix(self, cell: str) -> str | None:
        """Returns the longest end of `cell`, such as of a URL or another machine's path, that exists below `root`."""
        for text in dict.fromkeys([cell, urllib.parse.unquote(cell)]):
            starts = (match.end() for match in re.finditer(r"[/\\=](?=[^/\\.\0])", text) if "\0" not in text)
            if path := next(filter(os.path.exists, (self._join(text[start:]) for start in starts)), None):
                return path
        return None

    @functools.cached_property
    def _index(self) -> SuffixIndex:
        return SuffixIndex(_list_images(self.root) if os.path.isdir(self.root) else [])

    def _join(self, cell: str) -> str:
        return os.path.normpath(os.path.join(self.root, os.fsdecode(cell.replace("\\", "/").encode())))

    def _select_match(self, matches: Sequence[str], split: str | None, location: str) -> str:
        if split and len(matches) > 1:
            directories = (os.path.relpath(os.path.dirname(path), self.root) for path in matches)
            splits = map(split_names.find_split, directories)
            matches = [path for path, other in zip(matches, splits, strict=True) if other == split] or matches
        if len(matches) > 1:
            raise UserError(
                f"{location} could be {matches[0]} or {matches[1]}; write the path in the table, or set --image_dir to "
                "a directory that contains only one of them"
            )
        return matches[0]


def _list_images(directory: str) -> list[str]:
    paths = decoding.find_images([directory])
    mask_paths, _ = masks.find_masks(paths, directory)
    return [path for path in paths if path not in mask_paths]
