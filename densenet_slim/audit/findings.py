"""Turns the scores of an analysis into ranked findings, notes, and the rows of audit.csv."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from densenet_slim.audit import label_errors, outliers
from densenet_slim.audit.analysis import Analysis
from densenet_slim.audit.options import AuditedImage, AuditResult, DuplicateSet, LabelError, Outlier
from densenet_slim.data.dataset import Dataset
from densenet_slim.tasks.base import Task
from densenet_slim.utils import progress, text

MIN_ERROR_PROBABILITY = 0.5
MIN_OUTLIER_SCORE = 3.5
_WEAK_ACCURACY_FRACTION = 0.5  # of the way from chance to 100%
CSV_COLUMNS = (
    *("path", "split", "label", "findings", "duplicate_set", "duplicate_of", "duplicate_split", "similarity"),
    *("label_error_probability", "suggested_action", "suggested_class", "outlier_score"),
)


def list_images(splits: Sequence[Dataset]) -> list[AuditedImage]:
    """Returns the images of `splits`, in order."""
    images: list[AuditedImage] = []
    for split in splits:
        for path, names in zip(split.list_filenames(), split.task.name_labels(split.labels), strict=True):
            images.append(AuditedImage(len(images), path, split.split, names))
    return images


def collect_findings(directory: str, splits: Sequence[Dataset], analysis: Analysis, notes: list[str]) -> AuditResult:
    """Returns the result for the `analysis` of `splits`. Its notes start with `notes`."""
    images, labels = list_images(splits), np.concatenate([split.labels for split in splits])
    probabilities, task = analysis.labels.probabilities, splits[0].task
    errors = [
        LabelError(
            images[index], float(probabilities[index]), *task.describe_choice(*analysis.labels.corrections[index])
        )
        for index in _rank_above(probabilities, MIN_ERROR_PROBABILITY)
    ]
    scores = analysis.outlier_scores
    return AuditResult(
        directory,
        images,
        _list_duplicate_sets(images, task, labels, analysis),
        errors,
        [Outlier(images[index], float(scores[index])) for index in _rank_above(scores, MIN_OUTLIER_SCORE)],
        probabilities,
        scores,
        [*notes, *_describe_limits(analysis, task, labels)],
    )


def iterate_csv_rows(result: AuditResult, analysis: Analysis) -> Iterator[Sequence[Any]]:
    """Yields CSV_COLUMNS, and then one row per image."""
    yield CSV_COLUMNS
    findings: dict[int, list[str]] = collections.defaultdict(list)
    set_numbers = {}
    for number, duplicate_set in enumerate(result.duplicate_sets, 1):
        for image in duplicate_set.images:
            set_numbers[image.index] = number
            findings[image.index] += ["cross_split_duplicate" if duplicate_set.crosses_splits else "duplicate"]
            findings[image.index] += ["conflicting_labels"] * duplicate_set.has_conflicting_labels
    suggestions = {error.image.index: (error.action, error.class_name) for error in result.label_errors}
    for index in suggestions:
        findings[index].append("label_error")
    for outlier in result.outliers:
        findings[outlier.image.index].append("outlier")
    scores = np.column_stack(
        [analysis.duplicates.similarities, result.label_error_probabilities, result.outlier_scores]
    )
    for image, match, row in zip(result.images, analysis.duplicates.matches, scores, strict=True):
        similarity, probability, outlier_score = (None if np.isnan(value) else float(value) for value in row)
        yield (
            *(image.path, image.split, "|".join(image.labels), " ".join(findings.get(image.index, ()))),
            set_numbers.get(image.index),
            *((result.images[match].path, result.images[match].split) if match >= 0 else (None, None)),
            *(similarity, probability, *suggestions.get(image.index, (None, None)), outlier_score),
        )


def _rank_above(scores: np.ndarray, threshold: float) -> list[int]:
    indices = np.flatnonzero(scores > threshold)
    return indices[np.argsort(-scores[indices], kind="stable")].tolist()


def _list_duplicate_sets(
    images: list[AuditedImage], task: Task, labels: np.ndarray, analysis: Analysis
) -> list[DuplicateSet]:
    """Sets across splits come first, then those with conflicting labels, and then the most similar."""
    members, sets = collections.defaultdict(list), []
    for index in np.flatnonzero(analysis.duplicates.matches >= 0):
        members[analysis.duplicates.set_ids[index]].append(index)
    for indices in members.values():
        set_images, similarity = [images[index] for index in indices], analysis.duplicates.similarities[indices].min()
        crosses_splits = len({image.split for image in set_images}) > 1
        sets.append(DuplicateSet(set_images, float(similarity), crosses_splits, task.has_conflict(labels[indices])))
    return sorted(sets, key=lambda each: (not each.crosses_splits, not each.has_conflicting_labels, -each.similarity))


def _describe_limits(analysis: Analysis, task: Task, labels: np.ndarray) -> Iterator[str]:
    scores, choices = analysis.labels, task.list_choices(labels)
    unit = "images (duplicates, or the images of one group, count once)"
    needed = f"{label_errors.MIN_CLASS_COMPONENTS} {unit} that have it, and as many that do not"
    if not choices.shape[1]:
        yield f"Labels were not checked: that does not apply to {task.title}."
    elif scores.balanced_accuracy is None:
        yield f"Labels were not checked: that needs a class with {needed}."
    else:
        unchecked = [(x, option) for x, option in np.argwhere(~scores.is_checked) if (choices[:, x] == option).any()]
        if names := list(dict.fromkeys(text.truncate_text(task.describe_choice(*each)[1], 40) for each in unchecked)):
            yield f"Labels not checked, because each needs {needed}: {progress.format_truncated_list(names)}."
        chance = 1 / scores.is_checked.sum(1).max()
        if scores.balanced_accuracy < chance + _WEAK_ACCURACY_FRACTION * (1 - chance):
            yield (
                f"The embeddings predict the labels with a balanced accuracy of only {scores.balanced_accuracy:.0%}, "
                "so many wrong labels are missed. A --checkpoint_path trained on similar images finds more."
            )
    if np.isnan(analysis.outlier_scores).all():
        yield f"Outliers were not checked: that needs {outliers.MIN_COMPONENTS} {unit}."
