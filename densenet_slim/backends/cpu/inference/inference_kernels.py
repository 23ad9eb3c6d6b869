"""Runs the jobs of an `inference_program.Program`, in one call from each participating thread, without the GIL.

`memory` holds every tensor, as float32 or as bfloat16 in uint16, and the threads share it. A job addresses its
pixels through tables of offsets, so padding, strides and concatenation move no data. Loads take whole vectors, past a
pixel's last channel if necessary: those lanes are multiplied by zero weights, or are not stored.
"""

import os
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types

from densenet_slim.backends.cpu import jit, matrix, simd, sparse, winograd
from densenet_slim.backends.cpu.inference.inference_jobs import (
    AVERAGE_POOL,
    CLAIMS,
    COLUMNS,
    CONVOLUTION,
    FINISHED,
    HAS_AVX512,
    MAX_POOL,
    PRODUCT_COLUMNS,
    ROWS,
    SPARSE,
    SPARSE_ROWS,
    SPARSE_SIDE,
    TILE_SIZE,
    WINOGRAD_2,
    WINOGRAD_4,
)
from densenet_slim.backends.cpu.jit import compile_inline
from densenet_slim.backends.cpu.simd import INT64, LANES, load, store_partial, where_positive
from densenet_slim.backends.cpu.winograd_matrices import F2_INPUT, F2_OUTPUT, F4_INPUT, F4_OUTPUT

Pointer: TypeAlias = Any  # to the first element of an array

_PAUSE_COUNT = 256  # about 10 microseconds, after which a waiting thread offers its core to others
_MAX_SPIN_COUNT = 1024

