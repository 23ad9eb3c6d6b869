"""The export command: writes to a staging directory, verifies the result there, and then publishes it."""

import dataclasses
import functools
import importlib
import math
import os
import pathlib

import tensorflow as tf

from densenet_slim.checkpoints import class_mapping, loading, training_set
from densenet_slim.checkpoints.importers import resolver
from densenet_slim.checkpoints.model_card import LoadedCheckpoint, ModelCard
from densenet_slim.data import factory
from densenet_slim.data.identity import IdentitySet
from densenet_slim.data.records import metadata
from densenet_slim.export import samples, verification
from densenet_slim.export.formats import graph_def, timm_directory
from densenet_slim.export.options import ExportOptions
from densenet_slim.export.quantization import quantizer
from densenet_slim.graph import ensembling, folding, nodes
from densenet_slim.inference import ensemble, runtimes
from densenet_slim.utils import files, gpu, progress
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.outputs import OutputGuard

LABELS_SUFFIX = ".labels.txt"
CARD_SUFFIX = training_set.EXPORT_CARD_SUFFIX
_SIDECAR_SUFFIXES = (LABELS_SUFFIX, CARD_SUFFIX, training_set.EXPORT_SUFFIX)
_WRITERS = {"frozen": "frozen_graph", "saved_model": "saved_model", "tflite": "tflite_file", "onnx": "onnx_file"}


@dataclasses.dataclass(frozen=True)
class ExportResult:
    """The result of one export. A GraphDef without weights has only `output_file` and `summary`.

    Attributes:
        output_file: The absolute path of the export.
        summary: A description of the export and its verification, for display.
        labels_file: The path of the class names.
        max_logit_error: The largest absolute difference from the checkpoint's logits.
        latency_seconds: The median duration of one call in the export's runtime.
        agreement: For int8, the fraction of the checkpoint's decisions that the export reproduces.
    """

    output_file: str
    summary: str
    labels_file: str | None = None
    max_logit_error: float | None = None
    latency_seconds: float | None = None
    agreement: float | None = None


@gpu.disable_tf32()
def export_model(options: ExportOptions) -> ExportResult:
    """Writes and verifies an export. After a failure no file remains, and an earlier export is unchanged.

    Raises:
        UserError: If the checkpoint cannot be read, the format does not support its network, verification fails, or
            an output cannot be written or would replace a file that export did not write.
    """
    target = pathlib.Path(os.path.realpath(files.make_absolute(options.output_file)))
    if target.is_dir() and options.resolved_format != "saved_model":
        raise UserError(f"{target} is a directory; --output_file names the file to write")
    if target.exists() and not (target.is_dir() or target.is_file()):
        raise UserError(f"{target} is a device or a pipe; --output_file must name a regular file")
    guard, sidecars = OutputGuard("export", []), [f"{target}{end}" for end in _SIDECAR_SUFFIXES]
    if options.resolved_format == "safetensors":
        sidecars.append(str(target.with_name(timm_directory.CONFIG_FILENAME)))
    try:
        guard.check([str(target), *sidecars])
        with files.write_atomically(str(target.parent), publish_last=[target.name]) as staging_directory:
            path = pathlib.Path(staging_directory, target.name)
            if options.checkpoint_path:
                result = _write_and_verify_export(path, target, os.fspath(options.checkpoint_path), options)
            else:
                result = ExportResult(str(target), graph_def.write_graph_def(path, options))
            size = sum(entry.stat().st_size for entry in (path, *path.rglob("*")) if entry.is_file())
            written = [
                output for output in (str(target), *sidecars) if path.with_name(os.path.basename(output)).exists()
            ]
            for stale_path in set(sidecars).difference(written):  # they describe the export that this one replaces
                pathlib.Path(stale_path).unlink(missing_ok=True)
        guard.record(written)
    except (OSError, tf.errors.OpError) as error:
        raise UserError(f"cannot write {target}: {getattr(error, 'message', error)}") from None
    return dataclasses.replace(result, summary=f"wrote:   {target} ({size / 1e6:.2f} MB)\n{result.summary}")


