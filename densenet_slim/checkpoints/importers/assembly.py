"""Shared by the importers: assigns arrays to variable names in order of use, and checks their shapes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from densenet_slim import tasks
from densenet_slim.checkpoints import topology
from densenet_slim.checkpoints.class_mapping import get_default_class_names
from densenet_slim.checkpoints.model_card import LoadedCheckpoint, ModelCard
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError

MAX_CLASSES = 100_000


def assemble_checkpoint(
    source: str,
    spec: DenseNetSpec,
    kernels: Sequence[np.ndarray],
    norms: Sequence[Sequence[np.ndarray]],
    head: Sequence[np.ndarray],
    transform: Transform,
    label_mode: str | None = None,
) -> LoadedCheckpoint:
    """Returns the DenseNet `spec` with these arrays, without `head` if that does not take the pooled features.

    Args:
        source: The path, for error messages.
        spec: The network.
        kernels: HWIO convolution kernels, in order of use.
        norms: Gamma, beta, the moving mean and the moving variance of each batch normalization, in order of use.
        head: The classifier's [features, classes] matrix and any [classes] bias, or an empty sequence.
        transform: The preprocessing that the weights are assumed to expect.
        label_mode: The task, if the source declares it. 1,000 outputs are ImageNet's classes.

    Raises:
        UserError: If an array has the wrong shape.
    """
    if head and len(head[0]) != (feature_count := norms[-1][0].size):
        reason = f"its classifier has {len(head[0])} inputs, not the {feature_count} pooled features"
        return remove_classifier(assemble_checkpoint(source, spec, kernels, norms, (), transform), reason)
    num_classes = head[0].shape[1] if head else 0
    if num_classes > MAX_CLASSES:
        raise UserError(f"{source} exceeds the limit of {MAX_CLASSES:,} outputs")
    if kernels[0].shape[2:3] == (1,):
        transform = dataclasses.replace(transform, channels=1, mean=transform.mean[:1], std=transform.std[:1])
    shapes = topology.get_variable_shapes(spec, num_classes, transform.network_channels)
    kernel_values = iter([*kernels, *(matrix[None, None] for matrix in head[:1])])
    vector_values = iter([*(part for norm in norms for part in norm), *head[1:], np.zeros(num_classes)])
    weights = {
        name: next(kernel_values if len(shape) == 4 else vector_values, np.empty(0)) for name, shape in shapes.items()
    }
    check_shapes(f"{source} is not a supported DenseNet", weights, shapes)
    with np.errstate(all="ignore"):  # `loading` reports a value that is not finite
        weights = {name: np.asarray(value, np.float32) for name, value in weights.items()}
    is_imagenet = num_classes in (1000, 1001)
    task = tasks.create_task(get_default_class_names(num_classes), label_mode)
    card = ModelCard(spec, transform, task, has_class_names=is_imagenet)
    declares_task = is_imagenet or bool(label_mode)
    return LoadedCheckpoint(card, weights, source, declares_task=declares_task, declares_preprocessing=False)


def remove_classifier(checkpoint: LoadedCheckpoint, reason: str) -> LoadedCheckpoint:
    """Returns the backbone of `checkpoint`, with `reason` as its `classifier_error`."""
    weights = {name: value for name, value in checkpoint.weights.items() if "/logits/" not in name}
    card = dataclasses.replace(checkpoint.card, task=tasks.create_task(()))
    return dataclasses.replace(checkpoint, card=card, weights=weights, classifier_error=reason)


def check_shapes(source: str, weights: dict[str, np.ndarray], shapes: dict[str, tuple[int, ...]]) -> None:
    """Raises UserError, naming `source`, if a variable in both `weights` and `shapes` differs in shape."""
    for name, shape in shapes.items():
        if name in weights and weights[name].shape != shape:
            raise UserError(f"{source}: {name} has shape {list(weights[name].shape)}, and {list(shape)} is needed")
