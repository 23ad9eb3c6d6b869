"""The tile sizes of the convolution kernels. benchmarks/gpu/tune_tiles.py tunes them for a GPU."""

import json
from typing import NamedTuple

from densenet_slim.utils.cache import Cache
from densenet_slim.utils.version import __version__

_CACHE = Cache("cuda")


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


class ConvolutionKind(NamedTuple):
    """The convolutions of a block that share a tiling. `side` is the kernel's."""

    is_backward: bool
    side: int
    pixel_count: int
    output_count: int


TunedTilings = tuple[tuple[ConvolutionKind, Tiling], ...]


def read_tuned_tilings(device: str) -> TunedTilings:
    """Returns what `write_tuned_tilings` stored for `device`, the result of `gpu.describe_devices`."""
    rows = json.loads(_CACHE.read([device, __version__]) or "[]")
    return tuple((ConvolutionKind(*kind), Tiling(*tiling)) for kind, tiling in rows)


def write_tuned_tilings(device: str, tilings: dict[ConvolutionKind, Tiling]) -> None:
    """Adds `tilings` to those that the cache has for `device`."""
    _CACHE.write([device, __version__], json.dumps([*(dict(read_tuned_tilings(device)) | tilings).items()]).encode())


def get_default_tiling(kind: ConvolutionKind, capability: int) -> Tiling:
    """Returns the tiling that is used without tuning. Below capability 90, it fits 99 KB of shared memory."""
    is_backward, side, is_large = kind.is_backward, kind.side, kind.pixel_count >= 16384
    if not is_backward:
        if side == 1:
            return Tiling(128, 128, 32, 8) if is_large else Tiling(64, 64, 64, 4, 4)
        return Tiling(128, 32, 32, 8) if is_large else Tiling(64, 32, 64)
    if side == 1:
        return Tiling(64, 64, 128, 4, 3 if capability >= 90 else 2, 264)
    return Tiling(32, 64, 32, 8, 2, 264 if is_large else 132)
