"""The messages and report files of a conversion."""

import os

import numpy as np

from densenet_slim.data.identity import NO_GROUP
from densenet_slim.data.manifest import Source
from densenet_slim.utils import files
from densenet_slim.utils.progress import format_truncated_list, print_message

SKIPPED_FILENAME = "skipped.txt"
DUPLICATES_FILENAME = "duplicates.txt"
REPORT_TITLES = {
    SKIPPED_FILENAME: "Images skipped as unreadable",
    DUPLICATES_FILENAME: "Images repeated across splits",
}
_MAX_PRINTED_LINES = 10


def read_report(directory: str, filename: str) -> list[str]:
    """Returns the lines of a file in REPORT_TITLES, or [] if `directory` lacks it."""
    path = os.path.join(directory, filename)
    return [os.fsdecode(line) for line in files.read_bytes(path).splitlines()] if files.exists(path) else []


def print_messages(source: Source) -> None:
    """Prints the columns, exclusions and assumptions of `source`."""
    for message in source.messages:
        print_message(message)


def print_reports(directory: str) -> None:
    """Prints the first lines of each report file in `directory`."""
    for filename, title in REPORT_TITLES.items():
        if lines := read_report(directory, filename):
            heading = f"{title}: {len(lines):,} (all listed in {os.path.join(directory, filename)})"
            print_message("\n  ".join([heading, *lines[:_MAX_PRINTED_LINES]]))


def print_groups(source: Source, group_hashes: np.ndarray) -> None:
    """Prints what the images are grouped by, given the hash of each row's group, or that nothing groups them."""
    has_group = group_hashes != NO_GROUP
    if not has_group.any():
        print_message(
            "Grouped by nothing: found no patient, lesion, study or slide. If images are related, pass "
            "--group_column or --group_pattern."
        )
        return
    has_dicom_group = has_group.sum() > sum(map(bool, source.groups or ()))
    origin = " and ".join(filter(None, [source.group_origin, "DICOM PatientID" if has_dicom_group else ""]))
    remainder = "" if has_group.all() else f"; {(~has_group).sum():,} images have none"
    print_message(f"Grouped by {origin}: {len(np.unique(group_hashes[has_group])):,} groups{remainder}")


def print_summary(directory: str, source: Source, splits: dict[str, np.ndarray], fraction: float) -> None:
    """Prints the size of each split, given its rows, and the classes without a training image."""
    if "train" in splits:
        labels = source.labels[splits["train"]]
        present_ids = np.flatnonzero((labels == 1).any(axis=0)) if labels.ndim == 2 else labels
        if empty_classes := [name for name in np.delete(source.class_names, present_ids) if name != "background"]:
            print_message(f"Classes with no training image: {format_truncated_list(empty_classes)}")
        if fraction and "validation" not in splits:
            print_message("There are too few distinct images or groups for a validation split.")
    counts = ", ".join(f"{len(rows):,} {split}" for split, rows in splits.items())
    kind = "labels (multi-label)" if source.labels.ndim == 2 else "classes"
    print_message(f"Wrote {counts} images of {len(source.class_names):,} {kind} to {directory}")
