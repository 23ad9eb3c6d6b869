"""The micro-kernels of a matrix product that skips the zeros of its left operand, a ReLU's output.

A row of that operand has DEPTH values, and a bit mask of those that are not zero. About half are, so a row takes half
the multiply-adds of a dense one. Each needs a load, so the right operand must be in the L1 cache.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from densenet_slim.backends.cpu import simd
from densenet_slim.backends.cpu.simd import HALF_LANES, INT64, LANES, emit_shuffle

DEPTH = 64  # the bits of a mask
_REGISTER_VECTORS = 5  # of the eight vectors that fit AVX2's registers, three hold temporaries


@functools.partial(simd.define_intrinsic, result_type=types.int64)
def compute_mask(builder: Any, array: Any, offset: Any, count: Any) -> Any:
    """Returns a mask whose bit i, for 0 <= i < count <= DEPTH, is set if array[offset + i] is not zero."""
    mask = INT64(0)
    simd.emit_barrier(builder)
    for first in range(0, DEPTH, HALF_LANES):
        values = simd.emit_load(builder, array, builder.add(offset, INT64(first)), HALF_LANES)
        bits = builder.bitcast(builder.fcmp_unordered("!=", values, values.type(None)), ir.IntType(HALF_LANES))
        mask = builder.or_(mask, builder.shl(builder.zext(bits, INT64), INT64(first)))
    return builder.and_(mask, builder.lshr(INT64(-1), builder.sub(INT64(DEPTH), count)))


def define_row_product(vector_count: int) -> Any:
    """Returns an intrinsic `multiply_row(mask, a, b, c, dots)`: c += a[k] * b[k] for each bit k of `mask`.

    `a`, `b` and `c` are (array, offset). `c` and each row of `b` have `vector_count` * LANES values. `dots` is (), or
    (array, offset, terms) for another such row. Its dot product with b[k] is then written to row k of `terms`, which
    is (array, offset), as HALF_LANES terms for `accumulate_dots`.
    """

    def multiply_row(builder: Any, mask: Any, a: Any, b: Any, c: Any, dots: Any) -> None:
        a_start, b_start, c_start = (builder.gep(array, [offset]) for array, offset in (a, b, c))
        columns = [INT64(column) for column in range(0, vector_count * LANES, LANES)]
        totals = [cgutils.alloca_once_value(builder, simd.emit_load(builder, c_start, column)) for column in columns]

        def load_factors(indices: list[Any]) -> list[Any]:
            return [simd.emit_load(builder, dots[0], builder.add(dots[1], index)) for index in indices if dots]

        resident_factors = load_factors(columns[: _REGISTER_VECTORS - vector_count])
        remaining = cgutils.alloca_once_value(builder, mask)
        body, end = builder.append_basic_block("nonzero"), builder.append_basic_block("end")
        builder.cbranch(builder.icmp_unsigned("!=", mask, INT64(0)), body, end)
        builder.position_at_end(body)
        bits = builder.load(remaining)
        k = builder.cttz(bits, cgutils.true_bit)
        left = simd.emit_broadcast(builder, builder.load(builder.gep(a_start, [k])))
        b_row = builder.gep(b_start, [builder.mul(k, INT64(vector_count * LANES))])
        factors, dot = resident_factors + load_factors(columns[len(resident_factors) :]), None
        for index, slot in enumerate(totals):
            right = simd.emit_load(builder, b_row, columns[index])
            builder.store(simd.emit_multiply_add(builder, left, right, builder.load(slot)), slot)
            if dots and index:
                dot = simd.emit_multiply_add(builder, right, factors[index], dot)
            elif dots:
                dot = builder.fmul(right, factors[index])
        if dots:
            halves = (emit_shuffle(builder, dot, dot, range(i, i + HALF_LANES)) for i in (0, HALF_LANES))
            terms = builder.gep(dots[2][0], [dots[2][1]])
            simd.emit_store(builder, terms, builder.mul(k, INT64(HALF_LANES)), builder.fadd(*halves))
        bits = builder.and_(bits, builder.sub(bits, INT64(1)))
        builder.store(bits, remaining)
        builder.cbranch(builder.icmp_unsigned("!=", bits, INT64(0)), body, end)
        builder.position_at_end(end)
        for slot, column in zip(totals, columns, strict=True):
            simd.emit_store(builder, c_start, column, builder.load(slot))

    return simd.define_intrinsic(multiply_row)


@simd.define_intrinsic
def accumulate_dots(builder: Any, terms: Any, target: Any, offset: Any, accumulate: Any) -> None:
    """target[offset + k] = sum(terms[k]) for all DEPTH rows, or += with `accumulate`."""
    stages = [  # the distance between the vectors of a pair, and two shuffles whose sum halves their terms
        (4, [0, 1, 2, 3, 12, 13, 14, 15], [4, 5, 6, 7, 8, 9, 10, 11]),
        (1, [0, 1, 10, 11, 4, 5, 14, 15], [2, 3, 8, 9, 6, 7, 12, 13]),
        (1, [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]),
    ]
    with cgutils.for_range(builder, INT64(DEPTH // HALF_LANES)) as loop:
        simd.emit_barrier(builder)
        rows = builder.gep(terms[0], [builder.add(terms[1], builder.mul(loop.index, INT64(HALF_LANES**2)))])
        vectors = [simd.emit_load(builder, rows, INT64(i * HALF_LANES), HALF_LANES) for i in range(HALF_LANES)]
        for distance, *shuffles in stages:
            pairs = [(vectors[i], vectors[i + distance]) for i in range(len(vectors)) if not i & distance]
            vectors = [builder.fadd(*(emit_shuffle(builder, *pair, lanes) for lanes in shuffles)) for pair in pairs]
        index = builder.add(offset, builder.mul(loop.index, INT64(HALF_LANES)))
        total = builder.fadd(vectors[0], simd.emit_load(builder, target, index, HALF_LANES))
        simd.emit_store(builder, target, index, builder.select(accumulate, total, vectors[0]))
