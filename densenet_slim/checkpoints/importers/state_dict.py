"""Finds a DenseNet among PyTorch's named tensors, in each supported library's naming."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from densenet_slim.checkpoints.importers import assembly
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.nets import specs
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.progress import format_truncated_list

Tensors = Mapping[str, Any]  # each value has a `shape`, and `np.asarray` reads it

NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
MAX_TENSORS, MAX_NETWORKS, MAX_VALUES = 20_000, 16, 100_000_000
# The first dense layer's kernel. What precedes it is the network's prefix. `4` is a block's index in an nn.Sequential.
_ANCHOR = re.compile(r"(?:(denseblock1|(?<![^./])4)\.denselayer1(\.layers)?|dense1\.0)\.conv\.?1\.weight$")
_BACKBONE_MODULE = re.compile(r"(conv|norm|relu|pool|denseblock|transition)\d+\.")
_SEQUENTIAL_NAMES = "conv0 norm0 relu0 pool0 denseblock1 transition1 denseblock2 transition2 denseblock3 transition3"
_SEQUENTIAL_MODULES = {str(index): name for index, name in enumerate(f"{_SEQUENTIAL_NAMES} denseblock4 norm5".split())}
_RENAMINGS: dict[str | None, tuple[tuple[str, Any], ...]] = {  # to torchvision's names, by the anchor's first group
    "denseblock1": (("^norm_final", "norm5"),),
    "4": ((r"^\d+", lambda match: _SEQUENTIAL_MODULES.get(match[0], match[0])),),
    None: (  # kuangliu/pytorch-cifar
        (r"^dense(\d)\.(\d{1,4})\.", lambda match: f"denseblock{match[1]}.denselayer{int(match[2]) + 1}."),
        (r"^trans(?=\d)", "transition"),
        (r"^conv1\.", "conv0."),
        (r"^bn\.", "norm5."),
        (r"\.bn", ".norm"),
    ),
}
_LOSS_BUFFER = re.compile(r"(^|[./_])(loss|criterion)[^/]*\.(pos_)?weight$|(^|[./])(pos_weight|op_threshs)$")
_ACTIVATIONS = {"Sigmoid": "multi", "Softmax": "single", "LogSoftmax": "single"}


def _create_cifar_transform(mean: tuple[float, ...], std: tuple[float, ...]) -> Transform:
    return Transform(32, crop_fraction=1, mean=tuple(255 * x for x in mean), std=tuple(255 * x for x in std))


_GPLEISS = _create_cifar_transform((0.49139968, 0.48215841, 0.44653091), (0.24703223, 0.24348513, 0.26158784))
_KUANGLIU = _create_cifar_transform((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
_MONAI = Transform(224, geometry="stretch", crop_fraction=1, interpolation="bilinear", mean=(0,) * 3, std=(255,) * 3)


def list_layer_names(spec: specs.DenseNetSpec) -> tuple[list[str], list[str]]:
    """Returns torchvision's names for the convolutions and for the normalizations of `spec`, in order of use."""
    units = []
    for block, layer_count in enumerate(spec.blocks, 1):
        units += [f"denseblock{block}.denselayer{layer + 1}.#{x}" for layer in range(layer_count) for x in (1, 2)]
        units += [f"transition{block}.#"] * (block < len(spec.blocks))
    norms = [*["norm0"] * (spec.stem == "imagenet"), *(unit.replace("#", "norm") for unit in units), "norm5"]
    return ["conv0", *(unit.replace("#", "conv") for unit in units)], norms


