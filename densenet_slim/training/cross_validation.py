"""Trains the folds of --num_folds, and predicts each image with the fold that held it out."""

import contextlib
import dataclasses
import functools
import io
import json
import os
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from densenet_slim.checkpoints import loading, storage, training_set
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.inference.predictor import create_predictor
from densenet_slim.tasks.base import RAW_SUFFIX
from densenet_slim.tasks.scoring.statistics import Units
from densenet_slim.training import logger, trainer
from densenet_slim.training.config.options import CrossValidationResult, TrainingResult, TrainOptions
from densenet_slim.training.distribution import create_cluster
from densenet_slim.training.inputs import example_selection
from densenet_slim.training.inputs.examples import Examples
from densenet_slim.training.run_directory import flag_file, resuming
from densenet_slim.utils import files, text
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.outputs import OutputGuard

PREDICTIONS_FILENAME = "out_of_fold.csv"
METRICS_FILENAME = "cross_validation.json"


def train_folds(options: TrainOptions) -> TrainingResult:
    """Starts or resumes each fold in `options.train_dir`/fold<i>, then writes the out-of-fold predictions.

    Raises:
        UserError: As `trainer.train_model` does, or if the directory holds a run without folds.
    """
    train_dir, cluster = files.make_absolute(options.train_dir), create_cluster(options)
    if storage.list_checkpoints(train_dir):
        raise UserError(f"{train_dir} holds a run without folds; omit --num_folds, or use another --train_dir")
    guard = OutputGuard("train", trainer.list_input_paths(options))
    output_paths = [os.path.join(train_dir, filename) for filename in (PREDICTIONS_FILENAME, METRICS_FILENAME)]
    guard.check(output_paths)
    results: list[TrainingResult] = []
    summary = None
    with resuming.lock_directory(train_dir) if cluster.is_chief else contextlib.nullcontext():
        for index in range(options.num_folds or 0):
            directory = os.path.join(train_dir, f"fold{index}")
            logger.info("Fold %d of 0 to %d", index, (options.num_folds or 0) - 1)
            on_start = None if index else functools.partial(flag_file.copy_flag_file, directory, train_dir)
            fold_options = dataclasses.replace(options, train_dir=directory, fold_index=index)
            results.append(trainer.train_model(fold_options, cluster, on_start))
            if results[-1].interrupted:
                break
        signal_number = results[-1].signal_number
        if cluster.is_chief and not signal_number:
            summary = _write_predictions(options, train_dir, results)
            guard.record(output_paths)
    cluster.all_gather(0)  # a worker that exits earlier would abort the chief
    step, stopped_early = sum(result.step for result in results), any(result.stopped_early for result in results)
    checkpoint_path = train_dir if summary else None
    return TrainingResult(train_dir, checkpoint_path, step, None, None, {}, stopped_early, signal_number, summary)


def _write_predictions(options: TrainOptions, train_dir: str, results: list[TrainingResult]) -> CrossValidationResult:
    table, entries = io.StringIO(), []
    for index, (checkpoint, examples, names) in enumerate(_iterate_folds(options, results)):
        task = checkpoint.card.task
        logits = map(create_predictor(checkpoint).compute_logits, examples.iterate_pixels(checkpoint.card.transform))
        fold_scores = task.collect_scores(examples.get_labels(), logits)
        headline = fold_scores.estimate_metrics(Units(np.zeros(len(examples)))).headline
        metrics = {name: each and each.value for name, each in headline.items() if not name.endswith(RAW_SUFFIX)}
        rows = task.iterate_score_rows(fold_scores, names)
        header = next(rows)
        text.write_csv(table, [] if index else [[header[0], "fold", *header[1:]]])
        text.write_csv(table, ([row[0], index, *row[1:]] for row in rows))
        checkpoint_name = os.path.relpath(checkpoint.source, train_dir)
        entries.append({"checkpoint": checkpoint_name, "images": len(examples), "metrics": metrics})
    document: dict[str, Any] = {"format_version": 1, "folds": entries}
    fold_metrics = tuple(entry["metrics"] for entry in document["folds"])
    columns = {name: [row[name] for row in fold_metrics if row.get(name) is not None] for name in fold_metrics[0]}
    means = {name: statistics.fmean(values) for name, values in columns.items() if len(values) > 1}
    deviations = {name: float(np.std(columns[name], ddof=1)) for name in means}
    document |= {"mean": means, "standard_deviation": deviations}
    with storage.convert_write_errors(train_dir), files.write_atomically(train_dir) as staging_directory:
        files.write_bytes(os.path.join(staging_directory, PREDICTIONS_FILENAME), table.getvalue().encode())
        files.write_bytes(os.path.join(staging_directory, METRICS_FILENAME), json.dumps(document, indent=1).encode())
    path = os.path.join(train_dir, PREDICTIONS_FILENAME)
    lines = [f"  {name:<26}{mean:.4f} ({deviations[name]:.4f})" for name, mean in means.items()]
    logger.info("Out of fold, the mean (standard deviation) of %d folds:\n%s", len(results), "\n".join(lines))
    logger.info("Each image's prediction: %s", path)
    return CrossValidationResult(tuple(results), fold_metrics, means, deviations, path)


def _iterate_folds(
    options: TrainOptions, results: list[TrainingResult]
) -> Iterator[tuple[LoadedCheckpoint, Examples, list[str]]]:
    """Yields each fold's model, the examples that it held out, and their names."""
    card = loading.load_checkpoint(results[0].train_dir).card
    records, _ = example_selection.open_records(options, card)
    examples = example_selection.select_all(records, card, options)
    fold_indices = example_selection.assign_folds(card.task, examples, len(results))
    names = [name for part in records.parts for name in part.list_filenames()]
    for index, result in enumerate(results):
        checkpoint = loading.load_checkpoint(result.train_dir)
        held_out = examples.select_subset(fold_indices == index)
        trained_on = training_set.read_training_set(checkpoint.source, checkpoint.card)
        if trained_on is None or trained_on.contains(*held_out.get_hashes()).any():
            raise UserError(f"{checkpoint.source} trained on images of its held-out fold; use another --train_dir")
        yield checkpoint, held_out, [names[record_index] for record_index in held_out.indices]
