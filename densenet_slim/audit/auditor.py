"""The audit command: embeds every image of a data set, runs the checks, and writes the findings and a manifest."""

import os
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from densenet_slim.audit import analysis, embedding, findings, regrouping, report
from densenet_slim.audit.options import AuditOptions, AuditResult
from densenet_slim.checkpoints import loading, training_set
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.data import factory
from densenet_slim.data.conversion import manifest_file
from densenet_slim.data.dataset import Dataset
from densenet_slim.utils import files, progress, text
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import format_image_size
from densenet_slim.utils.outputs import OutputGuard

CSV_FILENAME, REPORT_FILENAME, MANIFEST_FILENAME = "audit.csv", "audit.html", "manifest.csv"


@files.convert_io_errors()
def audit_dataset(options: AuditOptions) -> AuditResult:
    """Audits all labeled splits of a data set, and writes the files that docs/audit.md describes.

    Raises:
        UserError: If the data or the model cannot be read, the model is an export, or an output cannot be written or
            would replace a file that audit did not write.
    """
    checkpoint = loading.load_checkpoint(
        options.checkpoint_path, options.extract(LoadOptions, label_mode=None), needs_task=False
    )
    splits = _open_splits(options)
    title = (
        os.path.basename(files.make_absolute(options.dataset_dir).rstrip("/"))
        if options.dataset_dir
        else splits[0].name
    )
    directory = files.make_absolute(options.audit_dir or f"audit_{title.removesuffix('.csv').replace('/', '_')}")
    guard = OutputGuard("audit", [checkpoint.source, *splits[0].input_paths])
    paths = [os.path.join(directory, filename) for filename in (CSV_FILENAME, REPORT_FILENAME)]
    guard.check([*paths, manifest_path := os.path.join(directory, MANIFEST_FILENAME)])
    checkpoint = embedding.adapt_transform(checkpoint, splits, keep_size=options.image_size is not None)
    notes = _describe_training_overlap(checkpoint, splits)
    try:
        manifest = None if files.is_remote(directory) else regrouping.read_source_manifest(splits)
    except UserError as error:
        manifest, notes = None, [*notes, f"{MANIFEST_FILENAME} was not written: {error}."]
    image_size = format_image_size(checkpoint.card.transform.size)

    with files.write_atomically(directory) as staging_directory:  # first, so that an unwritable path fails early
        image_count = sum(split.num_samples for split in splits)
        progress.print_message(f"Embedding {image_count:,} images with {checkpoint.source} at {image_size} pixels")
        arrays = embedding.embed_splits(checkpoint, splits, options.batch_size, options.precision, options.backend)
        scores = analysis.analyze_images(arrays, options.duplicate_threshold)
        result = findings.collect_findings(directory, splits, scores, notes)
        with tf.io.gfile.GFile(os.path.join(staging_directory, CSV_FILENAME), "w") as file:
            text.write_csv(file, findings.iterate_csv_rows(result, scores))
        page = report.render_report(
            result,
            splits,
            options.max_report_findings,
            title=title,
            model=os.path.basename(checkpoint.source),
            image_size=image_size,
            balanced_accuracy=scores.labels.balanced_accuracy,
            has_outlier_scores=not np.isnan(scores.outlier_scores).all(),
        )
        files.write_bytes(os.path.join(staging_directory, REPORT_FILENAME), page.encode())
        guard.check(paths)  # a reviewer may have edited the last audit.csv meanwhile
    guard.record(paths)
    _print_summary(result)
    if manifest:
        manifest_file.write_manifest(
            regrouping.merge_duplicate_groups(manifest, result, scores.component_ids), manifest_path, guard
        )
    return result


def _open_splits(options: AuditOptions) -> list[Dataset]:
    """Opens every labeled split, with train first."""
    if not (reader := factory.open_reader(options)).split_names:
        raise UserError(f"--dataset_dir={options.dataset_dir} has no labeled split")
    return list(map(reader.open_split, sorted(reader.split_names, key=lambda split: split != "train")))


def _describe_training_overlap(checkpoint: LoadedCheckpoint, splits: Sequence[Dataset]) -> list[str]:
    trained_on = training_set.read_training_set(checkpoint.source, checkpoint.card)
    if trained_on is None:
        return []
    count = sum(trained_on.contains(split.content_hashes, split.group_hashes).sum() for split in splits)
    note = f"--checkpoint_path trained on {count:,} of these images, so wrong labels that it memorized are missed."
    return [note] if count else []


def _print_summary(result: AuditResult) -> None:
    cross_split_count = sum(each.crosses_splits for each in result.duplicate_sets)
    for line in (
        f"Duplicate sets: {len(result.duplicate_sets):,} ({cross_split_count:,} across splits). "
        f"Likely wrong labels: {len(result.label_errors):,}. Outliers: {len(result.outliers):,}.",
        *result.notes,
        f"Wrote {CSV_FILENAME} and {REPORT_FILENAME} to {result.audit_dir}",
    ):
        progress.print_message(line)
