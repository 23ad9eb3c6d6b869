"""Images in <class>/ or <split>/<class>/ directories. A split without them may have an annotation file."""

import dataclasses
import os
import pathlib
import re
import unicodedata
from collections.abc import Collection

from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import Manifest, build_file_manifest
from densenet_slim.data.settings import DIRECTORIES, TABLE, DataSettings
from densenet_slim.data.sources import masks, path_patterns, split_names
from densenet_slim.data.sources.tables import csv_file, csv_splits, related_tables, table_discovery
from densenet_slim.tasks.label_parsing import LabelCells
from densenet_slim.utils import outputs
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list

_LAYOUTS = "expected <class>/<image> or <split>/<class>/<image>, a table of labels, or --label_pattern"
# Beside a table, such directories are parts of an archive or patients, and not classes.
_NUMBERED_DIRECTORY = re.compile(r"(.*[\W_])?(images?|imgs?|part|batch|patient|subject|case)[\W_]*\d+", re.I)
_Assignments = dict[str, tuple[str, str]]  # each directory's split and class; either is '' if its path has none


def read_manifest(root: str, settings: DataSettings) -> Manifest:
    """Reads the images under `root`, labeled by --label_pattern, by their directories, or else by tables.

    Class ids follow the sorted directory names of all splits together.

    Raises:
        UserError: There are fewer than two classes, the layout is ambiguous, or an unused file lists the images.
    """
    documents: list[str] = []
    paths, tables = decoding.find_images([root], documents), table_discovery.list_tables(root)
    documents = sorted(path for path in documents if path.lower().endswith(related_tables.DOCUMENT_SUFFIXES))
    if not paths and not (tables and settings.image_dir):
        raise UserError(f"{root} contains no images. Train and eval read records in place, as --dataset_dir")
    mask_paths, uncertain_masks = (set(), {}) if settings.masks == "include" else masks.find_masks(paths, root)
    directories = {path.rpartition(os.sep)[0] for path in paths if path not in mask_paths}
    if overlays := {path for each in directories for path in outputs.list_outputs(each, "classify")}.intersection(
        paths
    ):
        raise UserError(f"{min(overlays)} is a heat map that classify wrote; move its directory out of {root}")
    assignments = {} if settings.label_pattern else _assign_directories(root, directories)
    class_names = {name for _, name in assignments.values() if name}
    has_classes = len(class_names) > 1 and not all(map(_NUMBERED_DIRECTORY.fullmatch, class_names))
    has_table_flags = any(getattr(settings, field.name) for field in settings.list_fields(sources=(TABLE,)))
    has_split_tables = len(set(tables.values()) - {None}) > 1
    if tables and (has_table_flags and has_split_tables or not (has_classes or settings.label_pattern)):
        manifest, used = table_discovery.read_manifest(root, tables, settings.restrict(TABLE, ["masks"]), documents)
        outer_documents = documents
    else:
        mask_paths |= _select_nested_masks(root, uncertain_masks, class_names, settings)
        # A file inside one class, such as its bounding boxes, does not label or split the data set.
        class_parts = [class_names.intersection(os.path.relpath(path, root).split(os.sep)[:-1]) for path in documents]
        outer_documents = [path for path, parts in zip(documents, class_parts, strict=True) if not parts]
        paths, settings = [path for path in paths if path not in mask_paths], settings.restrict(DIRECTORIES)
        manifest, used = _read_directories(root, paths, assignments, tables, outer_documents, settings)
        if mask_paths:
            example = os.path.relpath(min(mask_paths), root)
            message = f"Excluded {len(mask_paths):,} masks, such as {example}; --masks=include keeps them."
            manifest = dataclasses.replace(manifest, messages=[message, *manifest.messages])
    if not settings.split_lists:
        if set(manifest.splits) == {"train"} and masks.IMAGE_DIRECTORY.fullmatch(os.path.basename(root)):
            # `root` is one part of a data set, whose split lists are beside it, as in Food-101's meta/ directory.
            parent = pathlib.Path(root).parent
            siblings = [os.fspath(path) for pattern in ("*.txt", "*/*.txt") for path in parent.glob(pattern)]
            outer_documents = [*outer_documents, *csv_splits.find_lists(siblings)]
        related_tables.check_unused(set(outer_documents).difference(used), used, manifest)
    messages = related_tables.describe_unused(set(documents).difference(used), root)
    return dataclasses.replace(manifest, messages=[*manifest.messages, *messages])


def _read_directories(
    root: str,
    paths: list[str],
    assignments: _Assignments,
    tables: dict[str, str | None],
    documents: list[str],
    settings: DataSettings,
) -> tuple[Manifest, list[str]]:
    """Returns the manifest of images whose paths give their labels, and the tables and lists that it used."""
    if settings.label_pattern:
        labels, table_paths = (
            path_patterns.match_paths("label_pattern", settings.label_pattern, paths, root),
            list[str](),
        )
        splits = [
            _find_path_split(os.path.relpath(path, root), label) for path, label in zip(paths, labels, strict=True)
        ]
        class_names = []
    else:
        annotations, table_paths = _read_annotations(root, assignments, tables)
        pairs = [assignments[path.rpartition(os.sep)[0]] for path in paths]
        labels = [
            split and (name or annotations.get(path, "")) for path, (split, name) in zip(paths, pairs, strict=True)
        ]
        splits, class_names = [split or "train" for split, _ in pairs], sorted(set(labels) - {""})
        _check_class_names(root, class_names)
    splits, lists = csv_splits.apply_split_lists(
        paths, splits, [x for x in documents if x not in table_paths], settings
    )
    cells = LabelCells(root, {"label": labels}, paths.__getitem__, class_names, "none")
    manifest = build_file_manifest(paths, cells, splits, [], root, settings)
    origins = {"Labels": table_paths, "Splits": lists}
    messages = [
        f"{kind} are from {', '.join(os.path.relpath(x, root) for x in each)}" for kind, each in origins.items() if each
    ]
    return dataclasses.replace(manifest, messages=[*messages, *manifest.messages]), table_paths + lists


