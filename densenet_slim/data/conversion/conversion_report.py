"""The messages and report files of a conversion."""

import os
from typing import Any

import numpy as np

from densenet_slim.data.identity import NO_GROUP
from densenet_slim.data.manifest import Manifest
from densenet_slim.data.settings import PER_IMAGE, IntensitySetting, format_intensity_range
from densenet_slim.utils import files
from densenet_slim.utils.progress import format_truncated_list, print_message
from densenet_slim.utils.text import escape_unprintable

SKIPPED_FILENAME = "skipped.txt"
DUPLICATES_FILENAME = "duplicates.txt"
REPORT_TITLES = {
    SKIPPED_FILENAME: "Images skipped as unreadable",
    DUPLICATES_FILENAME: "Images repeated across splits",
}
_MAX_PRINTED_LINES, _MAX_PRINTED_CLASSES = 10, 30


def read_report(directory: str, filename: str) -> list[str]:
    """Returns the lines of a file in REPORT_TITLES, or [] if `directory` lacks it."""
    path = os.path.join(directory, filename)
    return [os.fsdecode(line) for line in files.read_bytes(path).splitlines()] if files.exists(path) else []


def print_messages(manifest: Manifest) -> None:
    """Prints the columns, exclusions and assumptions of `manifest`."""
    for message in manifest.messages:
        print_message(message)


def print_reports(directory: str) -> None:
    """Prints the first lines of each report file in `directory`."""
    for filename, title in REPORT_TITLES.items():
        if lines := read_report(directory, filename):
            heading = f"{title}: {len(lines):,} (all listed in {os.path.join(directory, filename)})"
            print_message("\n  ".join([heading, *lines[:_MAX_PRINTED_LINES]]))


def print_groups(manifest: Manifest, group_hashes: np.ndarray) -> None:
    """Prints what the images are grouped by, given the hash of each row's group, or that nothing groups them."""
    has_group = group_hashes != NO_GROUP
    if not has_group.any():
        print_message(
            "Grouped by nothing: found no patient, lesion, study or slide. If images are related, pass "
            "--group_column or --group_pattern."
        )
        return
    has_dicom_group = has_group.sum() > sum(map(bool, manifest.groups or ()))
    origin = " and ".join(filter(None, [manifest.group_origin, "DICOM PatientID" if has_dicom_group else ""]))
    remainder = "" if has_group.all() else f"; {(~has_group).sum():,} images have none"
    print_message(f"Grouped by {origin}: {len(np.unique(group_hashes[has_group])):,} groups{remainder}")


def print_intensity_range(setting: IntensitySetting) -> None:
    if setting == PER_IMAGE:
        print_message("Scaling each image of over 8 bits by its DICOM window, or else by its own bit depth.")
    elif setting:
        print_message(f"Scaling images of over 8 bits with --intensity_window={format_intensity_range(setting)}")


def print_summary(directory: str, manifest: Manifest, splits: dict[str, np.ndarray], fraction: float) -> None:
    """Prints the classes with their counts, those without a training image, and the size of each of `splits`."""
    task = manifest.task
    descriptions = task.describe_labels(manifest.labels[np.concatenate(list(splits.values()))])
    print_message(
        escape_unprintable(f"{task.describe_outputs()}: {format_truncated_list(descriptions, _MAX_PRINTED_CLASSES)}")
    )
    if "train" in splits:
        absent: Any = (
            np.delete(task.class_names, task.list_memberships(manifest.labels[splits["train"]])[1])
            if task.has_classes
            else []
        )
        if names := [name for name in absent if name != "background"]:
            print_message(f"Classes with no training image: {format_truncated_list(names)}")
        if fraction and "validation" not in splits:
            print_message("There are too few distinct images or groups for a validation split.")
    counts = ", ".join(f"{len(rows):,} {split}" for split, rows in splits.items())
    print_message(f"Wrote {counts} images of {task.describe_outputs()} to {directory}")
