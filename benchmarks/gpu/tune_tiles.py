"""Times the CUDA backend's convolution kernels at alternative tile sizes, and stores the fastest in the user's cache.

  python -m benchmarks.gpu.tune_tiles densenet121:224:32 densenet_bc_100_12:32:64

It needs a GPU, PyTorch and Triton. A time covers one kind of convolution in all the layers of one block, with the
launches that finalize it. A run with new tiles repeats its trial.
"""

import collections
import dataclasses
import functools
import itertools
import math
import multiprocessing
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import triton

from densenet_slim.backends.cuda.backward_pass import build_backward_program
from densenet_slim.backends.cuda.block import Block, Layer
from densenet_slim.backends.cuda.forward_pass import build_forward_program
from densenet_slim.backends.cuda.kernels import import_kernel
from densenet_slim.backends.cuda.program import Launch
from densenet_slim.backends.cuda.tiling import ConvolutionKind, Tiling, get_default_tiling, write_tuned_tilings
from densenet_slim.nets.specs import get_spec
from densenet_slim.utils import gpu

_PROGRAM_COUNTS = (66, 132, 264, 396)
# By (is_backward, side): rows, columns, depth, warps and stages.
_CANDIDATES = {
    (False, 1): [
        (64, 32, 64, 4, 4),
        (64, 32, 128, 4, 3),
        (64, 64, 64, 4, 4),
        (64, 64, 128, 4, 3),
        (64, 128, 32, 4, 3),
        (64, 128, 64, 4, 3),
        (64, 128, 64, 4, 4),
        (128, 128, 32, 4, 3),
        (128, 128, 64, 4, 3),
        (128, 128, 32, 8, 4),
        (128, 128, 64, 8, 3),
        (256, 128, 32, 8, 3),
        (32, 64, 128, 4, 3),
    ],
    (False, 3): [
        (32, 32, 64, 2, 3),
        (64, 16, 128, 4, 3),
        (64, 32, 64, 4, 3),
        (64, 32, 128, 4, 2),
        (64, 32, 128, 4, 3),
        (128, 32, 16, 4, 4),
        (128, 32, 32, 4, 3),
        (128, 32, 64, 4, 2),
        (128, 32, 64, 4, 3),
        (128, 32, 64, 8, 3),
        (128, 32, 128, 8, 2),
        (256, 32, 32, 8, 3),
        (256, 32, 64, 8, 2),
    ],
    (True, 1): [
        (64, 64, 128, 4, 3),
        (64, 64, 128, 4, 2),
        (32, 64, 128, 4, 3),
        (32, 64, 128, 4, 4),
        (32, 128, 128, 8, 4),
        (64, 128, 128, 8, 3),
        (64, 32, 128, 4, 3),
    ],
    (True, 3): [
        (32, 64, 32, 4, 2),
        (32, 64, 32, 4, 3),
        (64, 64, 32, 4, 2),
        (32, 128, 32, 8, 3),
        (64, 128, 32, 8, 2),
        (64, 128, 32, 8, 3),
        (64, 64, 32, 8, 3),
        (64, 32, 32, 4, 2),
    ],
}


def list_blocks(case: str) -> Iterator[Block]:
    """Yields the blocks of MODEL:IMAGE_SIZE:BATCH_SIZE, in bfloat16."""
    name, size, batch_size = case.split(":")
    spec, (major, minor) = get_spec(name), torch.cuda.get_device_capability()
    side, channel_count, growth = int(size) // spec.output_strides[0], spec.stem_channels, spec.growth
    for layer_count in spec.blocks:
        layers = []
        for count in range(channel_count, channel_count + layer_count * growth, growth):
            layers += [Layer(count, False, 1e-5, 1, 4 * growth, True)] * spec.bottleneck
            layers.append(Layer(4 * growth if spec.bottleneck else count, False, 1e-5, 3, growth))
        layers.append(Layer(channel_count + layer_count * growth, False, 1e-5, 1))
        yield Block((int(batch_size), side, side), channel_count, tuple(layers), "bfloat16", 10 * major + minor)
        side, channel_count = side // 2, int(layers[-1].channel_count * spec.compression)


