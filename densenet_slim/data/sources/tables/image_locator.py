"""Finds the image file that a table's cell names: by path, by file name, or by id without an extension."""

import collections
import functools
import os
from collections.abc import Sequence

from densenet_slim.data.images import decoding
from densenet_slim.data.sources import masks, split_names
from densenet_slim.data.sources.tables.csv_table import Table, normalize_cell
from densenet_slim.utils.errors import UserError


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


class ImageLocator:
    """Resolves cells below the directory `root`, which is listed at most once, when a cell is not a path."""

    def __init__(self, root: str, can_search: bool = True) -> None:
        self.root, self._can_search = root, can_search

    def has_image(self, cell: str) -> bool:
        """Returns whether `cell` names at least one image."""
        if not cell or "\0" in cell:
            return False
        return (decoding.has_image_extension(cell) and os.path.isfile(self._join(cell))) or bool(self._index.find(cell))

    def resolve_column(self, table: Table, column: str, split: str | None = None) -> list[str]:
        """Returns the path of each row's image. That of a missing image does not exist.

        Among files of one name, the only one in a directory of `split` is selected.

        Raises:
            UserError: A cell is empty or names several files, or no image exists.
        """
        cells = table.columns[column]
        for row, cell in enumerate(cells):
            if not cell or "\0" in cell:
                raise UserError(f"{table.locate_row(row)}: {column!r} contains no path")
        paths = list(map(self._join, cells))
        missing_rows = [row for row, path in enumerate(paths) if not os.path.isfile(path)]
        # Where most cells are paths, a missing file must not be replaced by a namesake in another directory.
        is_searched = self._can_search and 2 * len(missing_rows) >= len(paths)
        unresolved_rows = []
        for row in missing_rows:
            if is_searched and (matches := self._index.find(cells[row])):
                paths[row] = self._select_match(matches, split, f"{table.locate_row(row)}: {cells[row]!r}")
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
        return paths

    @functools.cached_property
    def _index(self) -> SuffixIndex:
        paths = decoding.find_images([self.root]) if self._can_search and os.path.isdir(self.root) else []
        mask_paths, _ = masks.find_masks(paths, self.root)
        return SuffixIndex([path for path in paths if path not in mask_paths])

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
