"""Imports timm's and torchvision's DenseNets from safetensors files and the Hugging Face Hub."""

import dataclasses
import json
import os
import re
from typing import Any

import numpy as np
import safetensors

from densenet_slim.checkpoints.importers import assembly, resolver
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils import dtypes, files
from densenet_slim.utils.errors import UserError

_PROBLEM_TYPES = {
    "single_label_classification": "single",
    "multi_label_classification": "multi",
    "regression": "regression",
}
_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
_LABEL_KEYS = ("label_names", "labels", "id2label")
# Entries of model_args that affect only training, or that the weights' shapes determine.
_FREE_ARGUMENTS = {"num_classes", "in_chans", "growth_rate", "block_config", "bn_size", "global_pool"}
_FREE_ARGUMENTS |= {"drop_rate", "proj_drop_rate", "memory_efficient", "aa_stem_only"}
_DEFAULT_ARGUMENTS = {("act_layer", "relu"), ("norm_layer", "batchnorm2d"), ("aa_layer", "none"), ("stem_type", "")}
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LAYER = re.compile(r"features\.(?:(?:denseblock(\d)\.denselayer(\d+)|transition(\d))\.)?(conv|norm)(\d?)\.weight")


def import_timm_repository(path: str) -> LoadedCheckpoint:
    """Imports `hf:OWNER/NAME[@REVISION]`. A cached copy is used without a network request.

    Raises:
        UserError: If the download fails or the weights are not a plain DenseNet.
    """
    import huggingface_hub as hub

    repo, _, revision = path.removeprefix(resolver.HUB_PREFIX).partition("@")

    def fetch_file(filename: str) -> str:
        cached = hub.try_to_load_from_cache(repo, filename, revision=revision or None)
        return cached if isinstance(cached, str) else hub.hf_hub_download(repo, filename, revision=revision or None)

    filename = "config.json"
    try:
        config = fetch_file(filename)
        weights = fetch_file(filename := "model.safetensors")
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        raise UserError(f"cannot fetch {path}: {_describe_hub_error(error, repo, revision, filename)}") from None
    commit = os.path.basename(os.path.dirname(weights))  # the cache's layout is snapshots/<commit>/<filename>
    return dataclasses.replace(_read_timm_model(weights, config, path), revision=commit)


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


def import_timm_file(path: str) -> LoadedCheckpoint:
    """Imports a safetensors file. An adjacent config.json overrides ImageNet's preprocessing and class names.

    Raises:
        UserError: If the file is unreadable or is not a plain DenseNet.
    """
    return _read_timm_model(path, os.path.join(os.path.dirname(path), "config.json"), path)


def _read_timm_model(path: str, config_path: str, source: str) -> LoadedCheckpoint:
    try:
        config = json.loads(files.read_bytes(config_path)) if files.exists(config_path) else {}
        settings = config | config.get("pretrained_cfg", {})  # the legacy form is flat
        _check_architecture(settings)
        tensors = _deserialize_tensors(files.read_bytes(path))
        layers = sorted(filter(None, map(_LAYER.fullmatch, tensors)), key=_get_layer_position)
        prefixes = [layer[0].removesuffix("weight") for layer in layers]
        kernels = [np.transpose(tensors[prefix + "weight"], (2, 3, 1, 0)) for prefix in prefixes if "conv" in prefix]
        norms = [[tensors[prefix + part] for part in _NORM_PARTS] for prefix in prefixes if "norm" in prefix]
        expected = {prefix + part for prefix in prefixes for part in _NORM_PARTS[: 1 if "conv" in prefix else None]}
        if unknown := [name for name in tensors.keys() - expected if re.match(r"features\.(?!.*num_batches)", name)]:
            raise ValueError(f"a plain DenseNet has no {min(unknown)}")
        head = [tensors["classifier.weight"].T, tensors["classifier.bias"]] if "classifier.weight" in tensors else []
        transform = _create_transform(settings)
        names = config.get("label_names") or next(filter(None, map(settings.get, _LABEL_KEYS)), ())
        names = [str(names[str(index)] if isinstance(names, dict) else names[index]) for index in range(len(names))]
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise UserError(f"{source} is not a readable DenseNet in timm's naming ({error})") from None
    is_softmax = "architecture" in settings and len(head[1] if head else ()) > 1  # in timm's own configuration
    label_mode = _PROBLEM_TYPES.get(str(settings.get("problem_type")), "single" if is_softmax else None)
    return assembly.assemble_checkpoint(source, kernels, norms, head, transform, names, label_mode)


def _check_architecture(settings: dict[str, Any]) -> None:
    """Raises ValueError if config.json changes the network in a way that the weights' shapes do not show."""
    arguments = settings.get("model_args") or {}
    for pooling in (settings.get("global_pool", "avg"), arguments.get("global_pool", "avg")):
        if pooling != "avg":
            raise ValueError(f"its head pools with {pooling!r}, not with the mean")
    if "blur" in settings.get("architecture", ""):
        raise ValueError(f"its architecture is {settings['architecture']}")
    for name, value in arguments.items():
        if name not in _FREE_ARGUMENTS and (name, str(value).lower()) not in _DEFAULT_ARGUMENTS:
            raise ValueError(f"its model_args has {name}={value!r}, which is not supported")


def _deserialize_tensors(data: bytes) -> dict[str, np.ndarray]:
    """Returns the floating-point tensors, without the `module.` prefix and with `norm.1` renamed `norm1`."""
    tensors = {}
    for name, stored in safetensors.deserialize(data):
        if dtype := _FLOATS.get(stored["dtype"]):
            name = re.sub(r"(norm|conv)\.(\d)", r"\1\2", name.removeprefix("module."))
            tensors[name] = np.frombuffer(stored["data"], dtypes.get_dtype(dtype)).reshape(stored["shape"])
    return tensors


def _get_layer_position(layer: re.Match[str]) -> tuple[int, ...]:
    block, index, transition, _, order = layer.groups()
    return (int(block), int(index), int(order)) if block else (int(transition or order), 1000, 0)


def _create_transform(settings: dict[str, Any]) -> Transform:
    scaled = {name: tuple(255 * value for value in settings[name]) for name in ("mean", "std") if name in settings}
    if not min(settings.get("crop_pct", 1), *settings.get("std", [1])) > 0:
        raise ValueError("crop_pct and std in its config.json must be above 0")
    for key, choices in (("crop_mode", ("center", "squash")), ("interpolation", ("bicubic", "bilinear"))):
        if settings.get(key) not in (None, *choices):
            raise ValueError(f"its {key} is {settings[key]!r}, not {' or '.join(choices)}")
    if len(set(settings.get("input_size", ())[-2:])) > 1:
        raise ValueError(f"its input_size {settings['input_size']} is not square")
    return Transform(
        size=int(settings.get("input_size", [224])[-1]),
        geometry="stretch" if settings.get("crop_mode") == "squash" else "resize_crop",
        crop_fraction=settings.get("crop_pct", 0.875),
        interpolation="bilinear" if settings.get("interpolation") == "bilinear" else "bicubic",
        **scaled,  # type: ignore[arg-type]
    )