def _write_and_verify_export(
    path: pathlib.Path, target: pathlib.Path, source: str, options: ExportOptions
) -> ExportResult:
    """Exports the checkpoint `source` to the staging `path`, and describes it by its final path, `target`."""
    format = options.resolved_format
    if format in runtimes.RUNTIME_MODULES:
        runtimes.import_extra(runtimes.RUNTIME_MODULES[format])  # report a missing runtime before any work
    checkpoints, card, trained_on = _load_members(source, options)
    _check_classes(card, options)
    path.with_name(path.name + LABELS_SUFFIX).write_bytes(metadata.format_labels(card.class_names))
    path.with_name(path.name + CARD_SUFFIX).write_text(card.to_json(), "utf-8")
    if trained_on is not None:
        path.with_name(path.name + training_set.EXPORT_SUFFIX).write_bytes(trained_on.to_bytes())
    if format == "safetensors":
        error, summary = timm_directory.write_and_verify_directory(
            path, target, dataclasses.replace(checkpoints[0], card=card), options
        )
        return ExportResult(str(target), summary, f"{target}{LABELS_SUFFIX}", error)
    writer = importlib.import_module(f"densenet_slim.export.formats.{_WRITERS[format]}")
    graphs, tasks = list(map(folding.fold_checkpoint, checkpoints)), [each.card.task for each in checkpoints]
    is_ensemble, batch_size = len(checkpoints) > 1, 1 if options.serving else options.batch_size
    if any(isinstance(x[-1], nodes.UnfoldedNetwork) for x in graphs) and format not in ("frozen", "saved_model"):
        raise UserError(f"--format={format} supports only DenseNets; export {card.spec.name} as frozen or saved_model")
    if options.int8:
        calibration, pixels, split_name = samples.load_int8_samples(options, card)
        progress.print_message(f"Calibrating on {len(calibration)} images")
        graphs = [quantizer.quantize_graph(graph, calibration, writer.MAX_INT8_WEIGHT) for graph in graphs]
    else:
        pixels, split_name = samples.load_float_samples(options, card, max(verification.BATCH_SIZES))
    graph = ensembling.merge_graphs(graphs, tasks, card.task) if is_ensemble else graphs[0]
    writer.write_model(path, graph, card, batch_size)
    interface = _describe_interface(card, batch_size)
    if options.serving:
        from densenet_slim.export.formats import onnx_serving

        added_names = onnx_serving.convert_file(path, card)
        interface |= {"input": onnx_serving.describe_input(card), "also": ", ".join(added_names)}
    exported = runtimes.load_export(str(path), format)
    if options.serving:
        onnx_serving.check_file(path, card, exported, pixels)
    member_logits = [verification.compute_reference_logits(checkpoint, pixels) for checkpoint in checkpoints]
    expected = card.task.combine_logits(member_logits, tasks) if is_ensemble else member_logits[0]
    details = f"on {len(pixels)} {split_name} images"
    if options.int8:
        agreement, error = verification.check_agreement(exported, pixels, expected, options.min_agreement)
        details += f", after calibration on {len(calibration)} others"
        details += f"\nint8:    keeps {agreement:.1%} of the checkpoint's decisions (limit {options.min_agreement:.1%})"
    else:
        max_logit = verification.MAX_ENSEMBLE_LOGIT if is_ensemble else math.inf
        agreement, error = None, verification.check_logits(exported, pixels, expected, max_logit)
    latency = verification.measure_latency(exported, pixels)
    origin = f"the {len(checkpoints)} folds of {source}" if is_ensemble else checkpoints[0].source
    lines = {
        "labels": f"{target}{LABELS_SUFFIX}",
        "card": f"{target}{CARD_SUFFIX}",
        "model": f"{card.spec.name}, from {origin}{', averaged (EMA) weights' * checkpoints[0].averaged}",
        **interface,
        "latency": f"{latency * 1e3:.2f} ms at batch {batch_size or 1} in {exported.runtime}",
        "check": f"largest error of a logit {error:.2g}, {details}",
    }
    summary = "\n".join(f"{title + ':':9}{text}" for title, text in lines.items() if text)
    return ExportResult(str(target), summary, f"{target}{LABELS_SUFFIX}", error, latency, agreement)


def _load_members(source: str, options: ExportOptions) -> tuple[list[LoadedCheckpoint], ModelCard, IdentitySet | None]:
    """Returns the checkpoint or each fold of `source`, the export's card, and what any of them trained on."""
    kind, path = resolver.resolve_path(source)
    is_ensemble = kind == "folds" and options.resolved_format != "safetensors"  # timm loads one network
    member_paths = resolver.list_fold_directories(path) if is_ensemble else [source]
    checkpoints = [loading.load_checkpoint(member_path, options) for member_path in member_paths]
    card = ensemble.combine_cards(path, [each.card for each in checkpoints]) if is_ensemble else checkpoints[0].card
    sets = [training_set.read_training_set(each.source, each.card, options) for each in checkpoints]
    known_sets = [each for each in sets if each is not None]
    trained_on = functools.reduce(IdentitySet.union, known_sets) if len(known_sets) == len(sets) else None
    digest = training_set.compute_digest(trained_on) if trained_on else card.training_set_digest
    return checkpoints, dataclasses.replace(card, run=None, training_set_digest=digest), trained_on


def _describe_interface(card: ModelCard, batch_size: int | None) -> dict[str, str | None]:
    """Returns the lines of the summary by title."""
    batch, activation = batch_size or "N", str(card.task.activation or "in the labels' units")
    if card.task.temperature != 1:
        activation += f" at temperature {card.task.temperature:.3g}"
    return {
        "input": f"{nodes.INPUT}, float32 [{batch}, {', '.join(map(str, card.transform.input_shape))}], pixels 0..255",
        "outputs": f"{nodes.LOGITS}, {nodes.PREDICTIONS} ({activation}), float32 [{batch}, {card.num_classes}]",
        "also": None,
        "label": card.task.describe_decision(),
    }


def _check_classes(card: ModelCard, options: ExportOptions) -> None:
    """Raises UserError if the data set flags, which set the class count in slim, contradict the weights."""
    if options.int8 or not (options.dataset_name or options.dataset_dir):  # calibration needs no labels
        return
    names = factory.get_class_names(card.complete_settings(options))
    background = names[0] == class_mapping.BACKGROUND
    if len(names) - options.labels_offset != card.num_classes and len(names) - background != card.num_classes:
        raise UserError(
            f"--checkpoint_path={options.checkpoint_path} has {card.num_classes} classes, but the data set has "
            f"{len(names) - options.labels_offset}; omit --dataset_name, --dataset_dir and --labels_offset"
        )
