"""A DenseNet's operations and variable shapes, traced from `nets.densenet` once per spec and then cached on disk.

The cache is keyed by the source of `nets`. Only a cache miss imports TensorFlow.
"""

import dataclasses
import functools
import json
import pathlib
from typing import Literal, NamedTuple

from densenet_slim.nets import specs
from densenet_slim.utils.cache import Cache

IMAGES = "normalize"  # the name of the first operation's input

VariableShapes = dict[str, tuple[int, ...]]  # by variable name, in order of use


class Operation(NamedTuple):
    """One step of the inference pass. It depends on neither the weights' values nor the image size."""

    kind: Literal["conv", "batch_norm_relu", "concat", "max_pool", "average_pool", "global_pool"]
    name: str
    inputs: tuple[str, ...]
    variables: tuple[str, ...] = ()  # a kernel and any bias; or gamma, beta, the moving mean and the moving variance
    stride: int = 1  # of a convolution
    same_padding: bool = False  # TensorFlow's SAME instead of symmetric padding
    epsilon: float = 0.0


def list_operations(spec: specs.DenseNetSpec) -> tuple[Operation, ...]:
    """Returns the operations from the normalized images to the logits, in order of execution.

    There are none if `nets.densenet` was changed to use an op that they cannot represent.
    """
    return _load_trace(spec)[0]


def is_foldable(spec: specs.NetworkSpec) -> bool:
    """Returns whether `spec` is a DenseNet that ends with a global mean and a linear layer, and has only known ops."""
    kinds = [operation.kind for operation in list_operations(spec)] if isinstance(spec, specs.DenseNetSpec) else []
    return kinds[-2:] == ["global_pool", "conv"]


def get_variable_shapes(spec: specs.DenseNetSpec, num_classes: int, channels: int) -> VariableShapes:
    """Returns the shapes for images of `channels`. With `num_classes=0`, the classifier is omitted."""
    shapes = dict(_load_trace(spec)[1])
    first_kernel = next(iter(shapes))
    height, width, _, output_channels = shapes[first_kernel]
    shapes[first_kernel] = height, width, channels, output_channels
    for name in [name for name in shapes if "/logits/" in name]:
        shapes[name] = (*shapes[name][:-1], num_classes)
        if not num_classes:
            del shapes[name]
    return shapes


@functools.lru_cache(maxsize=32)
def _load_trace(spec: specs.DenseNetSpec) -> tuple[tuple[Operation, ...], VariableShapes]:
    def build_trace() -> bytes:
        from densenet_slim.checkpoints import tracing

        return json.dumps(tracing.trace_densenet(spec, IMAGES)).encode()

    own_path = pathlib.Path(__file__)
    sources = [*pathlib.Path(specs.__file__).parent.rglob("[!.]*.py"), own_path, own_path.with_name("tracing.py")]
    rows, shapes = json.loads(Cache("topology").load_or_build([dataclasses.asdict(spec)], build_trace, sources))
    operations = (Operation(**row | {key: tuple(row[key]) for key in ("inputs", "variables")}) for row in rows)
    return tuple(operations), {name: tuple(shape) for name, shape in shapes.items()}