def _find_path_split(relative_path: str, label: str) -> str:
    directories = (name for name in relative_path.split(os.sep)[:-1] if name != label)
    return next(filter(None, map(split_names.parse_split_directory, directories)), "train")


def _check_class_names(root: str, names: list[str]) -> None:
    if len(names) < 2:
        raise UserError(f"{root} needs at least two class directories and has {len(names)}: {_LAYOUTS}")
    splits = list(map(split_names.parse_split_directory, names))
    if "test" in splits or all(
        split or masks.IMAGE_DIRECTORY.fullmatch(x) for split, x in zip(splits, names, strict=True)
    ):
        raise UserError(
            f"{root}: the directories {format_truncated_list(names)} could be splits or classes. If the class is in "
            "the file name, pass a pattern such as --label_pattern='([a-z_-]+)_\\d+\\.'; if they are classes, pass "
            "--label_pattern='([^/]+)/[^/]+$'"
        )


def _assign_directories(root: str, directories: Collection[str]) -> _Assignments:
    components = {
        path: tuple((path + os.sep)[len(root.rstrip(os.sep)) + 1 :].split(os.sep)[:-1]) for path in directories
    }
    split_directories = _find_split_directories(root, set(components.values()))
    located = {
        path: (split_directories.get(parts[0], "") if parts else "", parts[1:])
        if split_directories
        else ("train", parts)
        for path, parts in components.items()
    }
    # A name such as 'images' is a class only beside other classes of the first split.
    first_split = min({split for split, _ in located.values() if split}, key=lambda s: (s != "train", s), default="")
    first_names = {parts[0] for split, parts in located.values() if parts and split == first_split}
    assignments = {}
    for path, (split, parts) in located.items():
        if parts and not (parts[0] in first_names and len(first_names) > 1):
            is_repeated_split = split_directories and split_names.parse_split_directory(parts[0]) == split
            parts = parts[1:] if is_repeated_split or masks.IMAGE_DIRECTORY.fullmatch(parts[0]) else parts
        assignments[path] = split, unicodedata.normalize("NFC", parts[0]) if parts and split else ""
    return assignments


def _find_split_directories(root: str, directories: set[tuple[str, ...]]) -> dict[str, str]:
    """Maps top-level directories to splits. The result is empty if they are classes, such as 'train' and 'bus'."""
    top_names = {directory[0] for directory in directories if directory}
    split_by_name = {name: split for name in top_names if (split := split_names.parse_split_directory(name))}
    nested_splits = {directory[0] for directory in directories if len(directory) > 1 and directory[0] in split_by_name}
    if len(split_by_name) == len(top_names) or (nested_splits and len(split_by_name) > 1):
        return split_by_name
    if any((top_name,) not in directories for top_name in nested_splits):
        (top_name,) = nested_splits
        raise UserError(
            f"{root}: {top_name!r} could be a split or a class among {format_truncated_list(sorted(top_names))}; "
            "pass its own path if it is a split, or rename it if it is a class"
        )
    return {}


def _select_nested_masks(
    root: str, uncertain_masks: dict[str, list[str]], class_names: Collection[str], settings: DataSettings
) -> set[str]:
    """Returns the images in directories named like masks/ that are inside a class or contain class directories.

    Raises UserError if there are any and --masks is not set.
    """

    def has_class(directory: str) -> bool:
        inner_names = {os.path.relpath(path, directory).split(os.sep)[0] for path in uncertain_masks[directory]}
        return any(name in class_names for name in [*os.path.relpath(directory, root).split(os.sep)[:-1], *inner_names])

    directories = sorted(filter(has_class, uncertain_masks) if class_names else uncertain_masks)
    if directories and not settings.masks:
        raise UserError(f"{directories[0]} could contain masks or examples; pass --masks=exclude or --masks=include")
    return {path for directory in directories for path in uncertain_masks[directory]}


def _read_annotations(
    root: str, assignments: _Assignments, tables: dict[str, str | None]
) -> tuple[dict[str, str], list[str]]:
    """Maps paths to class names for the splits that have a table and no class directory. Also returns those tables."""
    class_names = {name for _, name in assignments.values() if name}
    flat_splits = {split for split, _ in assignments.values()} - {split for split, name in assignments.values() if name}
    annotations, table_paths = dict[str, str](), []
    for split in sorted(flat_splits.intersection(tables.values())):
        table = table_discovery.read_split_table(root, tables, split, DataSettings())
        if split == "test" and all(class_names.isdisjoint(cells) for cells in table.table.columns.values()):
            continue  # The table has no labels, as in a competition.
        manifest, _ = csv_file.build_manifest(table, DataSettings(), splits=[split] * len(table.paths))
        if not (labels := manifest.task.format_cells(manifest.labels).get("label")) or class_names.isdisjoint(labels):
            raise UserError(
                f"{table.table.path} must name one class directory per image, and has the labels "
                f"{format_truncated_list(manifest.task.class_names)}; correct it, or move it out of {root}"
            )
        annotations |= dict(zip(manifest.names, labels, strict=True))
        table_paths.append(table.table.path)
    return annotations, table_paths
