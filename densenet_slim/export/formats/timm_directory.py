"""Writes model.safetensors and config.json, which `timm.create_model("local-dir:DIRECTORY")` loads."""

import json
import pathlib
from typing import Any

import numpy as np
import safetensors.numpy

from densenet_slim import tasks
from densenet_slim.checkpoints import topology
from densenet_slim.checkpoints.importers import resolver, state_dict, timm_weights
from densenet_slim.checkpoints.model_card import LoadedCheckpoint, ModelCard
from densenet_slim.export import samples, verification
from densenet_slim.export.options import ExportOptions
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.utils.errors import UserError

CONFIG_FILENAME = timm_weights.CONFIG_FILENAME
_ARCHITECTURES = ("densenet121", "densenet161", "densenet169", "densenet201")  # `model_args` makes the others
_CROP_MODES = {"resize_crop": "center", "stretch": "squash"}


def write_and_verify_directory(
    path: pathlib.Path, target: pathlib.Path, checkpoint: LoadedCheckpoint, options: ExportOptions
) -> tuple[float, str]:
    """Writes the unchanged weights to `path`, with the model card as metadata, and config.json beside it.

    Returns:
        The largest logit error of the network that those files describe to timm, and a summary that names `target`.

    Raises:
        UserError: If timm cannot express the network or its preprocessing, or the error is over the limit.
    """
    card = checkpoint.card
    if not isinstance(spec := card.spec, DenseNetSpec):
        raise UserError(f"timm's DenseNet cannot express {spec.name}; export it as frozen or saved_model")
    if reason := _find_unsupported_reason(spec, card):
        raise UserError(f"timm cannot express {spec.name} with {reason}; export it in another format, such as onnx")
    metadata = {"format": "pt", resolver.CARD_KEY: card.to_json()}
    path.write_bytes(safetensors.numpy.save(_create_state_dict(spec, checkpoint), metadata))
    path.with_name(CONFIG_FILENAME).write_text(json.dumps(_create_config(spec, card), indent=1) + "\n", "utf-8")
    pixels, split_name = samples.load_float_samples(options, card, max(verification.BATCH_SIZES))
    expected = verification.compute_reference_logits(checkpoint, pixels)
    exported = timm_weights.import_safetensors_file(str(path), use_card=False)
    network_pixels = np.broadcast_to(pixels, (*pixels.shape[:3], card.transform.network_channels))
    error = float(np.abs(verification.compute_reference_logits(exported, network_pixels) - expected).max())
    if not error <= (limit := verification.MAX_ERROR * max(1, np.abs(expected).max() / 100)):
        raise UserError(
            f"in timm's DenseNet, logits would differ from the checkpoint's by {error:.2g}, over {limit:.2g}"
        )
    is_gray = card.transform.channels == 1
    conversion = '.convert("L")' * is_gray + '.convert("RGB")' * (card.transform.network_channels == 3)
    outputs = f"{card.task.activation or ''}(logits * output_scale + output_shift)"
    return error, (
        f"model:   {spec.name}, from {checkpoint.source}{', averaged (EMA) weights' * checkpoint.averaged}\n"
        f'load:    timm.create_model("local-dir:{target.parent}", pretrained=True)\n'
        f"input:   timm's transform of image{conversion}\n"
        f"outputs: timm returns logits; predictions are {outputs}, with the values in {CONFIG_FILENAME}\n"
        f"check:   largest error of a logit {error:.2g} when read back, on {len(pixels)} {split_name} images"
    )


def _find_unsupported_reason(spec: DenseNetSpec, card: ModelCard) -> str | None:
    transform = card.transform
    reasons = {
        f"the {spec.stem!r} stem": spec.stem != "imagenet",
        f"{spec.stem_channels} stem channels at growth rate {spec.growth}": spec.stem_channels != 2 * spec.growth,
        "no bottleneck": not spec.bottleneck,
        f"compression {spec.compression}": spec.compression != 0.5,
        "an extra pool": spec.extra_pool,
        "SAME padding": spec.same_padding,
        f"epsilon {spec.epsilon}": abs(spec.epsilon - 1e-5) > 1e-7,  # Keras's 1.001e-5 is left to the verification
        f"the {transform.geometry} geometry": transform.geometry not in _CROP_MODES or transform.short_side,
        "TensorFlow 1's resizing": transform.interpolation == "legacy",
        "per-image standardization": transform.per_image,
    }
    reason = next((reason for reason, applies in reasons.items() if applies), None)
    return reason or (None if topology.is_foldable(spec) else "the changes to nets/densenet.py")


def _create_state_dict(spec: DenseNetSpec, checkpoint: LoadedCheckpoint) -> dict[str, np.ndarray]:
    names = topology.get_variable_shapes(spec, checkpoint.card.num_classes, checkpoint.card.transform.network_channels)
    values = [checkpoint.weights[name] for name in names]
    *kernels, matrix = (value.transpose(3, 2, 0, 1) for value in values if value.ndim == 4)
    *vectors, bias = (value for value in values if value.ndim == 1)
    conv_names, norm_names = state_dict.list_layer_names(spec)
    keys = [f"{x}.weight" for x in conv_names] + [f"{x}.{part}" for x in norm_names for part in state_dict.NORM_PARTS]
    tensors = {f"features.{key}": value for key, value in zip(keys, kernels + vectors, strict=True)}
    tensors |= {f"features.{name}.num_batches_tracked": np.zeros((), np.int64) for name in norm_names}
    tensors |= {"classifier.weight": matrix[:, :, 0, 0], "classifier.bias": bias}
    return {name: value.copy("C") for name, value in tensors.items()}


def _create_config(spec: DenseNetSpec, card: ModelCard) -> dict[str, Any]:
    transform, (scale, shift) = card.transform, card.task.output_affine
    problem_types = {tasks.TASKS[mode].activation: name for name, mode in timm_weights.PROBLEM_TYPES.items()}
    return {
        "architecture": spec.name if spec.name in _ARCHITECTURES else _ARCHITECTURES[0],
        "num_classes": card.num_classes,
        "global_pool": "avg",
        "label_names": card.class_names,
        "model_args": {"growth_rate": spec.growth, "block_config": spec.blocks, "in_chans": transform.network_channels},
        "pretrained_cfg": {
            "input_size": [transform.network_channels, *transform.shape],
            "interpolation": transform.interpolation,
            "crop_pct": float(transform.crop_fraction),
            "crop_mode": _CROP_MODES[transform.geometry],
            "mean": [value / 255 for value in transform.mean],
            "std": [value / 255 for value in transform.std],
            "num_classes": card.num_classes,
            "first_conv": "features.conv0",
            "classifier": "classifier",
        },
        "problem_type": problem_types[card.task.activation],  # timm ignores this key and those below
        "output_scale": scale.tolist(),
        "output_shift": shift.tolist(),
        "thresholds": card.task.thresholds,
    }
