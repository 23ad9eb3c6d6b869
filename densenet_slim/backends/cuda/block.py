"""The static description of a dense block, and the layout of its buffers."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

from densenet_slim.backends.cuda.program import Program
from densenet_slim.backends.cuda.tiling import ConvolutionKind, Tiling, TunedTilings, get_default_tiling

FLOAT = "float32"
MAX_BUFFER_SIZE = 2**31 - 2**20  # indices are 32-bit


class Layer(NamedTuple):
    """A normalization with ReLU, and then a convolution or, in a block's last layer, a pool."""

    channel_count: int
    is_fixed: bool  # whether it normalizes with given moments instead of the batch's
    epsilon: float
    side: int  # of the kernel; for the last layer, 1 for no pool, 2 for an average and 3 for a maximum
    output_count: int = 0  # 0 for the last layer
    is_bottleneck: bool = False  # whether the next layer reads its output, which otherwise joins the block


@dataclasses.dataclass(frozen=True)
class Block:
    """The static description of a block. `layers` end with one that has no convolution."""

    image_shape: tuple[int, int, int]  # batch size, height, width
    input_channels: int
    layers: tuple[Layer, ...]
    dtype: str
    capability: int  # the GPU's compute capability, such as 90
    tuned_tilings: TunedTilings = ()

    @property
    def pixel_count(self) -> int:
        return math.prod(self.image_shape)

    @functools.cached_property
    def channel_count(self) -> int:
        return self.input_channels + sum(layer.output_count for layer in self.layers if not layer.is_bottleneck)

    @functools.cached_property
    def output_shape(self) -> tuple[int, int, int]:
        """The batch size, height and width after the last layer's pool."""
        (batch_size, *sides), window = self.image_shape, self.layers[-1].side
        height, width = (side if window == 1 else (side + (window == 3)) // 2 for side in sides)
        return batch_size, height, width

    @functools.cached_property
    def norm_offsets(self) -> list[int]:
        """Where each layer starts in `affine`, `moments` and `coefficients`, and then their size."""
        return [0, *itertools.accumulate(2 * layer.channel_count for layer in self.layers)]

    @functools.cached_property
    def kernel_offsets(self) -> list[int]:
        """Where each layer starts in `kernels`, and then its size."""
        return [0, *itertools.accumulate(each.side**2 * each.channel_count * each.output_count for each in self.layers)]


class Source(NamedTuple):
    """The buffer that a layer reads."""

    name: str
    stride: int
    statistics_offset: int
    new_channel_count: int  # those that no earlier layer read


def pad_channels(channel_count: int) -> int:
    """Returns the stride of a buffer of `channel_count` channels."""
    return divide_up(channel_count, 16) * 16


def divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class ProgramBuilder:
    """What the two passes share: the buffers' names and sizes, and the constants that follow from the block."""

    def __init__(self, block: Block) -> None:
        self.block, self.program, self.stride = block, Program(), pad_channels(block.channel_count)
        self.pixels = block.pixel_count
        self.alignment = math.gcd(16, *(layer.channel_count for layer in block.layers))
        self.kernel_alignment = math.gcd(8, *block.kernel_offsets)
        self.is_copied = self.stride != block.input_channels
        self.features = self.add_image("features" if self.is_copied else "images", self.stride)
        self.sources = [Source(self.features, self.stride, 0, block.input_channels)]
        statistics_size = 2 * self.stride
        for index, layer in enumerate(block.layers):
            source = self.sources[0]._replace(new_channel_count=layer.output_count)
            if layer.is_bottleneck:
                stride = pad_channels(layer.output_count)
                source = Source(
                    self.add_image(f"bottleneck{index}", stride), stride, statistics_size, layer.output_count
                )
                statistics_size += 2 * stride
            self.sources.append(source)
        for name in ("affine", "moments", "coefficients", "affine_gradient"):
            self.program.add_buffer(name, FLOAT, block.norm_offsets[-1])
        for name in ("statistics", "corrections"):
            self.program.add_buffer(name, FLOAT, statistics_size)
        for name in ("kernels", "kernel_gradient"):
            self.program.add_buffer(name, block.dtype, block.kernel_offsets[-1])
        output_size = math.prod(block.output_shape) * self.stride
        self.program.add_buffer("output", block.dtype, output_size)
        self.program.add_buffer("argmax", "int8", output_size if block.layers[-1].side == 3 else 1)

    def add_image(self, name: str, stride: int) -> str:
        return self.program.add_buffer(name, self.block.dtype, self.pixels * stride)

    def get_layer_arguments(self, index: int) -> dict[str, int]:
        """Returns the integers that locate the weights and the statistics of layer `index`."""
        return {
            "channel_count": self.block.layers[index].channel_count,
            "is_fixed": self.block.layers[index].is_fixed,
            "norm_offset": self.block.norm_offsets[index],
            "kernel_offset": self.block.kernel_offsets[index],
            "statistics_offset": self.sources[index].statistics_offset,
        }

    def get_pool_constants(self) -> dict[str, int]:
        block = self.block
        return {
            "HEIGHT": block.image_shape[1],
            "WIDTH": block.image_shape[2],
            "OUTPUT_HEIGHT": block.output_shape[1],
            "OUTPUT_WIDTH": block.output_shape[2],
            "CHANNELS": block.channel_count,
            "STRIDE": self.stride,
            "WINDOW": block.layers[-1].side,
            "ROWS": 32,
            "COLUMNS": 64,
        }

    def get_convolution_constants(self, layer: Layer, tiling: Tiling) -> dict[str, int]:
        return {
            "PIXELS": self.pixels,
            "HEIGHT": self.block.image_shape[1],
            "WIDTH": self.block.image_shape[2],
            "SIDE": layer.side,
            "OUTPUTS": layer.output_count,
            "KERNEL_ALIGNMENT": self.kernel_alignment,
            "ROWS": tiling.rows,
            "STAGES": tiling.stage_count,
            "warp_count": tiling.warp_count,
        }

    def choose_tiling(self, is_backward: bool, layer: Layer) -> Tiling:
        kind = ConvolutionKind(is_backward, layer.side, self.pixels, layer.output_count)
        return dict(self.block.tuned_tilings).get(kind) or get_default_tiling(kind, self.block.capability)
