"""The options and the result of an audit. This module does not import TensorFlow."""

import dataclasses

import numpy as np

from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.data.options import SourceOptions


@dataclasses.dataclass(frozen=True)
class AuditOptions:
    """The flags of `densenet-slim audit`."""

    dataset_dir: str | None = None
    dataset_name: str | None = None
    audit_dir: str | None = None
    checkpoint_path: str = "hf:timm/densenet121.tv_in1k"
    batch_size: int = 32
    precision: str = "auto"
    duplicate_threshold: float | None = None
    max_report_findings: int = 60
    load: LoadOptions = LoadOptions()
    source: SourceOptions = SourceOptions()


@dataclasses.dataclass(frozen=True)
class AuditedImage:
    """One image. `index` is its row in audit.csv and in the arrays of `AuditResult`, from 0."""

    index: int
    path: str  # relative to the data set's source, or '<split>:<record>'
    split: str
    labels: tuple[str, ...]  # its class or, for multi-label data, its positive labels


@dataclasses.dataclass(frozen=True)
class DuplicateSet:
    """Two or more images that are connected by near-duplicate pairs."""

    images: list[AuditedImage]
    similarity: float  # the lowest of the images' similarities to their best match; 1 for equal pixels
    crosses_splits: bool
    has_conflicting_labels: bool


@dataclasses.dataclass(frozen=True)
class LabelError:
    """An image whose label is more likely wrong than right."""

    image: AuditedImage
    probability: float
    action: str  # 'replace' the class with `class_name` or, for multi-label data, 'add' or 'remove' that label
    class_name: str


@dataclasses.dataclass(frozen=True)
class Outlier:
    """An image that is far from all others. `score` is in robust standard deviations."""

    image: AuditedImage
    score: float


@dataclasses.dataclass(frozen=True, eq=False)
class AuditResult:
    """The findings of an audit. Each list has the most important finding first.

    Attributes:
        audit_dir: The directory of audit.csv and audit.html.
        images: Every image, split by split.
        duplicate_sets: The sets of near-duplicates.
        label_errors: The likely wrong labels.
        outliers: The images that resemble no others.
        label_error_probabilities: [images], with NaN where a label could not be checked.
        outlier_scores: [images], all NaN if there are too few images.
        notes: What was not checked and why, and what limits the findings.
    """

    audit_dir: str
    images: list[AuditedImage] = dataclasses.field(repr=False)
    duplicate_sets: list[DuplicateSet] = dataclasses.field(repr=False)
    label_errors: list[LabelError] = dataclasses.field(repr=False)
    outliers: list[Outlier] = dataclasses.field(repr=False)
    label_error_probabilities: np.ndarray = dataclasses.field(repr=False)
    outlier_scores: np.ndarray = dataclasses.field(repr=False)
    notes: list[str]