_load_counter = simd.define_intrinsic(
    lambda builder, counters, index: builder.load_atomic(builder.gep(counters, [index]), "acquire", 8), types.int64
)
_increment_counter = simd.define_intrinsic(
    lambda builder, counters, index: builder.atomic_rmw("add", builder.gep(counters, [index]), INT64(1), "release"),
    types.int64,
)
_compare_and_swap = simd.define_intrinsic(
    lambda builder, counters, index, expected, value: builder.extract_value(
        builder.cmpxchg(builder.gep(counters, [index]), expected, value, "acquire"), 1
    ),
    types.boolean,
)
_pause = simd.define_intrinsic(lambda builder: simd.emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType()) and None)
_YIELD_FUNCTION = "SwitchToThread" if os.name == "nt" else "sched_yield"
_yield_core = simd.define_intrinsic(lambda builder: simd.emit_call(builder, _YIELD_FUNCTION, ir.IntType(32)) and None)
_advance_pointer = simd.define_intrinsic(
    lambda builder, pointer, count: builder.gep(pointer, [count]), types.CPointer(types.int64)
)
_multiply_narrow, _multiply_wide = (matrix.define_tile_product(ROWS, count, 1024) for count in (1, 2))
_multiply_sparse = sparse.define_row_product(SPARSE_SIDE // LANES)
_transform_input_2, _transform_output_2 = map(winograd.define_transform, [F2_INPUT, F2_OUTPUT])
_transform_input_4, _transform_output_4 = map(winograd.define_transform, [F4_INPUT, F4_OUTPUT])


@compile_inline
def _apply_affine_relu(x: Any, job: Any, constants: Pointer, c: int) -> Any:
    y = x * load(constants, job.coefficients + c) + load(constants, job.coefficients + job.input_width + c)
    return where_positive(y, y)


@compile_inline
def _prepare_rows(
    job: Any, constants: Pointer, memory: Pointer, scratch: Pointer, rows: Pointer, stride: int, point_stride: int
) -> None:
    """Transforms or normalizes the input at `rows` into `scratch`, and points `rows` there."""
    prefetch_distance = ROWS * (rows[1] - rows[0])
    for r in range(ROWS):
        offset, rows[r] = rows[r], r * stride
        for c in range(0, job.input_width, LANES):
            source = memory, offset + c, job.row_stride, job.input_width
            if job.kind == WINOGRAD_2:
                _transform_input_2(source, (scratch, r * stride + c, point_stride))
            elif job.kind == WINOGRAD_4:
                _transform_input_4(source, (scratch, r * stride + c, point_stride))
            else:
                simd.prefetch(memory, offset + c + prefetch_distance)
                simd.store(scratch, r * stride + c, _apply_affine_relu(load(memory, offset + c), job, constants, c))


@compile_inline
def _store_row(job: Any, tables: Pointer, constants: Pointer, memory: Pointer, sums: Pointer, row: int, c: int) -> None:
    """Adds the bias to the products for `row` and the LANES output channels from `c`, and stores its pixels."""
    offset, pixel_count = row % ROWS * COLUMNS + c % COLUMNS, 1
    if job.kind == WINOGRAD_2:
        pixel_count = 4
        _transform_output_2((sums, offset, 4 * TILE_SIZE, TILE_SIZE), (sums, offset, TILE_SIZE))
    elif job.kind == WINOGRAD_4:
        pixel_count = 16
        _transform_output_4((sums, offset, 6 * TILE_SIZE, TILE_SIZE), (sums, offset, TILE_SIZE))
    for pixel in range(pixel_count):
        y = load(sums, offset + pixel * TILE_SIZE) + load(constants, job.bias + c)
        output_offset = tables[job.output_offsets + row * pixel_count + pixel]
        if output_offset >= 0:
            store_partial(memory, output_offset + c, job.output_width - c, where_positive(y, y) if job.relu else y)


@compile_inline
def _run_convolution(
    job: Any, tables: Pointer, constants: Pointer, memory: Pointer, scratch: Pointer, rows: Pointer, sums: Pointer
) -> None:
    """Computes ROWS rows by COLUMNS output channels at a time, with one matrix product for each Winograd point."""
    point_count = 36 if job.kind == WINOGRAD_4 else 16 if job.kind == WINOGRAD_2 else 1
    stride = jit.round_up(job.input_width + 1, COLUMNS)
    point_stride, taps = ROWS * stride + COLUMNS, _advance_pointer(tables, job.taps)
    is_prepared = job.kind != CONVOLUTION or job.coefficients >= 0
    for first_row in range(0, job.row_count, ROWS):
        for r in range(ROWS):
            rows[r] = tables[job.input_offsets + min(first_row + r, job.row_count - 1)]
        if is_prepared:
            _prepare_rows(job, constants, memory, scratch, rows, stride, point_stride)
        for panel in range(0, job.output_width, COLUMNS):
            panel_width = min(job.output_width - panel, COLUMNS)
            for p in range(point_count):
                a = scratch if is_prepared else memory, p * point_stride, rows, taps
                weights = job.weights + (panel * point_count + p * COLUMNS) * job.depth
                if HAS_AVX512 and panel_width > LANES:
                    _multiply_wide(a, (constants, weights, COLUMNS), (sums, p * TILE_SIZE, COLUMNS), job.depth, False)
                    continue
                for c in range(0, panel_width, LANES):
                    products = sums, p * TILE_SIZE + c, COLUMNS
                    _multiply_narrow(
                        a, (constants, weights + c * job.depth, PRODUCT_COLUMNS), products, job.depth, False
                    )
            for row in range(first_row, min(first_row + ROWS, job.row_count)):
                for c in range(panel, panel + panel_width, LANES):
                    _store_row(job, tables, constants, memory, sums, row, c)


@compile_inline
def _run_sparse_convolution(
    job: Any, tables: Pointer, constants: Pointer, memory: Pointer, masks: Pointer, sums: Pointer
) -> None:
    """A 1x1 convolution that skips the zeros of the ReLU before it. `sums` holds one panel's input, then the output."""
    side, panel_size = SPARSE_SIDE, SPARSE_SIDE * SPARSE_SIDE
    for first_row in range(0, job.row_count, SPARSE_ROWS):
        row_count, weights = min(SPARSE_ROWS, job.row_count - first_row), job.weights
        inputs, prefetch_size = job.input_offsets + first_row, jit.round_up(panel_size // row_count + 1, LANES)
        for c in range(0, jit.round_up(job.output_width, side), LANES):
            for r in range(row_count):
                simd.store(sums, (c // side * SPARSE_ROWS + SPARSE_ROWS + r) * side + c % side, simd.zeros())
        for first in range(0, job.input_width, SPARSE_SIDE):
            width = min(side, job.input_width - first)
            for r in range(row_count):
                for c in range(0, width, LANES):
                    x = load(memory, tables[inputs + r] + first + c)
                    simd.store(sums, r * side + c, _apply_affine_relu(x, job, constants, first + c))
                masks[r] = sparse.compute_mask(sums, r * side, width)
            for panel in range(0, job.output_width, SPARSE_SIDE):
                for r in range(row_count):
                    for offset in range(0, prefetch_size, LANES):
                        simd.prefetch(constants, weights + panel_size + r * prefetch_size + offset)
                    if panel + side >= job.output_width:
                        for c in range(side, 2 * side, LANES):
                            simd.prefetch(memory, tables[inputs + r] + first + c)
                    products = sums, (panel + side) * SPARSE_ROWS + r * side
                    _multiply_sparse(masks[r], (sums, r * side), (constants, weights), products, ())
                weights += panel_size
        for r in range(row_count):
            output_offset = tables[job.output_offsets + first_row + r]
            for c in range(0, job.output_width, LANES):
                y = load(sums, (c // side * SPARSE_ROWS + SPARSE_ROWS + r) * side + c % side)
                y = y + load(constants, job.bias + c)
                store_partial(memory, output_offset + c, job.output_width - c, where_positive(y, y) if job.relu else y)


@compile_inline
def _run_pool(job: Any, tables: Pointer, constants: Pointer, memory: Pointer) -> None:
    scale = simd.broadcast(np.float32(1 / job.depth if job.kind == AVERAGE_POOL else 1))
    for row in range(job.row_count):
        for c in range(0, job.input_width, LANES):
            total = simd.zeros()
            for k in range(job.depth):
                x = load(memory, tables[job.input_offsets + row * job.depth + k] + c)
                if job.coefficients >= 0:
                    x = _apply_affine_relu(x, job, constants, c)
                total = total + (where_positive(x - total, x - total) if k and job.kind == MAX_POOL else x)
            store_partial(memory, tables[job.output_offsets + row] + c, job.input_width - c, total * scale)


@compile_inline
def _wait_for_jobs(counters: Pointer, job_count: int) -> bool:
    """Returns whether `job_count` jobs have finished within _MAX_SPIN_COUNT checks."""
    for spin_count in range(_MAX_SPIN_COUNT):
        if _load_counter(counters, FINISHED) >= job_count:
            return True
        if spin_count < _PAUSE_COUNT:
            _pause()
        else:
            _yield_core()
    return False


def run_jobs(
    thread_index: int,
    thread_count: int,
    job_count: int,
    jobs: Pointer,
    tables: Pointer,
    constants: Pointer,
    memory: Pointer,
    counters: Pointer,
    scratch: Pointer,
    rows: Pointer,
    sums: Pointer,
) -> int:
    """Claims and runs `jobs` until all have finished, and returns 1. Returns 0 if the caller should sleep and retry.

    Each thread starts a pass at its own share of the rows, whose input is in its core's cache, and continues with any
    unclaimed job. A waiting thread has claimed none, so threads can join late or never. They share `counters`, which
    start at zero. `scratch`, `rows` (SPARSE_ROWS of int64) and `sums` (float32) belong to the calling thread.
    """
    start = 0
    while start < job_count:
        size = jobs[start].pass_size
        for k in range(size):
            index = start + (size * thread_index // thread_count + k) % size
            if _load_counter(counters, CLAIMS + index) or not _compare_and_swap(counters, CLAIMS + index, 0, 1):
                continue
            if jobs[index].kind <= WINOGRAD_4:
                _run_convolution(jobs[index], tables, constants, memory, scratch, rows, sums)
            elif jobs[index].kind == SPARSE:
                _run_sparse_convolution(jobs[index], tables, constants, memory, rows, sums)
            else:
                _run_pool(jobs[index], tables, constants, memory)
            _increment_counter(counters, FINISHED)
        start += size
        if not _wait_for_jobs(counters, start):
            return 0
    return 1
