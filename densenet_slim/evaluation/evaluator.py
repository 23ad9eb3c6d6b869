"""The eval command: evaluates one model, or each new checkpoint of a run, and writes the results."""

import contextlib
import dataclasses
from collections.abc import Iterator
from time import monotonic, sleep
from typing import Any

import tensorflow as tf

from densenet_slim.checkpoints import storage
from densenet_slim.checkpoints.model_card import CorruptCheckpointError
from densenet_slim.data import factory
from densenet_slim.evaluation import breakdown, prediction, result_files, scores, summaries
from densenet_slim.evaluation.figures import OPERATING_FIGURES
from densenet_slim.evaluation.options import EvalOptions
from densenet_slim.evaluation.output_directory import REPORT, OutputDirectory, is_checkpoint_prefix
from densenet_slim.evaluation.selection import Selector
from densenet_slim.inference import ensemble
from densenet_slim.inference.predictor import Predictor, open_predictor
from densenet_slim.utils import files, progress
from densenet_slim.utils.errors import UserError

_POLL_SECONDS = 1.0
_TAGS = {"accuracy": "eval/Accuracy", "recall_5": "eval/Recall_5"}  # slim's
_MULTI_LABEL_TAGS = _TAGS | {"auroc": "eval/AUROC", "average_precision": "eval/AveragePrecision"}
gfile = tf.io.gfile


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """The result of one evaluation. A metric is None where it is undefined.

    Attributes:
        eval_dir: The directory of the output files.
        count: The number of images evaluated.
        excluded_count: The number of images left out because the model trained on them or on their group.
        accuracy: Top-1 accuracy or, for a multi-label model, the fraction of labels that are correct.
        recall_5: Top-5 accuracy.
        loss: The mean cross-entropy.
        confidence_intervals: The 95% interval, [low, high], of each headline figure, by its name in `metrics`.
        metrics: The content of metrics.json.
    """

    eval_dir: str
    count: int
    excluded_count: int
    accuracy: float | None
    recall_5: float | None
    loss: float | None
    confidence_intervals: dict[str, list[float] | None] = dataclasses.field(repr=False)
    metrics: dict[str, Any] = dataclasses.field(repr=False)


def evaluate_model(options: EvalOptions) -> EvalResult:
    """Evaluates a model on a data set, and writes the files that docs/evaluation.md describes.

    With `options.follow`, it evaluates each new checkpoint until the timeout, and returns the last result.

    Raises:
        UserError: If the model or the data cannot be read, their classes differ, or an output cannot be written.
    """
    if options.follow:
        return _follow_checkpoints(options)
    predictor = open_predictor(options.checkpoint_path, options.load, options.precision)
    return _evaluate_predictor(predictor, Selector(options), options)


def _follow_checkpoints(options: EvalOptions) -> EvalResult:
    """Evaluates the newest checkpoint of a training directory, then each later one. It need not exist yet."""
    directory, is_hub_name = files.make_absolute(options.checkpoint_path), str(options.checkpoint_path)[:3] == "hf:"
    if not gfile.isdir(directory) and (gfile.exists(directory) or is_checkpoint_prefix(directory) or is_hub_name):
        raise UserError(f"--follow needs a training directory, not --checkpoint_path={options.checkpoint_path}")
    if ensemble.list_fold_directories(directory):
        raise UserError(
            f"--follow cannot watch the folds of --checkpoint_path={options.checkpoint_path}; pass one fold"
        )
    factory.list_split_names(options.dataset_name, options.dataset_dir or "", options.source)  # fails before any wait
    selector, result = Selector(options), None
    for prefix in _watch_checkpoints(directory, options.follow_timeout_secs):
        try:
            predictor = open_predictor(prefix, options.load, options.precision)
        except UserError as error:
            if is_checkpoint_prefix(prefix) and not isinstance(error, CorruptCheckpointError):
                raise
            progress.print_message(f"skipped: {error}")  # corrupt, or deleted by the trainer since it was listed
            continue
        result = _evaluate_predictor(predictor, selector, options)
    if result is None:
        raise UserError(f"no checkpoint in {directory} after {options.follow_timeout_secs:g} seconds")
    return result


