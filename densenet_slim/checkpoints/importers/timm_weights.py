"""Imports PyTorch's weights from files and the Hugging Face Hub, with any config.json in timm's format."""

import dataclasses
import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors

from densenet_slim import tasks
from densenet_slim.checkpoints.importers import assembly, resolver, state_dict, xray_conventions
from densenet_slim.checkpoints.model_card import CorruptCheckpointError, LoadedCheckpoint, ModelCard
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils import dtypes, files
from densenet_slim.utils.errors import UserError

CONFIG_FILENAME = "config.json"
MAX_SAFETENSORS_BYTES = 400 << 20
PROBLEM_TYPES = {
    "single_label_classification": "single",
    "multi_label_classification": "multi",
    "regression": "regression",
}
_LABEL_KEYS = ("label_names", "labels", "id2label")
# Entries of model_args that affect only training, or that the weights' shapes determine.
_FREE_ARGUMENTS = {"num_classes", "in_chans", "growth_rate", "block_config", "bn_size", "global_pool"}
_FREE_ARGUMENTS |= {"drop_rate", "proj_drop_rate", "memory_efficient", "aa_stem_only"}
_DEFAULT_ARGUMENTS = {("act_layer", "relu"), ("norm_layer", "batchnorm2d"), ("aa_layer", "none"), ("stem_type", "")}
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def import_timm_repository(path: str, use_ema: bool) -> LoadedCheckpoint:
    """Imports `hf:OWNER/NAME[@REVISION]`. A cached copy is used without a network request.

    Raises:
        UserError: If the download fails or the weights are not a plain DenseNet.
    """
    from huggingface_hub import constants

    repo, _, revision = path.removeprefix(resolver.HUB_PREFIX).partition("@")

    def fetch_file(filename: str) -> str:
        # This is the cache's documented layout. The Hub's own lookup takes longer to import than a prediction takes.
        directory = pathlib.Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
        reference = directory / "refs" / (revision or "main")
        cached = directory / "snapshots" / (reference.read_text() if reference.is_file() else revision) / filename
        if cached.is_file():
            return str(cached)
        from huggingface_hub import hf_hub_download

        return hf_hub_download(repo, filename, revision=revision or None)

    filename = CONFIG_FILENAME
    try:
        config = fetch_file(filename)
        weights = fetch_file(filename := "model.safetensors")
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        raise UserError(f"cannot fetch {path}: {_describe_hub_error(error, repo, revision, filename)}") from None
    commit = os.path.basename(os.path.dirname(weights))  # the cache's layout is snapshots/<commit>/<filename>
    return dataclasses.replace(_read_safetensors(weights, config, path, use_ema), revision=commit)


def _describe_hub_error(error: Exception, repo: str, revision: str, filename: str) -> str:
    from huggingface_hub import errors

    cause = error.__cause__ or error if isinstance(error, errors.LocalEntryNotFoundError) else error
    reasons = {  # subclasses first
        errors.GatedRepoError: "the repository is gated; accept its terms, and set HF_TOKEN",
        errors.RepositoryNotFoundError: f"the repository {repo} does not exist, or is private and needs HF_TOKEN",
        errors.RevisionNotFoundError: f"the repository has no revision {revision!r}",
        errors.RemoteEntryNotFoundError: f"the repository has no {filename}",
        errors.OfflineModeIsEnabled: f"{filename} is not cached, and HF_HUB_OFFLINE is set",
    }
    if reason := next((text for kind, text in reasons.items() if isinstance(cause, kind)), None):
        return reason
    if status := getattr(getattr(cause, "response", None), "status_code", None):
        advice = {
            401: "check HF_TOKEN",
            403: "set an HF_TOKEN with access",
            429: "set HF_TOKEN for a higher rate limit",
        }
        return f"the Hub answered with status {status}; {advice.get(status, 'try again later')}"
    detail = (str(cause).strip() or repr(cause)).splitlines()[0]
    return detail if cause is error else f"{filename} is not cached, and the Hub is unreachable ({detail})"


def import_safetensors_file(path: str, use_ema: bool = True, use_card: bool = True) -> LoadedCheckpoint:
    """Imports a safetensors file, as described by its model card if `use_card`, or else by an adjacent config.json.

    Raises:
        UserError: If the file is unreadable, exceeds a size limit or holds another architecture.
    """
    return _read_safetensors(path, os.path.join(os.path.dirname(path), CONFIG_FILENAME), path, use_ema, use_card)


def import_pytorch_file(path: str, use_ema: bool) -> LoadedCheckpoint:
    """Like `import_safetensors_file`, for a file of `torch.save`."""
    from densenet_slim.checkpoints.importers import pytorch_file  # pickletools is slow to import

    config = _read_config(os.path.join(os.path.dirname(path), CONFIG_FILENAME))
    if b'"pretrained_cfg"' not in config and os.path.basename(path) != "pytorch_model.bin":
        config = b""  # another program's
    with pytorch_file.open_pytorch_file(path) as (tensors, attributes):
        return _import_tensors(path, tensors, attributes, config, Transform(224, interpolation="bilinear"), use_ema)


def _read_config(path: str) -> bytes:
    return files.read_bytes(path) if files.exists(path) else b""


