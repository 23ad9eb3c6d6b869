"""Finds near-duplicates, likely wrong labels and outliers in a data set, without training.

  densenet-slim audit --dataset_dir=photos
  densenet-slim audit --dataset_dir=labels.csv --group_column=patient --audit_dir=review

docs/audit.md describes the checks and the outputs.
"""

import dataclasses

from densenet_slim.audit.options import AuditOptions, AuditResult
from densenet_slim.backends import BACKEND_NAMES
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.cli.convert import SourceFlags
from densenet_slim.cli.settings import ModelSettings, Path, define
from densenet_slim.inference.options import PRECISIONS
from densenet_slim.transforms.image_size import ImageSize


@dataclasses.dataclass(kw_only=True)
class Flags(ModelSettings, SourceFlags):
    dataset_dir: Path | None = define(None, "Converted data, slim's records, class directories or a CSV.")
    dataset_name: str | None = define(None, "Needed only for slim's own records, and for tfds:NAME.")
    audit_dir: Path | None = define(None, "The output directory. Unless given: audit_<name of the data set>.")
    checkpoint_path: Path = define(AuditOptions.checkpoint_path, "A train_dir, a checkpoint, weights or hf:OWNER/NAME.")
    image_size: ImageSize | None = define(None, "A side or HxW. Unless given: the model's, or 160 for small images.")
    batch_size: int = define(AuditOptions.batch_size, "Images per batch.", 1)
    backend: str = define("auto", "The kernels to compute with; auto suits the hardware.", choices=BACKEND_NAMES)
    precision: str = define(AuditOptions.precision, "auto is the fastest that the hardware has.", choices=PRECISIONS)
    duplicate_threshold: float | None = define(
        None, "The lowest similarity of near-duplicates. Unless given: 0.9, and up to 0.99 among look-alikes.", 0.5, 1
    )
    max_report_findings: int = define(AuditOptions.max_report_findings, "Findings of each kind in audit.html.", 1)


def run(flags: Flags) -> AuditResult:
    """Audits a data set, writes audit.csv and audit.html to `audit_dir`, and returns the findings."""
    load, source = flags.build_options(LoadOptions), flags.build_source_options()
    options = flags.build_options(AuditOptions, load=load, source=source)
    _check_inputs(options)
    from densenet_slim.audit import auditor

    return auditor.audit_dataset(options)


def _check_inputs(options: AuditOptions) -> None:
    """Raises the auditor's errors for a mistyped path or name, without importing TensorFlow."""
    from densenet_slim.cli import early_checks
    from densenet_slim.data import store_factory
    from densenet_slim.inference import runtimes

    if runtimes.detect_format(options.checkpoint_path):  # the auditor rejects this first
        return
    store_factory.check_location(options.dataset_name, options.dataset_dir, options.source)
    store_factory.check_source_flags(options.dataset_name, options.dataset_dir, options.source)
    early_checks.check_weights(options.checkpoint_path, options.load)


main = run
