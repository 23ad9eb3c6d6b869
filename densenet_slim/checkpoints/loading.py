"""Loads weights and their model card from any --checkpoint_path.

Modules that import TensorFlow are imported only for the formats and options that need them.
"""

import dataclasses
import functools
import os
import re

import numpy as np
from absl import logging

from densenet_slim.checkpoints import storage, topology
from densenet_slim.checkpoints.importers import assembly, timm_weights
from densenet_slim.checkpoints.model_card import (
    CROSS_FIT_KEY,
    TARGET_KEY,
    TRAINING_SET_KEY,
    CorruptCheckpointError,
    LoadedCheckpoint,
    ModelCard,
)
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.nets.specs import NAMED_SPECS, NetworkSpec, SlimSpec
from densenet_slim.transforms.image_size import ImageSize, format_image_size, to_shape
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

_DENSENET_VARIABLE = re.compile(f".*/(weights|biases|gamma|beta|moving_mean|moving_variance)({storage.EMA_SUFFIX})?")
_TRAINING_STATE = re.compile(r".*/(Adadelta|Adagrad|Adam|Ftrl|Momentum|Muon|RMSProp)(_1)?|loss_scale|has_model_card")


def load_checkpoint(path: str, options: LoadOptions) -> LoadedCheckpoint:
    """Like `load_weights`, but also raises UserError unless the classifier and every variable are present."""
    checkpoint = load_weights(path, options)
    card = checkpoint.card
    if checkpoint.classifier_error:
        raise UserError(f"{checkpoint.source} can only be fine-tuned: {checkpoint.classifier_error}")
    if not card.class_names:
        raise UserError(f"{checkpoint.source} has no classifier; fine-tune it first with train_image_classifier.py")
    if card.run is None or isinstance(card.spec, SlimSpec):  # a SlimSpec's function can change after training
        shapes = _get_variable_shapes(card)
        assembly.check_shapes(checkpoint.source, checkpoint.weights, shapes)
        if missing := [name for name in shapes if name not in checkpoint.weights]:
            raise UserError(f"{checkpoint.source} lacks {missing[0]}")
    return checkpoint


def load_weights(path: str, options: LoadOptions) -> LoadedCheckpoint:
    """Returns the weights at `path`, which may be incomplete, with `options` applied to their model card.

    Args:
        path: A checkpoint prefix, a training directory, a weights file or hf:OWNER/NAME.
        options: Overrides of the model card, and assertions about it.

    Raises:
        UserError: If `path` is missing or corrupt, a weight is not finite, or `options` contradict the card.
    """
    checkpoint = _read_any_format(path, options)
    card, transform = checkpoint.card, checkpoint.card.transform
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


def _read_any_format(path: str, options: LoadOptions) -> LoadedCheckpoint:
    if path.startswith(timm_weights.HUB_PREFIX):
        return timm_weights.import_timm_repository(path)
    path = files.make_absolute(path)
    reader = functools.partial(_read_tf_checkpoint, use_ema=options.moving_average_decay != 0)
    if files.is_directory(path):
        if checkpoint := storage.read_newest_checkpoint(path, reader):
            if not _has_stopped_early(checkpoint.card):
                return checkpoint
            return storage.read_newest_checkpoint(os.path.join(path, storage.BEST_DIRECTORY), reader) or checkpoint
        if not files.exists(os.path.join(path, "model.safetensors")):
            raise UserError(f"no checkpoint in {path}")
        path = os.path.join(path, "model.safetensors")
    prefix = re.sub(r"\.(index|meta|json|data-\d+-of-\d+)$", "", path)
    if files.exists(prefix + ".index"):
        return reader(prefix)
    if not files.exists(path):
        raise UserError(f"no checkpoint at {path}")
    if path.lower().endswith(".safetensors"):
        return timm_weights.import_timm_file(path)
    if path.lower().endswith((".pt", ".pth", ".bin", ".pkl")):
        raise UserError(f"{path} is a pickle, which can run code; save its weights as .safetensors")
    from densenet_slim.checkpoints.importers import keras_weights  # h5py is slow to import

    if path.lower().endswith(keras_weights.SUFFIXES):
        return keras_weights.import_keras_file(path)
    try:
        return reader(path)  # TensorFlow's oldest checkpoints are one file
    except CorruptCheckpointError:
        raise UserError(f"{path} is not a checkpoint, a .safetensors file or Keras weights (.h5, .keras)") from None


def _has_stopped_early(card: ModelCard) -> bool:
    return bool(card.run and card.run["progress"]["stopped_early"])


def _remove_calibration(card: ModelCard, prefix: str) -> ModelCard:
    """Returns the card for the raw weights of a run that validated its averaged ones. Version 1 cards are unchanged."""
    if not card.run or TRAINING_SET_KEY not in card.run or (card.temperature == 1 and not card.thresholds):
        return card
    logging.get_absl_logger().warning("Ignoring the temperature and thresholds of %s's averaged weights.", prefix)
    run = {key: value for key, value in card.run.items() if key not in (TARGET_KEY, CROSS_FIT_KEY)}
    return dataclasses.replace(card, temperature=1.0, thresholds=None, run=run)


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
    if not use_ema and len(weights) < len(tensors):
        card = _remove_calibration(card, prefix)
    return LoadedCheckpoint(card, weights | ema_weights, prefix, step, bool(ema_weights), is_tf_checkpoint=True)