def _read_safetensors(
    path: str, config_path: str, source: str, use_ema: bool, use_card: bool = True
) -> LoadedCheckpoint:
    if files.get_size(path) > MAX_SAFETENSORS_BYTES:
        raise UserError(f"{source} exceeds the limit of {MAX_SAFETENSORS_BYTES >> 20} MiB")
    data = files.read_bytes(path)
    try:
        tensors = {
            name: np.frombuffer(stored["data"], dtypes.get_dtype(_FLOATS[stored["dtype"]])).reshape(stored["shape"])
            for name, stored in sorted(safetensors.deserialize(data))
            if stored["dtype"] in _FLOATS
        }
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    except (safetensors.SafetensorError, ValueError) as error:
        raise UserError(f"{source} is not a readable safetensors file ({error})") from None
    if not (use_card and resolver.CARD_KEY in metadata):
        return _import_tensors(source, tensors, {}, _read_config(config_path), Transform(224), use_ema)
    card = ModelCard.from_json(metadata[resolver.CARD_KEY], source)
    imported = state_dict.import_state_dict(source, tensors, {}, card.transform, use_ema)
    changes = {"name": card.spec.name, "epsilon": getattr(card.spec, "epsilon", None)}
    if card.run or card.spec != dataclasses.replace(imported.card.spec, **changes):  # type: ignore[arg-type]
        raise CorruptCheckpointError(f"the model card of {source} describes other weights")
    weights = {f"{card.spec.name}/{name.partition('/')[2]}": value for name, value in imported.weights.items()}
    return LoadedCheckpoint(card, weights, source)


def _import_tensors(
    source: str,
    tensors: state_dict.Tensors,
    attributes: Mapping[str, Any],
    config_json: bytes,
    transform: Transform,
    use_ema: bool,
) -> LoadedCheckpoint:
    """Returns the result of `state_dict.import_state_dict`, with what `config_json` declares in place of defaults."""
    checkpoint = state_dict.import_state_dict(source, tensors, attributes, transform, use_ema)
    if b'"architecture"' not in config_json:  # which timm's own configuration has
        checkpoint = xray_conventions.apply_xray_conventions(checkpoint, tensors, attributes)
    card = checkpoint.card
    try:
        config = json.loads(config_json or "{}")
        settings = config | config.get("pretrained_cfg", {})  # the legacy form is flat
        _check_architecture(settings)
        transform = _update_transform(card.transform, settings)
        poolings = {each.get("global_pool", "avg") for each in (settings, settings.get("model_args") or {})} - {"avg"}
        names = config.get("label_names") or next(filter(None, map(settings.get, _LABEL_KEYS)), ())
        names = [str(names[str(index)] if isinstance(names, dict) else names[index]) for index in range(len(names))]
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise UserError(f"{source} has an unsupported {CONFIG_FILENAME} ({error})") from None
    if poolings:
        checkpoint = assembly.remove_classifier(checkpoint, f"its head pools with {min(poolings)!r}, not with the mean")
    if not (card := checkpoint.card).class_names:
        names = []
    if names and len(names) != card.num_classes:
        raise UserError(f"{source} has {card.num_classes} outputs, but its configuration names {len(names)} classes")
    is_softmax = "architecture" in settings and card.num_classes > 1
    label_mode = PROBLEM_TYPES.get(str(settings.get("problem_type")), "single" if is_softmax else None)
    task = tasks.create_task(card.class_names, label_mode) if label_mode else card.task
    task = dataclasses.replace(task, class_names=tuple(names) or card.class_names)
    return dataclasses.replace(
        checkpoint,
        card=dataclasses.replace(
            card, transform=transform, task=task, has_class_names=card.has_class_names or bool(names)
        ),
        declares_task=checkpoint.declares_task or bool(label_mode),
        declares_preprocessing={"mean", "std", "input_size"} <= settings.keys(),
    )


def _check_architecture(settings: dict[str, Any]) -> None:
    """Raises ValueError if config.json changes the network in a way that the weights' shapes do not show."""
    arguments = settings.get("model_args") or {}
    if "blur" in settings.get("architecture", ""):
        raise ValueError(f"its architecture is {settings['architecture']}")
    for name, value in arguments.items():
        if name not in _FREE_ARGUMENTS and (name, str(value).lower()) not in _DEFAULT_ARGUMENTS:
            raise ValueError(f"its model_args has {name}={value!r}, which is not supported")


def _update_transform(transform: Transform, settings: dict[str, Any]) -> Transform:
    """Returns `transform` with the values of config.json's `settings`. Raises ValueError for an unsupported one."""
    if not min(settings.get("crop_pct", 1), *settings.get("std", [1])) > 0:
        raise ValueError("crop_pct and std in its config.json must be above 0")
    for key, choices in (("crop_mode", ("center", "squash")), ("interpolation", ("bicubic", "bilinear"))):
        if settings.get(key) not in (None, *choices):
            raise ValueError(f"its {key} is {settings[key]!r}, not {' or '.join(choices)}")
    changes: dict[str, Any] = {
        "crop_fraction": settings.get("crop_pct"),
        "interpolation": settings.get("interpolation"),
    }
    changes["geometry"] = {"center": "resize_crop", "squash": "stretch"}.get(settings.get("crop_mode", ""))
    changes["size"] = tuple(map(int, settings.get("input_size", ())[-2:]))
    for name in settings.keys() & {"mean", "std"}:
        changes[name] = tuple(255 * float(x) for x in np.resize(settings[name], transform.channels))
    return dataclasses.replace(transform, **{name: value for name, value in changes.items() if value})
