"""The nodes of an int8 graph, in addition to `Concat`.

Tensors store levels 0..255 with a scale of one. Each channel's real scale is folded into the weights that read it,
so a concatenation never rescales and loses no precision.
"""

from dataclasses import dataclass

import numpy as np

from densenet_slim.graph.nodes import Node, Pads

MAX_LEVEL = 255


class Quantize(Node):
    """Rounds to the nearest level."""


class Dequantize(Node):
    """Casts levels to float32."""


@dataclass(frozen=True, eq=False)
class Threshold(Node):
    """max(x - levels, 0): normalization and ReLU without rounding."""

    levels: np.ndarray  # uint8 [channels]


@dataclass(frozen=True, eq=False)
class Conv(Node):
    """round((conv(x, kernel) + bias) * multiplier), clipped to 0..255, which is also its ReLU."""

    kernel: np.ndarray  # int8 [side, side, inputs, outputs]; one input if depthwise
    bias: np.ndarray  # int32 [outputs]
    multiplier: np.ndarray  # float32 [outputs]
    stride: int
    pads: Pads
    depthwise: bool
