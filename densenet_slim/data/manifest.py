"""The one description of a source: a table of each image's path, labels, split and group."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from densenet_slim import tasks
from densenet_slim.data import identity
from densenet_slim.data.settings import DataSettings
from densenet_slim.tasks.base import Task
from densenet_slim.tasks.label_parsing import BLANK, LabelCells
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.text import normalize_cell

CHUNK_SIZE = 8  # rows per task of the thread pool
UNLISTED = ""  # the split of an image that the split lists omit


@dataclasses.dataclass(frozen=True, eq=False)
class Manifest:
    """A table with one row per image.

    Attributes:
        names: The path of each image, or '' where it has none.
        read_row: Returns a row's path, encoded bytes, or pixels. It is thread-safe.
        groups: Rows of one group stay in one split. '' is no group.
        digest: A hash of the files' listing or contents.
        messages: What the reader selected and excluded.
        root: The directory that stored names are relative to.
        file_status: The `files.stat_files` of the files whose contents `digest` does not cover.
        group_origin: What `groups` were read from, for the summary.
        settings: Those that the source was read with.
    """

    task: Task
    names: Sequence[str]
    labels: np.ndarray
    splits: Sequence[str]
    read_row: Callable[[int], str | bytes | np.ndarray]
    groups: Sequence[str] | None = None
    digest: str = ""
    messages: Sequence[str] = ()
    root: str = ""
    file_status: np.ndarray = dataclasses.field(default_factory=lambda: files.stat_files([]))
    group_origin: str = ""
    settings: DataSettings = DataSettings()

    def get_relative_name(self, row: int) -> str:
        """Returns the path of `row` relative to `root`, or '' if it has none."""
        return self.names[row].removeprefix(os.path.join(self.root, ""))

    def compute_group_hashes(self) -> np.ndarray:
        """Returns uint64 [rows], the hash of each row's group."""
        return identity.hash_groups(self.groups or [""] * len(self.labels), self.settings.group_namespace)

    def describe_row(self, row: int) -> str:
        """Returns the path of `row`, or its split and index if it has no path."""
        return self.get_relative_name(row) or f"{self.splits[row]} image {row - self.splits.index(self.splits[row])}"

    def iterate_csv_rows(self, directory: str) -> Iterator[Sequence[str]]:
        """Yields the header and the rows of a CSV in `directory`. Paths below that directory are relative."""
        columns = self.task.format_cells(self.labels)
        paths = (name.removeprefix(os.path.join(directory, "")).replace(os.sep, "/") for name in self.names)
        yield ["path", *columns, "split", "group"]
        groups = self.groups or [""] * len(self.labels)
        cells = (group if parse_group(group.strip(), is_manifest=True) == group else f"'{group}" for group in groups)
        yield from zip(paths, *columns.values(), self.splits, cells, strict=True)

    def list_csv_flags(self) -> list[str]:
        """Returns the flags without which that CSV is not read as this manifest."""
        cells, flags = LabelCells("", self.task.format_cells(self.labels), str), []
        try:
            task = tasks.parse_labels(cells, None).task
            is_detected = type(task) is type(self.task) and set(task.class_names) == set(self.task.class_names)
        except UserError:
            is_detected = False
        if not is_detected:
            flags = [f"--label_mode={self.task.name}"]
            flags += ["--label_separator=none"] * (list(cells.columns) == ["label"])
            flags += ["--blank_labels=mask"] * (len(cells.columns) > 1 and self.task.has_classes)
        flags += [f"--group_namespace={self.settings.group_namespace}"] * bool(self.settings.group_namespace)
        flags += [f"--intensity_window={','.join(self.settings.intensity_window or ())}"] * bool(
            self.settings.intensity_window
        )
        return flags + ["--group_column=none"] * (not self.settings.detects_groups)


def parse_group(cell: str, is_manifest: bool) -> str:
    """Returns the group id in a table's `cell`, or ''. In a manifest, an id after an apostrophe is kept as written."""
    if is_manifest and cell.startswith("'"):
        return cell[1:]
    return "" if cell.lower() in BLANK else normalize_cell(cell)


def build_file_manifest(
    paths: Sequence[str],
    cells: LabelCells,
    splits: Sequence[str],
    groups: Sequence[str],
    root: str,
    settings: DataSettings,
) -> Manifest:
    """Returns the labeled rows, sorted by path. Several rows for one image become one.

    `paths`, `cells`, `splits` and, unless it is empty, `groups` have an entry for each row.

    Raises:
        UserError: If a label is invalid, or the rows of one image contradict each other.
    """
    task, labels, is_labeled, messages = tasks.parse_labels(cells, settings.label_mode)
    row_by_key: dict[tuple[str, str], int] = {}
    excluded: dict[str, list[int]] = {"have no label": [], "repeat an earlier row": [], "no split list names": []}
    for row, key in enumerate(zip(paths, splits, strict=True)):
        if splits[row] == UNLISTED or not is_labeled[row]:
            excluded["have no label" if splits[row] else "no split list names"].append(row)
        elif (first_row := row_by_key.setdefault(key, row)) == row:
            continue
        elif np.array_equal(labels[first_row], labels[row], equal_nan=True):
            excluded["repeat an earlier row"].append(row)
        elif (merged := task.merge_labels(labels[first_row], labels[row])) is not None:
            labels[first_row] = merged
        else:
            raise UserError(
                f"{cells.locate_row(row)}: {paths[row]} has another label at {cells.locate_row(first_row)}; correct "
                "one, or pass --label_mode=multi if an image has the classes of all its rows"
            )
    for reason, rows in excluded.items():
        examples = "; ".join(cells.locate_row(row).removeprefix(os.path.join(root, "")) for row in rows[:3])
        messages = [*messages, f"Excluded {len(rows):,} rows that {reason}, such as {examples}"] if rows else messages
    rows = [row_by_key[key] for key in sorted(row_by_key)]
    if not (names := [paths[row] for row in rows]):
        raise UserError(f"{cells.path} has no labeled image in any split")
    status, prefix = files.stat_files(names), os.path.join(root, "")
    return Manifest(
        task,
        names,
        labels[rows],
        [splits[row] for row in rows],
        names.__getitem__,
        [groups[row] for row in rows] if groups else None,
        files.compute_listing_digest(names, root, status),
        messages,
        root if all(name.startswith(prefix) for name in names) else os.path.dirname(os.path.commonprefix(names)),
        status,
        settings=settings,
    )
