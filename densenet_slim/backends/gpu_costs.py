"""Estimates whether compiling a network for a GPU saves more time than it takes.

The estimates depend on the network and the data alone, so that every worker and every replay decides alike.
"""

import dataclasses
from collections.abc import Mapping

from densenet_slim.nets.functional import Outputs

_COMPILE_SECONDS_PER_LAYER = 0.4  # XLA's CPU time for densenet121's step, from benchmarks/gpu/compile_counts.py
_TRACE_SECONDS_PER_LAYER = 0.1
_LAUNCH_SECONDS_PER_LAYER = 3e-4  # assumed: about 20 uncompiled ops of 15 microseconds
_SECONDS_PER_VALUE = 7e-11  # from timm's published densenet121 training rate on an RTX 3090
_COMPILED_TIME_FRACTION = 0.5  # timm's published inference rates give 0.53 to 0.58
_COMPILED_LAUNCH_FRACTION = 0.25
_INFERENCE_FRACTION = 1 / 3  # of a training step's run time and compile time


@dataclasses.dataclass(frozen=True)
class Workload:
    """One batch through a network. Sizes count the values that its normalizations read."""

    layer_count: int
    total_size: int
    max_size: int
    is_training: bool

    @classmethod
    def from_network(
        cls, shapes: Mapping[str, tuple[int, ...]], outputs: Outputs, batch_size: int, is_training: bool
    ) -> "Workload":
        """`shapes` and `outputs` are the results of `functional.describe_network`."""
        sizes = [batch_size * shape.num_elements() for shape in outputs.input_shapes.values()]
        return cls(sum(len(shape) > 1 for shape in shapes.values()), sum(sizes), max(sizes, default=0), is_training)

    def estimate_seconds(self, is_compiled: bool, area_fraction: float = 1) -> float:
        """Returns the time of one batch whose images have `area_fraction` of the full size's pixels."""
        launches, traffic = self.layer_count * _LAUNCH_SECONDS_PER_LAYER, self.total_size * _SECONDS_PER_VALUE
        if is_compiled:
            launches, traffic = launches * _COMPILED_LAUNCH_FRACTION, traffic * _COMPILED_TIME_FRACTION
        return max(launches, traffic * area_fraction) * (1 if self.is_training else _INFERENCE_FRACTION)

    def estimate_setup_seconds(self, is_compiled: bool) -> float:
        """Returns the time that precedes the first batch of each image size."""
        seconds = self.layer_count * (_TRACE_SECONDS_PER_LAYER + is_compiled * _COMPILE_SECONDS_PER_LAYER)
        return seconds * (1 if self.is_training else _INFERENCE_FRACTION)

    def is_worth_compiling(self, batch_count: float) -> bool:
        """Returns whether `batch_count` batches finish sooner with compilation."""
        saving = batch_count * (self.estimate_seconds(False) - self.estimate_seconds(True))
        return saving > self.estimate_setup_seconds(True) - self.estimate_setup_seconds(False)