def import_state_dict(
    source: str, tensors: Tensors, attributes: Mapping[str, Any], transform: Transform, use_ema: bool
) -> LoadedCheckpoint:
    """Returns the DenseNet in `tensors`, without its classifier if that cannot be reproduced.

    Args:
        source: The path, for messages.
        tensors: The floating-point tensors, named as `pytorch_file.open_pytorch_file` names them.
        attributes: The attributes of any pickled modules, named likewise.
        transform: The preprocessing for torchvision's naming. The other namings have their own.
        use_ema: Whether to prefer a network whose prefix has the word `ema`.

    Raises:
        UserError: If there is no supported DenseNet, or a limit of this module is exceeded.
    """
    anchors = _find_networks(source, tensors)
    prefix = min(anchors, key=lambda x: (not _has_statistics(anchors[x], tensors), _is_ema(x) != use_ema))
    naming, is_monai = anchors[prefix].groups()
    renamings = ((r"\.layers\.", "."), (r"(norm|conv|relu)\.(\d)\.", r"\1\2."), *_RENAMINGS[naming])

    def split_backbone(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the backbone's `values` by torchvision's name, and the rest of its model's by stored name."""
        backbone, others = {}, {}
        for name, value in values.items():
            renamed = name.removeprefix(prefix) if name.startswith(prefix) else ""
            for pattern, replacement in renamings if renamed else ():
                renamed = re.sub(pattern, replacement, renamed)
            if _BACKBONE_MODULE.match(renamed) or (renamed and prefix.endswith("features.")):
                backbone[renamed] = value
            elif _is_in_model(name, value, prefix, list(anchors)):
                others[name] = value
        return backbone, others

    backbone, others = split_backbone(tensors)
    checked = {name: x for name, x in attributes.items() if name.endswith(("__class__", ".eps", ".stride/0"))}
    settings, other_settings = split_backbone(dict(itertools.islice(checked.items(), MAX_TENSORS)))
    try:
        spec = _infer_spec(backbone, settings)
    except ValueError as error:
        raise UserError(f"{source} is another architecture than the supported DenseNets: {error}") from None
    head, label_mode, classifier_error = _find_head(backbone, others, other_settings)
    if sum(math.prod(tensor.shape) for tensor in (*backbone.values(), *head)) > MAX_VALUES:
        raise UserError(f"{source} exceeds the limit of {MAX_VALUES:,} weights")
    conv_names, norm_names = list_layer_names(spec)
    kernels = [np.asarray(backbone[f"{name}.weight"]).transpose(2, 3, 1, 0) for name in conv_names]
    norms = [[np.asarray(backbone[f"{name}.{part}"]) for part in NORM_PARTS] for name in norm_names]
    head = [np.asarray(head[0]).reshape(head[0].shape[:2]).T, *map(np.asarray, head[1:])] if head else []
    transform = _KUANGLIU if not naming else _MONAI if is_monai else _GPLEISS if spec.stem == "small" else transform
    checkpoint = assembly.assemble_checkpoint(source, spec, kernels, norms, head, transform, label_mode)
    if not naming:
        _reverse_concatenation(checkpoint.weights, spec)
    names = format_truncated_list(list(map(repr, anchors)))
    return dataclasses.replace(
        checkpoint,
        averaged=_is_ema(prefix),
        classifier_error=classifier_error or checkpoint.classifier_error,
        notes=(f"{source} holds {len(anchors)} DenseNets ({names}); using {prefix!r}.",) * (len(anchors) > 1),
    )


def _find_networks(source: str, tensors: Tensors) -> dict[str, re.Match[str]]:
    """Returns each network's `_ANCHOR` match by prefix. A module that is registered twice counts once."""
    if len(tensors) > MAX_TENSORS:
        raise UserError(f"{source} exceeds the limit of {MAX_TENSORS:,} tensors")
    matches = {id(tensors[match.string]): match for match in filter(None, map(_ANCHOR.search, reversed([*tensors])))}
    if not matches:
        names = format_truncated_list(list(tensors), 3) or "no floating-point tensors"
        raise UserError(f"{source} holds no DenseNet in a supported naming; it is another architecture, with {names}")
    if len(matches) > MAX_NETWORKS:
        raise UserError(f"{source} exceeds the limit of {MAX_NETWORKS} networks")
    return {match.string[: match.start()]: match for match in reversed(matches.values())}


def _is_ema(prefix: str) -> bool:
    return bool(re.search(r"(?<![a-z])ema(?![a-z])", prefix, re.IGNORECASE))


def _has_statistics(anchor: re.Match[str], tensors: Tensors) -> bool:
    """Returns False for a copy of the trainable parameters alone."""
    layer = anchor.string.rpartition("conv")[0]
    return any(f"{layer}{norm}.running_mean" in tensors for norm in ("norm1", "norm.1", "bn1"))


def _is_in_model(name: str, value: Any, prefix: str, prefixes: list[str]) -> bool:
    """Returns whether `name` is in the state dictionary of `prefix` or is a kernel, and is nearest to that network."""
    is_kernel = name.endswith("weight") and len(getattr(value, "shape", ())) > 1
    if name.rpartition("/")[0] != prefix.rpartition("/")[0] and not is_kernel:
        return False
    parts = re.split("[./]", name)
    scopes = {each: each.replace("/", ".").split(".") for each in prefixes}
    proximities = {each: (len(os.path.commonprefix([scope, parts])), -len(scope)) for each, scope in scopes.items()}
    return proximities[prefix] == max(proximities.values())


def _infer_spec(backbone: Tensors, settings: Mapping[str, Any]) -> specs.DenseNetSpec:
    """Returns the spec of tensors and module `settings` in torchvision's naming. Raises ValueError if there is none."""
    kernels = {name.removesuffix(".weight"): x.shape for name, x in backbone.items() if re.search(r"conv\d?\.w", name)}
    stem_shape, growth = kernels.get("conv0", ()), kernels.get("denseblock1.denselayer1.conv2", ())[:1]
    if not growth or stem_shape[2:] not in ((3, 3), (7, 7)) or stem_shape[1] not in (1, 3):
        raise ValueError(f"its first kernel is {list(stem_shape)}, not 3x3 or 7x7 on 1 or 3 channels")
    if name := next((name for name, shape in kernels.items() if len(shape) != 4 or 0 in shape), None):
        raise ValueError(f"its {name} has shape {list(kernels[name])}")
    counts = (sum(bool(re.match(rf"denseblock{block}\..*conv2$", name)) for name in kernels) for block in range(1, 9))
    blocks = tuple(itertools.takewhile(bool, counts))
    if growth[0] > specs.MAX_GROWTH or len(kernels) > specs.MAX_DEPTH:
        raise ValueError(f"the depth is limited to {specs.MAX_DEPTH}, and the growth rate to {specs.MAX_GROWTH}")
    widths = [shape[:2] for name, shape in kernels.items() if name.startswith("transition")]
    compressions = (0.5, *(percent / 100 for percent in range(100, 0, -1)))
    compression = next((x for x in compressions if all(int(inputs * x) == outputs for outputs, inputs in widths)), 0.5)
    stem: Any = "imagenet" if stem_shape[2] == 7 else "small"
    spec = specs.DenseNetSpec("", blocks, growth[0], stem_shape[0], stem, compression=compression)
    conv_names, norm_names = list_layer_names(spec)
    expected = {f"{name}.weight" for name in conv_names} | {f"{x}.{part}" for x in norm_names for part in NORM_PARTS}
    if unknown := [name for name in backbone if name not in expected and not name.endswith("num_batches_tracked")]:
        raise ValueError(f"a plain DenseNet with its first kernel has no {min(unknown)}")
    if missing := expected - backbone.keys():
        raise ValueError(f"it lacks {min(missing)}")
    epsilon = settings.get("norm5.eps", spec.epsilon)
    if not (isinstance(epsilon, float) and 0 < epsilon < 1):
        raise ValueError(f"its norm5.eps is {epsilon!r}")
    required: dict[str, Any] = {r"conv0\.stride/0": 2 if stem == "imagenet" else 1, r".*\.eps": epsilon}
    classes = {"pool0": "MaxPool2d", r"transition\d\.pool": "AvgPool2d", r".*(relu\d?|act)": "ReLU"}
    required |= {rf"{pattern}\.__class__": class_name for pattern, class_name in classes.items()}
    for (name, value), (pattern, required_value) in itertools.product(settings.items(), required.items()):
        if re.fullmatch(pattern, name) and _get_class_name(value) != _get_class_name(required_value):
            raise ValueError(f"its {name.removesuffix('.__class__')} is {value!r}, not {required_value}")
    return dataclasses.replace(spec, name=specs.get_name(spec), epsilon=epsilon)


def _get_class_name(qualified_name: Any) -> Any:
    return qualified_name.rpartition(".")[2] if isinstance(qualified_name, str) else qualified_name


def _find_head(
    backbone: Tensors, others: Tensors, settings: Mapping[str, Any]
) -> tuple[list[Any], str | None, str | None]:
    """Returns the linear classifier's weight and any bias, the label mode if declared, and why there is none."""
    backbone_ids = set(map(id, backbone.values()))
    names = [
        *{
            id(x): name for name, x in others.items() if not (id(x) in backbone_ids or _LOSS_BUFFER.search(name))
        }.values()
    ]
    layer = names[0].removesuffix("weight").removesuffix("bias") if names else ""
    head = [others[name] for name in (f"{layer}weight", f"{layer}bias") if name in names]
    if names and (len(head) < len(names) or len(head[0].shape) < 2 or head[0].shape[2:] not in ((), (1, 1))):
        return [], None, f"its head is not one linear layer, but has {format_truncated_list(names, 4)}"
    label_mode, position = None, re.fullmatch(r"(.*\.)(\d{1,4})\.", layer)  # the layer's index in an nn.Sequential
    for name, value in settings.items():
        if re.search(r"\.(activations?|pooling|adaptive_avgmax_pool)\.", str(value)):
            class_name = _get_class_name(value)
            is_last = bool(position and name == f"{position[1]}{int(position[2]) + 1}.__class__")
            label_mode = _ACTIVATIONS.get(class_name) if is_last else label_mode
            plain_modules = () if is_last else ("ReLU", "AdaptiveAvgPool2d", "AvgPool2d", "SelectAdaptivePool2d")
            if head and class_name not in (*_ACTIVATIONS, *plain_modules):
                return [], None, f"its head has a {class_name!r} module"
    return head, label_mode, None


def _reverse_concatenation(weights: dict[str, np.ndarray], spec: specs.DenseNetSpec) -> None:
    """Reorders the input channels in `weights` from [newest, ..., oldest features, block input] to the reverse."""
    for name, value in weights.items():
        if match := re.search(r"/(?:layer(\d+)/x1|transition(\d)|last_batch_norm_relu|logits(?=/weights))/", name):
            layer_count = int(match[1]) - 1 if match[1] else spec.blocks[int(match[2] or 0) - 1]
            indices = np.arange(value.shape[axis := 2 if value.ndim == 4 else 0])
            new, block_input = np.split(indices, [layer_count * spec.growth])
            weights[name] = value.take(np.append(block_input, new.reshape(-1, spec.growth)[::-1]), axis)
