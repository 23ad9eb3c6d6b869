"""Times the CUDA backend's convolution kernels at alternative tile sizes. Needs a GPU, PyTorch and Triton.

  python -m benchmarks.gpu.tune_tiles densenet121:224:32 densenet_bc_100_12:32:64 > timings.jsonl

Each row has the microseconds that one kind of convolution takes in all the layers of one block, with the launches
that finalize it. densenet_slim/backends/cuda/tiling.py holds the choices.
"""

import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from densenet_slim.backends.cuda.backward_pass import build_backward_program
from densenet_slim.backends.cuda.block import Block, Layer
from densenet_slim.backends.cuda.forward_pass import build_forward_program
from densenet_slim.backends.cuda.kernels import import_kernel
from densenet_slim.backends.cuda.program import Launch
from densenet_slim.backends.cuda.tiling import Tiling
from densenet_slim.nets.specs import get_spec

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


def _time_tiling(lock: Any, task: tuple[Block, bool, int, Tiling]) -> dict[str, Any]:
    block, is_backward, side, tiling = task
    tiled = dataclasses.replace(
        block, tiling_fn=lambda *key: tiling if key[:2] == (is_backward, side) else block.tiling_fn(*key)
    )
    program = (build_backward_program if is_backward else build_forward_program)(tiled)
    launches = [
        launch
        for pair in itertools.pairwise(program.launches)
        if dict(pair[0].kernel.constants).get("SIDE") == side
        for launch in pair
    ]
    row = {
        "shape": block.image_shape,
        "outputs": block.layers[0].output_count,
        "is_backward": is_backward,
        "side": side,
        "tiling": tiling,
    }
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
    except Exception as error:  # such as too little shared memory; Triton's errors share no other base
        return row | {"error": str(error)[-200:]}
    return row | {"microseconds": round(1000 * min(a.elapsed_time(b) for a, b in itertools.pairwise(events)), 1)}


def main(cases: list[str]) -> None:
    tasks = [
        (block, is_backward, side, Tiling(*candidate, program_count))
        for block in itertools.chain(*map(list_blocks, cases))
        for (is_backward, side), candidates in _CANDIDATES.items()
        if any(layer.side == side and layer.output_count for layer in block.layers)
        for candidate in candidates
        for program_count in (_PROGRAM_COUNTS if is_backward else (0,))
    ]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(os.cpu_count()) as pool:
        for row in pool.imap_unordered(functools.partial(_time_tiling, manager.Lock()), tasks, len(_PROGRAM_COUNTS)):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
