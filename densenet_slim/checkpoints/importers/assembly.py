"""Shared by the importers: assigns arrays to variable names in order of use, and checks their shapes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from densenet_slim import tasks
from densenet_slim.checkpoints import topology
from densenet_slim.checkpoints.class_mapping import get_default_class_names
from densenet_slim.checkpoints.model_card import LoadedCheckpoint, ModelCard
from densenet_slim.nets.specs import NAMED_SPECS, DenseNetSpec
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError

NORM_PARTS = ("gamma", "beta", "moving_mean", "moving_variance")


def assemble_checkpoint(
    source: str,
    kernels: Sequence[np.ndarray],
    norms: Sequence[Sequence[np.ndarray]],
    head: Sequence[np.ndarray],
    transform: Transform,
    class_names: Sequence[str] | None = None,
    label_mode: str | None = None,
    **spec_changes: float | bool,
) -> LoadedCheckpoint:
    """Returns the ImageNet-style DenseNet that has as many layers as the arrays.

    Args:
        source: The path, for error messages.
        kernels: HWIO convolution kernels, in order of use.
        norms: The arrays of NORM_PARTS for each batch normalization, in order of use.
        head: The classifier's [features, classes] matrix and [classes] bias, or an empty sequence.
        transform: The preprocessing that the weights expect.
        class_names: The name of each output, if the source has names.
        label_mode: The task, if the source declares it. 1,000 outputs are ImageNet's classes.
        spec_changes: Fields to replace in the spec.

    Raises:
        UserError: If no known DenseNet has that layer count, or an array has the wrong shape.
    """
    specs = [spec for spec in NAMED_SPECS.values() if spec.stem == "imagenet"]
    spec = next((spec for spec in specs if len(kernels) == len(norms) - 1 == _count_convolutions(spec)), None)
    if spec is None:
        known_names = ", ".join(sorted({spec.name for spec in specs}))
        raise UserError(
            f"{source} has {len(kernels)} convolutions and {len(norms)} normalizations, "
            f"so it is none of the plain DenseNets ({known_names})"
        )
    spec = dataclasses.replace(spec, **spec_changes)  # type: ignore[arg-type]
    num_classes = head[1].size if head else 0
    if kernels[0].shape[2:3] == (1,):
        transform = dataclasses.replace(transform, channels=1, mean=transform.mean[:1], std=transform.std[:1])
    shapes = topology.get_variable_shapes(spec, num_classes, transform.network_channels)
    kernel_values = iter([*kernels, *(matrix[None, None] for matrix in head[:1])])
    vector_values = iter([*(part for norm in norms for part in norm), *head[1:]])
    weights = {
        name: next(kernel_values if len(shape) == 4 else vector_values, np.empty(0)) for name, shape in shapes.items()
    }
    check_shapes(source, weights, shapes)
    if head and class_names and len(class_names) != num_classes:
        raise UserError(f"{source} has {num_classes} outputs, but its configuration names {len(class_names)} classes")
    names = class_names if head and class_names else get_default_class_names(num_classes)
    weights = {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}
    is_imagenet = num_classes in (1000, 1001)
    card = ModelCard(
        spec, transform, tasks.create_task(names, label_mode), has_class_names=is_imagenet or bool(class_names)
    )
    return LoadedCheckpoint(card, weights, source, declares_task=is_imagenet or bool(label_mode))


def check_shapes(source: str, weights: dict[str, np.ndarray], shapes: dict[str, tuple[int, ...]]) -> None:
    """Raises UserError, naming `source`, if a variable in both `weights` and `shapes` differs in shape."""
    for name, shape in shapes.items():
        if name in weights and weights[name].shape != shape:
            raise UserError(f"{source}: {name} has shape {list(weights[name].shape)}, and {list(shape)} is needed")


def _count_convolutions(spec: DenseNetSpec) -> int:
    return 2 * sum(spec.blocks) + len(spec.blocks)
