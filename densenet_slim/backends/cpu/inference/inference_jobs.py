"""The data format between `inference_program` and `inference_kernels`. This module does not import Numba."""

from typing import NamedTuple

from densenet_slim.backends.cpu import winograd_matrices
from densenet_slim.utils import hardware

CONVOLUTION, WINOGRAD_2, WINOGRAD_4, SPARSE, AVERAGE_POOL, MAX_POOL = range(6)  # WINOGRAD_n has n x n output tiles
HAS_AVX512 = hardware.has_cpu_feature("avx512vl")  # its registers hold two vectors a row; AVX2's hold six rows of one
ROWS = 7 if HAS_AVX512 else 6  # 7 divides the pixel count of every stage of a 224-pixel image
COLUMNS = 32  # the output channels in a panel of weights: two vectors
PRODUCT_COLUMNS = COLUMNS if HAS_AVX512 else COLUMNS // 2  # those of one product, whose weights are contiguous
MAX_POINTS, TILE_SIZE = len(winograd_matrices.F4_INPUT) ** 2, ROWS * COLUMNS
SPARSE_SIDE = 64  # a SPARSE job's weights are square panels, each of which fills half of the L1 cache
SPARSE_ROWS = 98  # the pixels that it multiplies by one panel; a divisor of the pixel counts of a 224-pixel image

RESAMPLED_ROWS = 16  # the image rows that `resample_columns` filters at a time: one vector for each channel
FINISHED, CLAIMS = 0, 8  # indices in `counters` of the finished jobs' count, and of a flag for each claimed job


class Job(NamedTuple):
    """One pass over memory, or a range of its rows. Kernels receive it as a row of int64."""

    kind: int
    row_count: int  # output pixels; for Winograd, tiles of output pixels
    depth: int  # the taps of a convolution, or the pixels in a pool's window
    input_offsets: int  # index in `tables` of one offset a row; for a pool, `depth` offsets a row
    output_offsets: int  # likewise; for Winograd, one offset for each pixel of a tile, with -1 outside the image
    input_width: int = 0  # channels
    output_width: int = 0
    coefficients: int = -1  # index in `constants` of the scales and then shifts that precede a ReLU on the input, or -1
    taps: int = 0  # index in `tables` of the `depth` offsets, from a row's input offset, that a convolution reads
    weights: int = 0  # index in `constants` of words, which are float32 or pairs of bfloat16
    # They are [panels, points, products, depth, PRODUCT_COLUMNS].
    # For SPARSE, they are [input panels, output panels, SPARSE_SIDE, SPARSE_SIDE].
    bias: int = 0  # index in `constants`
    relu: bool = False
    row_stride: int = 0  # between image rows of the input
    pass_size: int = 1  # the number of consecutive jobs that form its pass, and can run at the same time


def get_scratch_size(channel_count: int) -> int:
    """Returns how many values of `scratch` a job with `channel_count` input channels may overwrite."""
    return MAX_POINTS * (ROWS + 1) * (channel_count // COLUMNS + 2) * COLUMNS


def get_sums_size(channel_count: int) -> int:
    """Returns how many values of `sums` a job with `channel_count` output channels may overwrite."""
    return max(MAX_POINTS * TILE_SIZE, SPARSE_ROWS * (channel_count + 2 * SPARSE_SIDE))
