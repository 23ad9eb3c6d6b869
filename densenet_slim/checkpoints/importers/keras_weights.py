"""Imports the DenseNets of keras.applications from .h5, .weights.h5 and .keras files."""

import dataclasses
import io
import json
import re
import zipfile
import zlib

import h5py
import numpy as np

from densenet_slim.checkpoints.importers import assembly, keras_config
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError


def import_keras_file(path: str) -> LoadedCheckpoint:
    """Returns the DenseNet in `path`, without its classifier if that cannot be reproduced.

    The stored model configuration is parsed as JSON. No object in it is instantiated, so none of its code runs.

    Raises:
        UserError: If the file is unreadable or is not a plain DenseNet.
    """
    try:
        layers, layer_names, config = _read_file(path)
        kernels = [arrays[0] for arrays in layers if len(arrays) == 1]
        norms = [arrays for arrays in layers if len(arrays) == 4]
        heads = [arrays for arrays in layers if len(arrays) == 2]
        if not kernels or any(len(arrays) not in (0, 1, 2, 4) for arrays in layers):
            raise UserError(f"{path} is not a bare Keras DenseNet; if one is wrapped inside, save that model by itself")
        if len(heads) > 1:
            raise UserError(f"{path} has {len(heads)} layers with a bias; a plain DenseNet has one, its classifier")
        head = heads[0] if heads else []
        if config:
            model = keras_config.describe_configuration(json.loads(config), path)
        else:
            model = keras_config.describe_layer_names(layer_names, path)
    except UserError:
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is not a readable Keras weights file ({error})") from None
    error_message = model.classifier_error if head else None
    checkpoint = assembly.assemble_checkpoint(
        path,
        kernels,
        norms,
        [] if error_message else head,
        Transform(model.image_size),
        label_mode=model.label_mode,
        epsilon=1.001e-5,
    )
    return dataclasses.replace(checkpoint, classifier_error=error_message)


def _read_file(path: str) -> tuple[list[list[np.ndarray]], list[str], str | bytes | None]:
    """Returns each layer's arrays, the layers' names, and the model's JSON configuration if the file has one."""
    data, config = files.read_bytes(path), None
    if path.lower().endswith(".keras"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        data, config = archive.read("model.weights.h5"), archive.read("config.json")
    with h5py.File(io.BytesIO(data)) as file:
        root = file["layers"] if "layers" in file else file.get("model_weights", file)
        layers = _read_keras3_layers(root) if "layers" in file else _read_keras2_layers(root)
        return layers, list(root), config or file.attrs.get("model_config")


def _read_keras2_layers(root: h5py.Group) -> list[list[np.ndarray]]:
    groups = [root[name] for name in root.attrs["layer_names"]]
    return [[_read_array(group[name]) for name in group.attrs["weight_names"]] for group in groups]


def _read_keras3_layers(root: h5py.Group) -> list[list[np.ndarray]]:
    """Returns each layer's arrays, ordered by the counter in its name (conv2d, conv2d_1, and so on)."""
    names = sorted(root, key=lambda name: int(match[1]) if (match := re.search(r"_(\d+)$", name)) else 0)
    groups = [root[name]["vars"] for name in names]
    return [[_read_array(group[str(index)]) for index in range(len(group))] for group in groups]


def _read_array(stored: h5py.Dataset) -> np.ndarray:
    if stored.external or stored.is_virtual:
        raise ValueError("it refers to other files")
    return stored[()]
