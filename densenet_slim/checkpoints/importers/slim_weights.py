"""Imports checkpoints without a model card: pudae's, and those that other slim code saved from `nets`."""

import dataclasses
import re

import numpy as np

from densenet_slim import tasks
from densenet_slim.checkpoints.class_mapping import get_default_class_names
from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.nets.specs import get_spec
from densenet_slim.transforms import presets
from densenet_slim.utils.errors import UserError

_PUDAE_SCOPES = (
    (r"^(\w+)/BatchNorm/", r"\1/conv1/BatchNorm/"),
    (r"/dense_block(\d+)/conv_block(\d+)", r"/block\1/layer\2"),
    (r"/dense_block(\d+)", r"/block\1"),
    (r"/transition_block(\d+)(/blk)?", r"/transition\1"),
    (r"/final_block(/BatchNorm)?", "/last_batch_norm_relu"),
)
_PUDAE_VARIABLES = (
    (r"/conv1/BatchNorm/", "/BatchNorm/"),
    (r"/block(\d+)/layer(\d+)/", r"/dense_block\1/conv_block\2/"),
    (r"/transition(\d+)/", r"/transition_block\1/blk/"),
    (r"/last_batch_norm_relu/", "/final_block/BatchNorm/"),
)


def convert_pudae_name(name: str) -> str:
    """Converts a variable or scope name from pudae's scheme to this package's. Other names are unchanged."""
    for pattern, replacement in _PUDAE_SCOPES:
        name = re.sub(pattern, replacement, name)
    return name


def convert_to_pudae_name(name: str) -> str:
    """Converts a DenseNet's variable name to pudae's scheme."""
    for pattern, replacement in _PUDAE_VARIABLES:
        name = re.sub(pattern, replacement, name)
    return name


def import_slim_checkpoint(tensors: dict[str, np.ndarray], source: str) -> tuple[dict[str, np.ndarray], ModelCard]:
    """Returns the renamed `tensors`, and the model card inferred from their names and shapes.

    Raises:
        UserError: If the root scope is not a DenseNet's name.
    """
    stem_kernel_name = next((name for name in tensors if re.fullmatch(r"\w+/conv1/weights", name)), "")
    root = stem_kernel_name.partition("/")[0]
    try:
        spec = get_spec(root)
    except ValueError:
        raise UserError(f"{source} holds no DenseNet: no variable is called <model name>/conv1/weights") from None
    if any("/dense_block" in name for name in tensors):
        spec = dataclasses.replace(spec, same_padding=True, epsilon=1.1e-5)
    renamed = {re.sub(f"^{root}/", f"{spec.name}/", convert_pudae_name(name)): value for name, value in tensors.items()}
    transform, _ = presets.get_preset(spec.name, channels=tensors[stem_kernel_name].shape[2])
    num_classes = len(renamed.get(f"{spec.name}/logits/biases", ()))
    return renamed, ModelCard(spec, transform, tasks.create_task(get_default_class_names(num_classes)))
