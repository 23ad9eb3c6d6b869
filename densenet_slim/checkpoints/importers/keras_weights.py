"""Imports the DenseNets of keras.applications from .h5, .weights.h5 and .keras files."""

import dataclasses
import io
import json
import math
import os
import re
import zipfile
import zlib

import h5py
import numpy as np

from densenet_slim.checkpoints.importers import assembly, keras_config
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.nets.specs import NAMED_SPECS, DenseNetSpec
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

Layers = list[list[np.ndarray]]  # the arrays of each layer that has any


def import_keras_file(path: str) -> LoadedCheckpoint:
    """Returns the DenseNet in `path`, without its classifier if that cannot be reproduced.

    The stored model configuration is parsed as JSON. No object in it is instantiated, so none of its code runs.

    Raises:
        UserError: If the file is unreadable or is not a plain DenseNet.
    """
    try:
        layers, layer_names, config = _read_file(path)
        kernels = [arrays[0] for arrays in layers if len(arrays) == 1 and arrays[0].ndim == 4]
        spec, kernel_count = _find_backbone(kernels, path)
        kernels, norms = kernels[:kernel_count], [arrays for arrays in layers if len(arrays) == 4][: kernel_count + 1]
        backbone_ids = {id(array) for array in (*kernels, *(norm[0] for norm in norms))}
        heads = [arrays for arrays in layers if id(arrays[0]) not in backbone_ids]
        if config:
            model = keras_config.describe_configuration(json.loads(config), len(norms), path)
        else:
            model = keras_config.describe_layer_names(layer_names, path)
    except UserError:
        raise
    except (
        OSError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise UserError(f"{path} is not a readable Keras weights file ({error})") from None
    is_linear = len(heads) == 1 and [array.ndim for array in heads[0]] in ([2], [2, 1])
    reason = model.classifier_error or (None if is_linear else f"its head has {len(heads)} layers, not one Dense layer")
    head, transform = () if reason else heads[0], Transform(model.image_size)
    checkpoint = assembly.assemble_checkpoint(path, spec, kernels, norms, head, transform, model.label_mode)
    return assembly.remove_classifier(checkpoint, reason) if reason and heads else checkpoint


def _find_backbone(kernels: list[np.ndarray], path: str) -> tuple[DenseNetSpec, int]:
    """Returns the deepest named DenseNet whose kernels' sides `kernels` starts with, and its kernel count."""
    sides = "".join(str(len(kernel)) for kernel in kernels)
    specs = {"7" + "1".join("13" * n for n in x.blocks): x for x in NAMED_SPECS.values() if x.stem == "imagenet"}
    if not (pattern := max(filter(sides.startswith, specs), key=len, default="")):
        names = ", ".join(spec.name for spec in specs.values())
        raise UserError(f"{path} is another architecture: its {len(kernels)} convolutions start with none of {names}")
    return dataclasses.replace(specs[pattern], epsilon=1.001e-5), len(pattern)


def _read_file(path: str) -> tuple[Layers, list[str], str | bytes | None]:
    """Returns the layers of the model and of nested ones, their names, and the JSON configuration if there is one."""
    data, config = files.read_bytes(path), None
    if path.lower().endswith(".keras"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        data, config = archive.read("model.weights.h5"), archive.read("config.json")
    with h5py.File(io.BytesIO(data)) as file:
        read_layers = _read_keras3_layers if "layers" in file else _read_keras2_layers
        layers, names = read_layers(file["layers"] if "layers" in file else file.get("model_weights", file))
        return list(filter(None, layers)), names, config or file.attrs.get("model_config")


def _read_keras2_layers(root: h5py.Group) -> tuple[Layers, list[str]]:
    """A nested model is one group. It lists its trainable weights first, and omits the layers that have none."""
    layers, names = [], list(root)
    for group in (root[name] for name in root.attrs["layer_names"]):
        by_layer: dict[str, list[np.ndarray]] = {}
        for name in group.attrs["weight_names"]:
            by_layer.setdefault(os.fsdecode(name).rpartition("/")[0], []).append(_read_array(group[name]))
        layers += [by_layer[name] for name in sorted(by_layer, key=_get_layer_position)]
        names += [keras_config.NESTED_MODEL] * (len(by_layer) > 1)
    return layers, names


def _get_layer_position(name: str) -> tuple[float, ...]:
    """Returns a sort key for the layer names of keras.applications, such as conv2_block10_1_conv, pool2_bn and bn."""
    if match := re.search(r"(?:^|/)(?:conv(\d)(?:_block(\d+)_(\d))?|pool(\d))[_/]", name):
        return (int(match[4]), math.inf) if match[4] else tuple(int(number or 0) for number in match.groups())
    return math.inf, name.rpartition("/")[2] != "bn"


def _read_keras3_layers(root: h5py.Group) -> tuple[Layers, list[str]]:
    """Orders the largest nested model first, and layers by the counter in their names (conv2d, conv2d_1, and so on)."""
    groups = {name: root[name] for name in sorted(root, key=lambda x: int(re.sub(r"^.*?(_(\d+))?$", r"0\2", x)))}
    layers: Layers = []
    names = list(groups)
    for nested in sorted((group["layers"] for group in groups.values() if "layers" in group), key=len, reverse=True):
        nested_layers, nested_names = _read_keras3_layers(nested)
        layers, names = layers + nested_layers, names + nested_names
    variables = [group["vars"] for group in groups.values()]
    return layers + [[_read_array(each[str(index)]) for index in range(len(each))] for each in variables], names


def _read_array(stored: h5py.Dataset) -> np.ndarray:
    if stored.external or stored.is_virtual:
        raise ValueError("it refers to other files")
    return stored[()]
