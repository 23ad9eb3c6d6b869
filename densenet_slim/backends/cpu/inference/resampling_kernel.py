"""One pass of the antialiased resize in `transforms.array_resizing`, with the same float32 roundings."""

from typing import Any

import numpy as np
from llvmlite import ir

from densenet_slim.backends.cpu import simd
from densenet_slim.backends.cpu.inference.inference_jobs import RESAMPLED_ROWS
from densenet_slim.backends.cpu.inference.inference_kernels import Pointer
from densenet_slim.backends.cpu.simd import FLOAT_VECTOR, INT32, LANES


@simd.define_intrinsic
def _store_uint8(builder: Any, array: Any, offset: Any, values: Any) -> None:
    """Rounds `values` half up, and clips them to 0..255."""
    levels = builder.fptosi(builder.fadd(values, FLOAT_VECTOR(0.5)), ir.VectorType(INT32, LANES))
    for name, limit in (("smax", 0), ("smin", 255)):
        levels = simd.emit_call(builder, f"llvm.{name}.v16i32", levels.type, levels, levels.type(limit))
    levels = builder.trunc(levels, ir.VectorType(ir.IntType(8), LANES))
    builder.store(levels, builder.bitcast(builder.gep(array, [offset]), levels.type.as_pointer()), align=1)


def resample_columns(
    height: int,
    width: int,
    channel_count: int,
    row_stride: int,
    tap_count: int,
    output_width: int,
    image: Pointer,
    indices: Pointer,
    weights: Pointer,
    scratch: Pointer,
    output: Pointer,
) -> int:
    """Filters the rows of the uint8 `image` with `indices` and `weights`, [tap_count, output_width]. Returns 1.

    `output` is transposed: [output_width, height rounded up to RESAMPLED_ROWS, channel_count]. `scratch` is float32
    [width, RESAMPLED_ROWS, channel_count].
    """
    block_size, block_count = RESAMPLED_ROWS * channel_count, (height + RESAMPLED_ROWS - 1) // RESAMPLED_ROWS
    for block in range(block_count):
        for row in range(min(RESAMPLED_ROWS, height - block * RESAMPLED_ROWS)):
            for c in range(channel_count):
                source, target = (block * RESAMPLED_ROWS + row) * row_stride + c, row * channel_count + c
                for x in range(width):
                    scratch[target + x * block_size] = np.float32(image[source + x * channel_count])
        for x in range(output_width):
            for lane in range(0, block_size, LANES):
                total = simd.zeros()
                for tap in range(tap_count):
                    simd.prevent_unrolling()
                    values = simd.load(scratch, indices[tap * output_width + x] * block_size + lane)
                    weight = simd.broadcast(weights[tap * output_width + x])
                    total = total + simd.multiply_add(values, weight, simd.zeros())  # rounds the product first
                _store_uint8(output, (x * block_count + block) * block_size + lane, total)
    return 1
