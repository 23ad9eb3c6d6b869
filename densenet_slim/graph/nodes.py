"""The folded graph: a list of nodes that each runtime and file format translates. Tensors are NHWC."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

INPUT, LOGITS, PREDICTIONS = "input", "logits", "predictions"  # the tensor names of every export
PIXELS = "pixels"  # in a serving file, the resized image, which takes the place of INPUT

Shape = tuple[int, int, int]  # height, width, channels
Pads = tuple[tuple[int, int], ...]  # (before, after) for the rows, and for the columns
NO_PADS: Pads = ((0, 0), (0, 0))
ElementwiseOp = Literal["Add", "Sub", "Max", "Exp", "Log", "LogSoftmax"]  # ONNX's names


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. `inputs` are the names of earlier nodes."""

    name: str
    inputs: tuple[str, ...]
    shape: Shape  # of its output


Graph = Sequence[Node]  # in order of execution, from `Input` to the node that outputs logits [N, 1, 1, classes]


class Input(Node):
    """Pixels, 0..255."""


@dataclass(frozen=True, eq=False)
class Standardize(Node):
    """Subtracts each image's mean, and divides by its standard deviation."""

    min_variance: float


@dataclass(frozen=True, eq=False)
class Affine(Node):
    """x * scale + shift, per channel, and then ReLU if `relu`."""

    scale: np.ndarray
    shift: np.ndarray
    relu: bool

    @property
    def scales(self) -> bool:
        """Whether any channel's scale differs from 1."""
        return bool((self.scale != 1).any())


@dataclass(frozen=True, eq=False)
class Conv(Node):
    """A convolution with a bias, and then ReLU if `relu`."""

    kernel: np.ndarray  # [side, side, inputs, outputs]
    bias: np.ndarray
    stride: int = 1
    pads: Pads = NO_PADS
    relu: bool = False

    @property
    def side(self) -> int:
        """The kernel's height and width."""
        return len(self.kernel)


class Concat(Node):
    """Concatenation along the channel axis."""


@dataclass(frozen=True, eq=False)
class MaxPool(Node):
    """3x3 with stride 2. Padded positions are ignored."""

    pads: Pads
    after_relu: bool  # if so, zero padding is equivalent


class AveragePool(Node):
    """2x2 with stride 2. An odd last row and column are dropped."""


class GlobalPool(Node):
    """The mean over all pixels."""


@dataclass(frozen=True, eq=False)
class Elementwise(Node):
    """One step of an ensemble's mean. LogSoftmax is over the channels."""

    op: ElementwiseOp


@dataclass(frozen=True, eq=False)
class UnfoldedNetwork(Node):
    """Input normalization and a whole slim network. Only TensorFlow can run it."""

    apply: Callable[[Any], Any]  # maps a tensor of pixels to `functional.Outputs`


def find_consumers(graph: Graph, name: str) -> list[Node]:
    """Returns the nodes that read the output of the node `name`."""
    return [node for node in graph if name in node.inputs]


def map_consumers(graph: Graph) -> dict[str, list[Node]]:
    """Returns the result of `find_consumers` for every node's name, in one pass."""
    consumers: dict[str, list[Node]] = {node.name: [] for node in graph}
    for node in graph:
        for name in consumers.keys() & node.inputs:
            consumers[name].append(node)
    return consumers


def find_consumer_conv(consumers: dict[str, list[Node]], name: str) -> Conv | None:
    """Returns the convolution that is the only consumer of `name`, directly or through an average pool, or None."""
    match consumers[name]:
        case [Conv() as conv]:
            return conv
        case [AveragePool() as pool]:
            return find_consumer_conv(consumers, pool.name)
    return None


def get_feature_map_name(graph: Graph) -> str:
    """Returns the name of the global pool's input."""
    return next(node.inputs[0] for node in graph if isinstance(node, GlobalPool))


def compute_same_padding(sides: Sequence[int], kernel_size: int, stride: int) -> Pads:
    """Returns TensorFlow's SAME padding for an input whose height and width are `sides`."""
    totals = (max((-(-side // stride) - 1) * stride + kernel_size - side, 0) for side in sides)
    return tuple((total // 2, total - total // 2) for total in totals)


def compute_symmetric_padding(kernel_size: int) -> Pads:
    """Returns a padding of half of `kernel_size` on all four edges."""
    return ((kernel_size // 2,) * 2,) * 2
