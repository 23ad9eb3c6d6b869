"""The tile sizes of the convolution kernels. benchmarks/gpu/tune_tiles.py measures the alternatives."""

from typing import NamedTuple


class Tiling(NamedTuple):
    """How a launch is divided.

    Attributes:
        rows: Pixels in a tile.
        columns: Channels in a tile: outputs in the forward pass, and inputs in the backward pass.
        depth: The most channels that one matrix product sums over.
        warp_count: Warps in a program.
        stage_count: Tiles that are loaded ahead, plus one.
        program_count: Backward only: the programs that share out the tiles. Each writes a partial kernel gradient.
    """

    rows: int
    columns: int
    depth: int
    warp_count: int = 4
    stage_count: int = 3
    program_count: int = 0


def choose_tiling(is_backward: bool, side: int, pixel_count: int, output_count: int, capability: int) -> Tiling:
    """Returns the tiling of a `side` x `side` convolution. Below capability 90, it fits 99 KB of shared memory."""
    is_large = pixel_count >= 16384
    if not is_backward:
        if side == 1:
            return Tiling(128, 128, 32, 8) if is_large else Tiling(64, 64, 64, 4, 4)
        return Tiling(128, 32, 32, 8) if is_large else Tiling(64, 32, 64)
    if side == 1:
        return Tiling(64, 64, 128, 4, 3 if capability >= 90 else 2, 264)
    return Tiling(32, 64, 32, 4, 2, 264 if is_large else 132)