def _watch_checkpoints(directory: str, timeout: float | None) -> Iterator[str]:
    seen = set(storage.list_checkpoints(directory)[1:])
    while True:
        progress.print_message(f"Watching {directory} for a new checkpoint")
        start = monotonic()
        while not (new := [prefix for prefix in storage.list_checkpoints(directory) if prefix not in seen]):
            if timeout is not None and monotonic() - start >= timeout:
                return
            sleep(_POLL_SECONDS)
        seen.update(new)
        yield from reversed(new)


def _evaluate_predictor(predictor: Predictor, selector: Selector, options: EvalOptions) -> EvalResult:
    card, checkpoint = predictor.card, predictor.checkpoint
    positive_class = summaries.find_positive_class(predictor, options.positive_class)
    selection = selector.select(predictor)
    data, split, image_count = selection.examples, selection.split_name, len(selection.examples.labels)
    subgroups = breakdown.read_subgroups(options, data.names)
    output = OutputDirectory(options, predictor, selection)
    averaged = " (averaged weights)" if checkpoint and checkpoint.averaged else ""
    progress.print_message(f"Scoring {predictor.source}{averaged} on {image_count:,} images of {split}")
    if selection.excluded_count:
        progress.print_message(
            f"Left out {selection.excluded_count:,} images: the model trained on them or their group."
        )
    scorer = prediction.Scorer(predictor, selection)
    if scorer.is_optimistic:
        progress.print_message("The thresholds were fitted on validation data, so its F1 and accuracy are optimistic.")

    batches = data.iterate_batches(options.batch_size, options.num_preprocessing_threads)
    shown_batches = progress.show_progress(batches, -(-image_count // options.batch_size), "scoring", "batch")
    averager = breakdown.GroupAverager(card, data.labels, selection.units)
    model_scores = scores.reduce_batches(card, data.labels, map(averager.add_batch, scorer.predict(shown_batches)))
    summary, class_rows = summaries.summarize_scores(model_scores, selection.units, positive_class)
    groups = averager.compute_scores()
    results: dict[str, Any] = {
        **summary,
        "excluded_count": selection.excluded_count,
        "overlap_checked": selection.is_checked,
        "thresholds_fitted_on_data": scorer.is_optimistic,
        "thresholds_cross_fitted": scorer.is_cross_fitted,
        "positive_class": None if positive_class is None else card.class_names[positive_class],
        "dataset": output.dataset_title,
        "dataset_id": output.dataset_id,
        "split": split,
        "compute_precision": options.precision,
        **summaries.describe_model(predictor),
        "out_of_fold_count": int((~selection.member_mask.all(0)).sum()),
        "groups": groups and breakdown.summarize_groups(groups, positive_class),
        "subgroups": breakdown.summarize_subgroups(model_scores, selection.group_hashes, subgroups, positive_class),
        "classes": class_rows,
    }
    _log_summary(results, output.path)
    result_files.write_results(output, results, model_scores, selection, groups)
    if options.report:
        from densenet_slim.evaluation.report import rendering  # matplotlib is slow to import

        with output.open_file(REPORT) as file:
            file.write(rendering.render_report(results, model_scores, data, predictor, selection.member_mask))
    output.remove_earlier_outputs()
    progress.print_message(f"Wrote {', '.join(output.filenames)} to {output.path}")
    headline = results["accuracy"], results["recall_5"], results["loss"], results["confidence_intervals"]
    return EvalResult(output.path, image_count, selection.excluded_count, *headline, results)


def _log_summary(results: dict[str, Any], directory: str) -> None:
    """Writes slim's metric lines to stderr, and its scalar summaries to `directory`."""
    summary = tf.compat.v1.Summary()
    for name, tag in (_MULTI_LABEL_TAGS if results["multi_label"] else _TAGS).items():
        if results[name] is not None:
            progress.print_message(f"{tag}[{results[name]:.9g}]")
            summary.value.add(tag=tag, simple_value=results[name])
    for name in ("accuracy", "auroc", *OPERATING_FIGURES):
        if interval := results["confidence_intervals"].get(name):
            progress.print_message(f"{name} {results[name]:.4f}, 95% interval {interval[0]:.4f} to {interval[1]:.4f}")
    writer = tf.summary.create_file_writer(directory, filename_suffix=".eval")
    with contextlib.closing(writer), writer.as_default():
        tf.summary.experimental.write_raw_pb(summary.SerializeToString(), results["step"] or 0)
