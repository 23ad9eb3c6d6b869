"""Loads weights and their model card from any --checkpoint_path.

Modules that import TensorFlow are imported only for the formats and options that need them.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Callable

import numpy as np
from absl import logging

from densenet_slim import tasks
from densenet_slim.checkpoints import storage, topology
from densenet_slim.checkpoints.importers import assembly, resolver, timm_weights
from densenet_slim.checkpoints.model_card import CorruptCheckpointError, LoadedCheckpoint, ModelCard
from densenet_slim.checkpoints.options import LoadOptions, ModelSettings
from densenet_slim.data.sources.tables import csv_table
from densenet_slim.nets.specs import NAMED_SPECS, NetworkSpec, SlimSpec
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import ImageSize, format_image_size, to_shape
from densenet_slim.utils.progress import print_message

_DENSENET_VARIABLE = re.compile(f".*/(weights|biases|gamma|beta|moving_mean|moving_variance)({storage.EMA_SUFFIX})?")
_DEFAULT_OPTIONS = LoadOptions()
_TRAINING_STATE = re.compile(r".*/(Adadelta|Adagrad|Adam|Ftrl|Momentum|Muon|RMSProp)(_1)?|loss_scale|has_model_card")
_PYTORCH_IMPORTERS: dict[str, Callable[[str, bool], LoadedCheckpoint]] = {
    "hub": timm_weights.import_timm_repository,
    "safetensors": timm_weights.import_safetensors_file,
    "pytorch": timm_weights.import_pytorch_file,
}


def load_checkpoint(
    path: str | os.PathLike[str], options: LoadOptions = _DEFAULT_OPTIONS, needs_task: bool = True
) -> LoadedCheckpoint:
    """Like `load_weights`, but raises UserError if a variable is absent or, with `needs_task`, the task unknown."""
    checkpoint = _load_with_options(path, options)
    card = checkpoint.card
    if checkpoint.classifier_error:
        raise UserError(f"{checkpoint.source} can only be fine-tuned: {checkpoint.classifier_error}")
    if not card.class_names:
        raise UserError(f"{checkpoint.source} has no classifier; fine-tune it first with train_image_classifier.py")
    if needs_task and not (checkpoint.declares_task or options.label_mode):
        raise UserError(
            f"{checkpoint.source} does not say what its {card.num_classes} outputs are; pass --label_mode=single for a "
            "softmax over classes, --label_mode=multi for a sigmoid on each, or --label_mode=regression"
        )
    settings = card.run["settings"] if card.run else {}
    if (
        needs_task
        and not card.task.thresholds
        and (settings.get("target_sensitivity") or settings.get("target_specificity"))
    ):
        raise CorruptCheckpointError(
            f"{checkpoint.source} lacks the run's operating point, which is fitted to the weights of a validation; "
            f"use the run's {storage.BEST_DIRECTORY}/ directory, or resume it to its next validation"
        )
    if card.run is None or isinstance(card.spec, SlimSpec):  # a SlimSpec's function can change after training
        shapes = _get_variable_shapes(card)
        assembly.check_shapes(checkpoint.source, checkpoint.weights, shapes)
        if missing := [name for name in shapes if name not in checkpoint.weights]:
            raise UserError(f"{checkpoint.source} lacks {missing[0]}")
    return _print_assumptions(checkpoint, options)


def load_weights(path: str | os.PathLike[str], options: LoadOptions = _DEFAULT_OPTIONS) -> LoadedCheckpoint:
    """Returns the weights at `path`, which may be incomplete, with `options` applied to their model card.

    Args:
        path: A checkpoint prefix, a training directory, a weights file or hf:OWNER/NAME.
        options: Overrides of the model card, and assertions about it.

    Raises:
        UserError: If `path` is missing or corrupt, a weight is not finite, or `options` contradict the card.
    """
    return _print_assumptions(_load_with_options(path, options), options)


def _print_assumptions(checkpoint: LoadedCheckpoint, options: LoadOptions) -> LoadedCheckpoint:
    for note in checkpoint.notes:
        print_message(note)
    if not (checkpoint.declares_preprocessing or options.preprocessing_name):
        transform = checkpoint.card.transform
        mean, std = (", ".join(f"{x:.4g}" for x in values) for values in (transform.mean, transform.std))
        print_message(
            f"Assuming that {checkpoint.source} expects {format_image_size(transform.size)} pixels "
            f"({transform.interpolation} {transform.geometry}, crop fraction {transform.crop_fraction:g}), "
            f"with mean {mean} and standard deviation {std} on a scale of 0..255."
        )
    return checkpoint


def _load_with_options(path: str | os.PathLike[str], options: LoadOptions) -> LoadedCheckpoint:
    checkpoint = _read_any_format(path, options)
    is_fixed = checkpoint.declares_task and bool(checkpoint.card.run or not checkpoint.is_tf_checkpoint)
    card, transform = (
        apply_label_options(checkpoint.card, checkpoint.source, options, is_fixed),
        checkpoint.card.transform,
    )
    if isinstance(card.spec, SlimSpec):
        from densenet_slim.nets import nets_factory

        if card.spec.name not in nets_factory.networks_map:
            raise UserError(f"{checkpoint.source} holds the network {card.spec.name!r}; add it to nets_factory")
    if not matches_model_name(card.spec, options.model_name):
        raise UserError(f"{checkpoint.source} holds {card.spec.name}, not {options.model_name}; omit --model_name")
    if options.moving_average_decay and not checkpoint.averaged:
        raise UserError(f"{checkpoint.source} holds no moving averages of its weights; omit --moving_average_decay")
    for name, value in checkpoint.weights.items():
        if not np.isfinite(value).all():
            raise UserError(f"{checkpoint.source}: {name} holds NaN or infinity")
    model_aliases = [card.spec.name, *(name for name, spec in NAMED_SPECS.items() if spec.name == card.spec.name)]
    if options.preprocessing_name and options.preprocessing_name not in model_aliases:
        from densenet_slim.transforms import presets

        preset, _ = presets.get_preset(options.preprocessing_name, transform.size, transform.network_channels)
        preset = dataclasses.replace(preset, channels=transform.channels)
        if card.run and preset != transform:
            raise UserError(f"{checkpoint.source} was trained with other preprocessing; omit --preprocessing_name")
        transform = preset
    if options.use_grayscale and transform.channels == 3:
        if transform.per_image:
            raise UserError(f"{checkpoint.source} was trained on color images; omit --use_grayscale")
        transform = dataclasses.replace(transform, channels=1)
    transform = dataclasses.replace(transform, size=options.image_size or transform.size)
    check_image_size(card.spec, transform.size)
    return dataclasses.replace(checkpoint, card=dataclasses.replace(card, transform=transform))


def _get_variable_shapes(card: ModelCard) -> topology.VariableShapes:
    if not isinstance(card.spec, SlimSpec):
        return topology.get_variable_shapes(card.spec, card.num_classes, card.transform.network_channels)
    from densenet_slim.nets import functional

    transform = card.transform
    return functional.describe_network(card.spec, card.num_classes, transform.size, transform.network_channels)[0]


def matches_model_name(spec: NetworkSpec, model_name: str | None) -> bool:
    """Returns whether --model_name is absent or denotes `spec`. Raises UserError for an unknown name."""
    return not model_name or model_name == spec.name or resolve_spec(model_name).name == spec.name


def resolve_spec(name: str) -> NetworkSpec:
    """Returns the spec that `nets_factory` has for `name`. Raises UserError for an unknown name."""
    from densenet_slim.nets import nets_factory

    try:
        return nets_factory.get_spec(name)
    except ValueError as error:
        raise UserError(str(error)) from None


def check_image_size(spec: NetworkSpec, size: ImageSize) -> None:
    """Raises UserError if `size` is below the network's minimum input side."""
    if min(to_shape(size)) < spec.min_image_size:
        raise UserError(
            f"{spec.name} needs images of at least {spec.min_image_size} pixels a side, not {format_image_size(size)}"
        )


