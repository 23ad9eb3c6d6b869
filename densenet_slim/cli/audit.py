"""Finds near-duplicates, likely wrong labels and outliers in a data set, without training.

  densenet-slim audit --dataset_dir=photos
  densenet-slim audit --dataset_dir=labels.csv --group_column=patient --audit_dir=review

docs/audit.md describes the checks and the outputs.
"""

from densenet_slim.audit.options import AuditOptions, AuditResult
from densenet_slim.cli import early_checks
from densenet_slim.data import store_factory

Options = AuditOptions


def run(options: Options) -> AuditResult:
    """Audits a data set, writes audit.csv, audit.html and manifest.csv to `audit_dir`, and returns the findings."""
    store_factory.check_location(options)
    early_checks.check_model(options.checkpoint_path, options)
    store_factory.check_source_flags(options)
    from densenet_slim.audit import auditor

    return auditor.audit_dataset(options)


main = run
