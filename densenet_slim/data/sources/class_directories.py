"""Images in <class>/ or <split>/<class>/ directories. A split without them may have an annotation file."""

import dataclasses
import os
import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np

from densenet_slim.data.images import decoding
from densenet_slim.data.manifest import Source, build_file_source, map_class_ids
from densenet_slim.data.options import SourceOptions
from densenet_slim.data.sources import masks, split_names
from densenet_slim.data.sources.tables import csv_file, table_discovery
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list

_LAYOUTS = "expected <class>/<image> or <split>/<class>/<image>, or a table of labels"
# Beside a table, such directories are parts of an archive or patients, and not classes.
_NUMBERED_DIRECTORY = re.compile(r"(.*[\W_])?(images?|imgs?|part|batch|patient|subject|case)[\W_]*\d+", re.I)
_DEFAULT_OPTIONS = SourceOptions()


def read_source(root: str, options: SourceOptions = _DEFAULT_OPTIONS, flag: str = "source") -> Source:
    """Reads the images under `root`, labeled by their directories or, where those are not classes, by tables.

    Class ids follow the sorted class names of all splits together. `flag` is the flag whose value is `root`.

    Raises:
        UserError: There are fewer than two classes, or the layout is ambiguous.
    """
    paths = decoding.find_images([root])
    tables = {} if options.version_1 else table_discovery.list_tables(root)
    if not paths and not (tables and options.csv.image_dir):
        hint = "; train and eval read records in place, as --dataset_dir" if flag == "source" else ""
        raise UserError(f"{root} contains no images{hint or ', records or converted data'}")
    mask_paths, uncertain_masks = masks.find_masks(paths, root)
    if options.version_1 or options.layout.masks == "include":
        mask_paths, uncertain_masks = set(), {}
    paths = [path for path in paths if path not in mask_paths] if mask_paths else paths
    assignments = _assign_directories(root, {path.rpartition(os.sep)[0] for path in paths}, options.version_1)
    class_names = {name for _, name in assignments.values() if name}
    has_classes = len(class_names) > 1 and not all(map(_NUMBERED_DIRECTORY.fullmatch, class_names))
    has_split_tables = len(set(tables.values()) - {None}) > 1
    if tables and (not has_classes or (has_split_tables and options.csv.list_table_flags())):
        return table_discovery.read_source(root, tables, options)
    options.csv.check_unused(f"--{flag} is a CSV", allowed=["group_namespace"])
    if nested_masks := _select_nested_masks(root, uncertain_masks, class_names, options):
        mask_paths |= nested_masks
        paths = [path for path in paths if path not in nested_masks]
    messages = []
    if mask_paths:
        example = os.path.relpath(min(mask_paths), root)
        messages.append(f"Excluded {len(mask_paths):,} masks, such as {example}; --masks=include keeps them.")
    return _build_source(root, paths, assignments, _read_annotations(root, assignments, tables, messages), messages)


def _build_source(
    root: str, paths: list[str], assignments: dict[str, tuple[str, str]], annotations: dict[str, str], notes: list[str]
) -> Source:
    labeled_paths, splits, classes, unlabeled_paths = [], [], [], []
    for path in paths:
        split, class_name = assignments[path.rpartition(os.sep)[0]]
        if split and (class_name := class_name or annotations.get(path, "")):
            labeled_paths.append(path)
            splits.append(split)
            classes.append(class_name)
        else:
            unlabeled_paths.append(path)
    class_names = sorted(set(classes))
    if len(class_names) < 2:
        raise UserError(f"{root} needs at least two class directories and has {len(class_names)}: {_LAYOUTS}")
    if unlabeled_paths:
        examples = format_truncated_list(unlabeled_paths, 3)
        notes = [*notes, f"Excluded {len(unlabeled_paths):,} images that are in no class directory: {examples}"]
    labels = np.array(list(map(map_class_ids(class_names).__getitem__, classes)), np.int64)
    return dataclasses.replace(build_file_source(class_names, labeled_paths, labels, splits, root), messages=notes)


def _assign_directories(root: str, directories: Collection[str], version_1: bool) -> dict[str, tuple[str, str]]:
    """Maps each directory to its split and its class. Either is '' if the path does not state it."""
    components = {
        path: tuple((path + os.sep)[len(root.rstrip(os.sep)) + 1 :].split(os.sep)[:-1]) for path in directories
    }
    split_directories = _find_split_directories(root, set(components.values()), version_1)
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
        if parts and not version_1 and not (parts[0] in first_names and len(first_names) > 1):
            is_repeated_split = split_directories and split_names.parse_split_directory(parts[0]) == split
            parts = parts[1:] if is_repeated_split or masks.IMAGE_DIRECTORY.fullmatch(parts[0]) else parts
        assignments[path] = split, unicodedata.normalize("NFC", parts[0]) if parts and split else ""
    return assignments


def _find_split_directories(root: str, directories: set[tuple[str, ...]], version_1: bool) -> dict[str, str]:
    """Maps top-level directories to splits. The result is empty if they are classes, such as 'train' and 'bus'."""
    top_names = {directory[0] for directory in directories if directory}
    names = (name for name in top_names if not version_1 or name.lower() in split_names.SPLIT_ALIASES)
    split_by_name = {name: split for name in names if (split := split_names.parse_split_directory(name))}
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
    root: str, uncertain_masks: dict[str, list[str]], class_names: Collection[str], options: SourceOptions
) -> set[str]:
    """Returns the images in directories named like masks/ that are inside a class or contain class directories.

    Raises UserError if there are any and --masks is not set.
    """

    def has_class(directory: str) -> bool:
        inner_names = {os.path.relpath(path, directory).split(os.sep)[0] for path in uncertain_masks[directory]}
        return any(name in class_names for name in [*os.path.relpath(directory, root).split(os.sep)[:-1], *inner_names])

    directories = sorted(filter(has_class, uncertain_masks))
    if directories and not options.layout.masks:
        raise UserError(f"{directories[0]} could contain masks or examples; pass --masks=exclude or --masks=include")
    return {path for directory in directories for path in uncertain_masks[directory]}


def _read_annotations(
    root: str, assignments: dict[str, tuple[str, str]], tables: dict[str, str | None], messages: list[str]
) -> dict[str, str]:
    """Maps paths to class names for the splits that have a table and no class directory, and appends to `messages`."""
    class_names = {name for _, name in assignments.values() if name}
    flat_splits = {split for split, _ in assignments.values()} - {split for split, name in assignments.values() if name}
    annotations: dict[str, str] = {}
    for split in sorted(flat_splits.intersection(tables.values())):
        table = table_discovery.read_split_table(root, tables, split, _DEFAULT_OPTIONS)
        if split == "test" and all(class_names.isdisjoint(cells) for cells in table.table.columns.values()):
            continue  # The table has no labels, as in a competition.
        source = csv_file.build_source(table, _DEFAULT_OPTIONS, [split] * len(table.paths))
        if source.labels.ndim > 1 or class_names.isdisjoint(source.class_names):
            raise UserError(
                f"{table.table.path} must name one class directory per image, and has the labels "
                f"{format_truncated_list(source.class_names)}; correct it, or move it out of {root}"
            )
        annotations |= {
            path: source.class_names[label] for path, label in zip(source.names, source.labels, strict=True)
        }
        messages.append(f"The {split} labels are from {os.path.relpath(table.table.path, root)}")
    ignored: Sequence[str] = [path for path in tables if tables[path] not in flat_splits and path.endswith("sv")]
    if ignored:
        messages.append(f"Classes are the directory names. To take labels from {ignored[0]}, pass that path.")
    return annotations