def _read_any_format(checkpoint_path: str | os.PathLike[str], options: LoadOptions) -> LoadedCheckpoint:
    kind, path = resolver.resolve_path(checkpoint_path)
    use_ema = options.moving_average_decay != 0
    reader = functools.partial(_read_tf_checkpoint, use_ema=use_ema)
    if kind == "run" and (checkpoint := storage.read_newest_checkpoint(path, reader)):
        best_directory = os.path.join(path, storage.BEST_DIRECTORY)
        return (
            _has_stopped_early(checkpoint.card) and storage.read_newest_checkpoint(best_directory, reader) or checkpoint
        )
    if kind in _PYTORCH_IMPORTERS:
        return _PYTORCH_IMPORTERS[kind](path, use_ema)
    if kind == "keras":
        from densenet_slim.checkpoints.importers import keras_weights  # h5py is slow to import

        return keras_weights.import_keras_file(path)
    if kind == "folds":
        fold = resolver.list_fold_directories(path)[0]
        raise UserError(f"--checkpoint_path={path} is a cross-validation directory; pass one fold, such as {fold}")
    if kind != "checkpoint":
        raise UserError(f"--checkpoint_path={path} is an export; pass the checkpoint that it was made from")
    try:
        return reader(path)
    except CorruptCheckpointError:
        if files.exists(path + ".index"):
            raise
        raise UserError(
            f"{path} is not a checkpoint, a PyTorch or .safetensors file, or Keras weights (.h5, .keras)"
        ) from None


