"""The matrix micro-kernel of training and inference: one tile of a product, accumulated in registers."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from densenet_slim.backends.cpu import simd
from densenet_slim.backends.cpu.simd import FLOAT_VECTOR, INT64, LANES


def _emit_multiply_add(builder: Any, is_bfloat16: bool, total: Any, left: Any, right: Any) -> Any:
    """Returns total + left * right. With `is_bfloat16`, a lane holds two values, and both products are added."""
    if not is_bfloat16:
        return simd.emit_multiply_add(builder, left, right, total)
    pairs = (builder.bitcast(vector, ir.VectorType(simd.BFLOAT, 2 * LANES)) for vector in (left, right))
    return simd.emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOAT_VECTOR, total, *pairs)


def _emit_index(builder: Any, pointer: Any, indexer: Any, index: Any) -> Any:
    """Advances `pointer` by `indexer[index]` for a table of offsets, or by `indexer * index` for a stride."""
    offset = builder.mul(indexer, index) if indexer.type == INT64 else builder.load(builder.gep(indexer, [index]))
    return builder.gep(pointer, [offset])


def define_tile_product(row_count: int, vector_count: int, prefetch_distance: int = 0) -> Any:
    """Returns an intrinsic `multiply_tile(a, b, c, depth, accumulate)`: c = a @ b, or c += a @ b with `accumulate`.

    `a` is (array, offset, rows, columns), where `rows` and `columns` are each a stride or a table of offsets. `b` and
    `c` are (float32 array, offset, row stride). If `a` is bfloat16, an element of `a` or `b` is an adjacent pair.

    Args:
        row_count: The rows of `a` and `c`.
        vector_count: The columns of `b` and `c`, in units of LANES.
        prefetch_distance: How many elements ahead `b` is prefetched. 0 disables it.
    """

    def multiply_tile(builder: Any, a: Any, b: Any, c: Any, depth: Any, accumulate: Any) -> None:
        a_start, b_start, c_start = (builder.gep(array, [offset]) for array, offset, *_ in (a, b, c))
        is_bfloat16, columns = a_start.type.pointee != ir.FloatType(), range(0, vector_count * LANES, LANES)
        a_rows = [_emit_index(builder, a_start, a[2], INT64(row)) for row in range(row_count)]
        totals = [[cgutils.alloca_once_value(builder, FLOAT_VECTOR(None)) for _ in columns] for _ in a_rows]
        with cgutils.for_range(builder, depth) as loop:
            b_row = _emit_index(builder, b_start, b[2], loop.index)
            b_vectors = [simd.emit_load(builder, b_row, INT64(column)) for column in columns]
            for column in columns if prefetch_distance else ():
                simd.emit_prefetch(builder, b_row, INT64(column + prefetch_distance))
            for a_row, slots in zip(a_rows, totals, strict=True):
                pointer = builder.bitcast(_emit_index(builder, a_row, a[3], loop.index), b_row.type)
                left = simd.emit_broadcast(builder, builder.load(pointer, align=2))
                for slot, right in zip(slots, b_vectors, strict=True):
                    builder.store(_emit_multiply_add(builder, is_bfloat16, builder.load(slot), left, right), slot)
        c_rows = [_emit_index(builder, c_start, c[2], INT64(row)) for row in range(row_count)]
        outputs = [(slot, c_rows[r], INT64(v * LANES)) for r in range(row_count) for v, slot in enumerate(totals[r])]
        with builder.if_then(accumulate):
            for slot, c_row, column in outputs:
                builder.store(builder.fadd(builder.load(slot), simd.emit_load(builder, c_row, column)), slot)
        for slot, c_row, column in outputs:
            simd.emit_store(builder, c_row, column, builder.load(slot))

    return simd.define_intrinsic(multiply_tile)
