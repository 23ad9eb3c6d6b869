"""Reads what a Keras file states about its layers without weights: input size, pooling and activations."""

import dataclasses
import re
from typing import Any

from densenet_slim.utils.errors import UserError

NESTED_MODEL = "<nested model>"  # in place of the names of its layers, if the file omits some
_DEFAULT_IMAGE_SIZE = 224
_BACKBONE_LAYERS = {"InputLayer", "ZeroPadding2D", "Conv2D", "BatchNormalization", "relu", "Concatenate"}
_BACKBONE_LAYERS |= {"MaxPooling2D", "AveragePooling2D"}
_IDENTITY_LAYERS = re.compile(r"linear|Flatten|Identity|.*Dropout.*|Random.*")  # at inference
_POOLED_CLASSIFIER = ["relu", "GlobalAveragePooling2D", "Dense"]


@dataclasses.dataclass(frozen=True)
class KerasModel:
    """`classifier_error` says why the classifier cannot be reproduced, or is None if it can."""

    image_size: int = _DEFAULT_IMAGE_SIZE
    label_mode: str | None = None
    classifier_error: str | None = None


def describe_configuration(config: dict[str, Any], norm_count: int, source: str) -> KerasModel:
    """Describes a model from its parsed configuration. Its backbone ends with normalization number `norm_count`.

    Raises:
        UserError: If the backbone has a layer that a plain DenseNet lacks. `source` names the file.
    """
    layers = config["config"]["layers"]
    operations = [name for name in _list_operations(config) if not _IDENTITY_LAYERS.fullmatch(name)]
    head_start = [index for index, name in enumerate(operations, 1) if name == "BatchNormalization"][norm_count - 1]
    if unknown := [name for name in operations[:head_start] if name not in _BACKBONE_LAYERS]:
        raise UserError(f"{source} has a {unknown[0]} layer, which a plain Keras DenseNet lacks")
    head, input_config = operations[head_start:], layers[0]["config"]
    shape = input_config.get("batch_shape") or input_config.get("batch_input_shape") or [None] * 3
    if head[:3] != _POOLED_CLASSIFIER or head[3:] not in ([], ["softmax"], ["sigmoid"]):
        expected = f"{', '.join(_POOLED_CLASSIFIER)}, and then softmax, sigmoid or nothing"
        return KerasModel(classifier_error=f"its head is {', '.join(head)}; the supported head is {expected}")
    if shape[1] != shape[2]:
        return KerasModel(classifier_error=f"its input of {shape[1]}x{shape[2]} pixels is not square")
    return KerasModel(shape[1] or _DEFAULT_IMAGE_SIZE, {"softmax": "single", "sigmoid": "multi"}.get(head[-1]))


def _list_operations(layer: dict[str, Any]) -> list[str]:
    """Returns the layer's class name and its activation. An activation layer gives only the latter."""
    kind, config = layer["class_name"], layer["config"]
    if "layers" in config:
        return [name for nested_layer in config["layers"] for name in _list_operations(nested_layer)]
    if kind == "Softmax" or (kind == "ReLU" and not any(map(config.get, ("max_value", "negative_slope", "threshold")))):
        return [kind.lower()]
    activation = str(config.get("activation", "linear"))
    return [activation] if kind == "Activation" else [kind, activation]


def describe_layer_names(names: list[str], source: str) -> KerasModel:
    """Describes a model from a file with only weights, which stores the layers' names and not their activations.

    Raises:
        UserError: If a name shows that the model rescales its input. `source` names the file.
    """
    if scaling := [name for name in names if re.match(r"rescaling|normalization|true_?divide|tf\.math\.truediv", name)]:
        raise UserError(f"{source} has the layer {scaling[0]}, which a plain Keras DenseNet lacks")
    if pooling := [name for name in names if re.fullmatch(r"max_pool|global_max_pooling2d(_\d+)?", name)]:
        return KerasModel(classifier_error=f"its head pools with {pooling[0]}, not with the mean")
    if unknown := [name for name in names if re.match(r"lambda|tf\.", name)]:
        return KerasModel(classifier_error=f"it does not store what its layer {unknown[0]} computes")
    if NESTED_MODEL in names and not any(re.match("avg_pool|global_average_pooling2d", name) for name in names):
        return KerasModel(classifier_error="it does not store how its nested model pools")
    return KerasModel()