def apply_label_options(card: ModelCard, source: str, options: ModelSettings, is_fixed: bool) -> ModelCard:
    """Applies --class_names_file and --label_mode. With `is_fixed`, the outputs' activation cannot change.

    Raises:
        UserError: If they contradict the card of `source`.
    """
    task = card.task
    if options.class_names_file:
        names = tuple(
            filter(None, map(str.strip, csv_table.read_text(os.fspath(options.class_names_file)).splitlines()))
        )
        if len(set(names)) != len(names) or len(names) != card.num_classes or (card.run and names != card.class_names):
            raise UserError(
                f"--class_names_file={options.class_names_file} has {len(set(names))} different names in {len(names)} "
                f"lines, but {source} has {'its own ' * bool(card.run)}{task.describe_outputs()}"
            )
        card, task = dataclasses.replace(card, has_class_names=True), dataclasses.replace(task, class_names=names)
    task_class = tasks.TASKS[options.label_mode or task.name]
    if is_fixed and task_class.activation != task.activation:
        raise UserError(f"{source} is a {task.title} model; omit --label_mode={options.label_mode}")
    return dataclasses.replace(card, task=task_class.decode(task.encode()))


def _has_stopped_early(card: ModelCard) -> bool:
    return bool(card.run and card.run["progress"]["stopped_early"])


def _read_tf_checkpoint(prefix: str, use_ema: bool) -> LoadedCheckpoint:
    tensors, card = storage.read_checkpoint(prefix, lambda name: not _TRAINING_STATE.fullmatch(name))
    step = int(tensors.pop(storage.GLOBAL_STEP, 0))
    if card is None:
        from densenet_slim.checkpoints.importers import slim_weights

        tensors = {name: value for name, value in tensors.items() if _DENSENET_VARIABLE.fullmatch(name)}
        tensors, card = slim_weights.import_slim_checkpoint(tensors, prefix)
    weights = {name: value for name, value in tensors.items() if not name.endswith(storage.EMA_SUFFIX)}
    ema_weights = {
        name: tensors[name + storage.EMA_SUFFIX] for name in weights if use_ema and name + storage.EMA_SUFFIX in tensors
    }
    if (
        not use_ema
        and len(weights) < len(tensors)
        and card.training_set_digest
        and card.task != card.task.remove_calibration()
    ):
        logging.get_absl_logger().warning("Ignoring the temperature and thresholds of %s's averaged weights.", prefix)
        card = dataclasses.replace(card, task=card.task.remove_calibration())
    return LoadedCheckpoint(card, weights | ema_weights, prefix, step, bool(ema_weights), is_tf_checkpoint=True)
