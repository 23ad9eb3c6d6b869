"""The options and the result of an audit. This module does not import TensorFlow."""

import dataclasses

import numpy as np

from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.data.settings import DatasetOptions
from densenet_slim.inference.options import HARDWARE, ComputeSettings, define_precision
from densenet_slim.utils.settings import COMMON, Path, define


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuditOptions(ComputeSettings, LoadOptions, DatasetOptions):
    """`label_mode` describes the data, since only the model's features are used."""

    audit_dir: Path | None = define(None, "The output directory. Default: audit_<name of the data set>.", group=COMMON)
    checkpoint_path: Path = define("hf:timm/densenet121.tv_in1k", "The weights that embed the images.", group=COMMON)
    duplicate_threshold: float | None = define(
        None, "The lowest similarity of near-duplicates. Default: 0.9, and up to 0.99 among look-alikes.", 0.5, 1
    )
    max_report_findings: int = define(60, "Findings of each kind in audit.html.", 1)
    batch_size: int = define(32, "Images per batch.", 1, group=HARDWARE)
    precision: str = define_precision("auto")


@dataclasses.dataclass(frozen=True)
class AuditedImage:
    """One image. `index` is its row in audit.csv and in the arrays of `AuditResult`, from 0."""

    index: int
    path: str  # relative to the data set's source, or '<split>:<record>'
    split: str
    labels: tuple[str, ...]  # its class, its positive labels, or its targets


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
