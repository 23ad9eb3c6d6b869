"""The eval command: evaluates one model, or each new checkpoint of a run, and writes the results."""

import contextlib
import dataclasses
from collections.abc import Iterator
from time import monotonic, sleep
from typing import Any

import tensorflow as tf

from densenet_slim.checkpoints import storage
from densenet_slim.checkpoints.importers import resolver
from densenet_slim.checkpoints.model_card import CorruptCheckpointError
from densenet_slim.data import store_factory
from densenet_slim.evaluation import breakdown, prediction, result_files, summaries
from densenet_slim.evaluation.options import EvalOptions
from densenet_slim.evaluation.output_directory import REPORT, OutputDirectory, is_checkpoint_prefix
from densenet_slim.evaluation.selection import Selector
from densenet_slim.inference.predictor import Predictor, open_predictor
from densenet_slim.tasks.base import Task
from densenet_slim.utils import files, progress, text
from densenet_slim.utils.errors import UserError

_POLL_SECONDS = 1.0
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
        loss: The mean cross-entropy or, for regression, Huber loss.
        confidence_intervals: The 95% interval, [low, high], of each headline metric, by its name in `metrics`.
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
    predictor = open_predictor(options.predict_options)
    return _evaluate_predictor(predictor, Selector(options), options)


def _follow_checkpoints(options: EvalOptions) -> EvalResult:
    """Evaluates the newest checkpoint of a training directory, then each later one. It need not exist yet."""
    directory, is_hub_name = files.make_absolute(options.checkpoint_path), resolver.is_hub_name(options.checkpoint_path)
    if not gfile.isdir(directory) and (gfile.exists(directory) or is_checkpoint_prefix(directory) or is_hub_name):
        raise UserError(f"--follow needs a training directory, not --checkpoint_path={options.checkpoint_path}")
    if resolver.list_fold_directories(directory):
        raise UserError(
            f"--follow cannot watch the folds of --checkpoint_path={options.checkpoint_path}; pass one fold"
        )
    store_factory.check_location(options)  # fails before any wait
    selector, result = Selector(options), None
    for prefix in _watch_checkpoints(directory, options.follow_timeout_secs):
        try:
            predictor = open_predictor(dataclasses.replace(options.predict_options, checkpoint_path=prefix))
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
    task, checkpoint = (
        predictor.card.task.select_positive_class(options.positive_class or predictor.card.task.positive_class_name),
        predictor.checkpoint,
    )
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
    averager = breakdown.GroupAverager(task, data.labels, selection.units)
    model_scores = task.collect_scores(data.labels, map(averager.add_batch, scorer.predict(shown_batches)))
    summary, class_rows = summaries.summarize_scores(model_scores, selection.units)
    groups = averager.compute_scores()
    results: dict[str, Any] = {
        **summary,
        "excluded_count": selection.excluded_count,
        "overlap_checked": selection.is_checked,
        "thresholds_fitted_on_data": scorer.is_optimistic,
        "thresholds_cross_fitted": scorer.is_cross_fitted,
        "thresholds_per_image": scorer.has_image_thresholds,
        "positive_class": task.positive_class_name,
        "dataset": output.dataset_title,
        "dataset_id": output.dataset_id,
        "split": split,
        "compute_precision": options.precision,
        **summaries.describe_model(predictor),
        "out_of_fold_count": int((~selection.member_mask.all(0)).sum()),
        "groups": groups and breakdown.summarize_groups(groups),
        "subgroups": breakdown.summarize_subgroups(model_scores, selection.group_hashes, subgroups),
        "classes": class_rows,
    }
    results["warnings"] = task.list_warnings(results)
    _log_summary(task, results, output.path)
    result_files.write_results(output, results, model_scores, selection, groups)
    if options.report:
        from densenet_slim.evaluation.report import rendering  # matplotlib is slow to import

        with output.open_file(REPORT) as file:
            file.write(rendering.render_report(results, model_scores, data, predictor, selection.member_mask))
    output.remove_earlier_outputs()
    progress.print_message(f"Wrote {', '.join(output.filenames)} to {output.path}")
    headline = results.get("accuracy"), results.get("recall_5"), results["loss"], results["confidence_intervals"]
    return EvalResult(output.path, image_count, selection.excluded_count, *headline, results)


def _log_summary(task: Task, results: dict[str, Any], directory: str) -> None:
    """Writes slim's metric lines, the headline metrics and warnings to stderr, and scalar summaries to `directory`."""
    summary = tf.compat.v1.Summary()
    for name, tag in task.summary_tags.items():
        if results[name] is not None:
            progress.print_message(f"{tag}[{results[name]:.9g}]")
            summary.value.add(tag=tag, simple_value=results[name])
    for name, title in task.list_headline_metrics().items():
        interval = results["confidence_intervals"][name]
        bounds = f", 95% interval {interval[0]:.4f} to {interval[1]:.4f}" if interval else ""
        if results[name] is not None:
            progress.print_message(text.escape_unprintable(f"{title}: {results[name]:.4f}{bounds}"))
    for warning in results["warnings"]:
        progress.print_message(text.escape_unprintable(warning))
    writer = tf.summary.create_file_writer(directory, filename_suffix=".eval")
    with contextlib.closing(writer), writer.as_default():
        tf.summary.experimental.write_raw_pb(summary.SerializeToString(), results["step"] or 0)