@functools.cache
def _get_random_values(dtype: str) -> torch.Tensor:
    return torch.rand(1 << 27, device="cuda", dtype=getattr(torch, dtype))


def _bind_launch(launch: Launch, buffers: dict[str, torch.Tensor]) -> Any:
    """Compiles the launch, and returns a function that runs it."""
    kernel = import_kernel(launch.kernel.name)
    pointers = [torch.tensor(launch.arguments, dtype=torch.int32).cuda(), *(buffers[name] for name in launch.buffers)]
    options = dict(launch.kernel.constants) | {"num_warps": launch.kernel.warp_count}
    kernel.warmup(*pointers, grid=launch.grid, **options)
    return functools.partial(kernel[launch.grid], *pointers, **options)


def _time_tiling(lock: Any, task: tuple[Block, ConvolutionKind, Tiling]) -> float:
    """Returns the microseconds, or infinity if the kernel cannot run with those tiles."""
    block, kind, tiling = task
    is_backward, side, tiled = kind.is_backward, kind.side, dataclasses.replace(block, tuned_tilings=((kind, tiling),))
    program = (build_backward_program if is_backward else build_forward_program)(tiled)
    launches = [
        launch
        for pair in itertools.pairwise(program.launches)
        if dict(pair[0].kernel.constants).get("SIDE") == side
        for launch in pair
    ]
    with lock:
        buffers = {}
        for name in {name for launch in launches for name in launch.buffers}:
            dtype, size = program.buffers[name]
            buffers[name] = _get_random_values(dtype)[:size].clone()
    try:
        calls, graph = [_bind_launch(launch, buffers) for launch in launches], torch.cuda.CUDAGraph()
        with lock:
            for call in calls:  # loads the kernels, which a capture does not allow
                call()
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                for call in calls:
                    call()
                graph.capture_end()
            events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
            for event in events:
                graph.replay()
                event.record()
            torch.cuda.synchronize()
    except triton.TritonError:  # such as too little shared memory
        return math.inf
    return round(1000 * min(a.elapsed_time(b) for a, b in itertools.pairwise(events)), 1)


def _list_tasks(block: Block) -> Iterator[tuple[Block, ConvolutionKind, Tiling]]:
    """Yields each kind of convolution in `block` with its default tiling, and then with each candidate."""
    shapes = dict.fromkeys((layer.side, layer.output_count) for layer in block.layers[:-1])
    for is_backward, (side, output_count) in itertools.product((False, True), shapes):
        kind = ConvolutionKind(is_backward, side, block.pixel_count, output_count)
        yield block, kind, get_default_tiling(kind, block.capability)
        for candidate, count in itertools.product(_CANDIDATES[kind[:2]], _PROGRAM_COUNTS if is_backward else (0,)):
            yield block, kind, Tiling(*candidate, count)


def main(cases: list[str]) -> None:
    tasks = [task for case in cases for block in list_blocks(case) for task in _list_tasks(block)]
    context, times = multiprocessing.get_context("spawn"), collections.defaultdict(list)
    with context.Manager() as manager, context.Pool(os.cpu_count()) as pool:
        results = pool.imap(functools.partial(_time_tiling, manager.Lock()), tasks, len(_PROGRAM_COUNTS))
        for (_, kind, tiling), microseconds in zip(tasks, results, strict=True):
            times[kind].append((microseconds, tiling))
    for kind, rows in times.items():
        print(f"{kind}: {rows[0][0]} us by default, and {min(rows)[0]} us with {min(rows)[1]}")
    write_tuned_tilings(gpu.describe_devices(), {kind: min(rows)[1] for kind, rows in times.items()})


if __name__ == "__main__":
    main(sys.argv[1:])
