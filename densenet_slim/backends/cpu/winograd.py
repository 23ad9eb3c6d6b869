"""Winograd's minimal filtering for 3x3 convolutions (Lavin and Gray, 2016), for training and inference.

An output tile is A ((G g G^T) * (B d B^T)) A^T, for a kernel g and an input tile d. Summed over channels, the
elementwise product is one matrix product for each of its points.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from densenet_slim.backends.cpu import simd
from densenet_slim.backends.cpu.simd import FLOAT_VECTOR, INT64

Groups = Sequence[Sequence[int]]


def _emit_dot(builder: Any, weights: np.ndarray, vectors: list[Any]) -> Any:
    """Returns the weighted sum of `vectors`. A weight of 1 comes first, so that each other term is one instruction."""
    indices = sorted(np.flatnonzero(weights), key=lambda index: weights[index] != 1)
    terms = (builder.fmul(vectors[i], FLOAT_VECTOR(float(weights[i])), flags=("contract",)) for i in indices)
    return functools.reduce(functools.partial(builder.fadd, flags=("contract",)), terms)


def _emit_grouped_dot(builder: Any, weights: np.ndarray, vectors: list[Any], groups: Groups) -> Any:
    """Like `_emit_dot`, but sums each group first, scaled to a last weight of 1, so that LLVM shares equal sums."""
    members = [[i for i in group if i < len(weights) and weights[i]] for group in groups]
    scales = np.array([weights[indices[-1]] for indices in members if indices])
    sums = [_emit_dot(builder, weights[m] / weights[m[-1]], [vectors[i] for i in m]) for m in members if m]
    return _emit_dot(builder, scales, sums)


def define_transform(matrix: np.ndarray, groups: Groups = ()) -> Any:
    """Returns an intrinsic `transform_tile(source, target)`: target = matrix @ source @ matrix.T, on LANES channels.

    `source` is (array, offset, row stride, column stride). `target` is (array, offset, stride) and is written in
    row-major order, after all of `source` has been read, so the two may overlap. `groups` partitions the columns of
    `matrix` into those in which several rows are proportional, and saves their common terms.
    """
    emit_dot = functools.partial(_emit_grouped_dot, groups=groups) if groups else _emit_dot
    output_side, input_side = matrix.shape

    def transform_tile(builder: Any, source: Any, target: Any) -> None:
        def advance(offset: Any, stride: Any, index: int) -> Any:
            return builder.add(offset, builder.mul(stride, INT64(index)))

        columns = []
        for j in range(input_side):
            offsets = (advance(advance(source[1], source[3], j), source[2], i) for i in range(input_side))
            vectors = [simd.emit_load(builder, source[0], offset) for offset in offsets]
            columns.append([emit_dot(builder, weights, vectors) for weights in matrix])
        for i, j in np.ndindex(output_side, output_side):
            value = emit_dot(builder, matrix[j], [column[i] for column in columns])
            simd.emit_store(builder, target[0], advance(target[1], target[2], i * output_side + j), value)

    return simd.define_intrinsic(transform_tile)
