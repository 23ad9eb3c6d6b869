"""Builds the inference kernels as on a processor with AVX-512 and bfloat16. Run it with an empty XDG_CACHE_HOME.

`compile` prints their assembly for the target in NUMBA_CPU_NAME. `emulate` runs them on this processor, with the two
bfloat16 instructions replaced by generic IR, on the pickled (graph, pixels, expected logits) tuples in stdin.
"""

import os
import pickle
import sys
from unittest import mock

import numpy as np
from llvmlite import binding, ir

from densenet_slim.utils import hardware

with mock.patch.object(hardware, "has_cpu_feature", return_value=True):
    from densenet_slim.backends.cpu import matrix, simd
    from densenet_slim.backends.cpu.inference import (
        inference_codegen,
        inference_compiler,
        inference_executor,
        inference_kernels,
    )


def print_assembly():
    with mock.patch.object(hardware, "has_cpu_feature", return_value=True):
        module = inference_codegen.build_module("bfloat16")
    machine = binding.Target.from_triple(module.triple).create_target_machine(os.environ["NUMBA_CPU_NAME"])
    print(machine.emit_assembly(module))


def emit_emulated_multiply_add(builder, is_bfloat16, total, left, right):
    int_vector = ir.VectorType(simd.INT32, simd.LANES)
    pairs = [(left, right)]
    if is_bfloat16:
        bits = [builder.bitcast(vector, int_vector) for vector in (left, right)]
        halves = [builder.shl(x, int_vector(16)) for x in bits], [builder.and_(x, int_vector(-65536)) for x in bits]
        pairs = [[builder.bitcast(x, simd.FLOAT_VECTOR) for x in half] for half in halves]
    for pair in pairs:
        total = builder.fadd(total, builder.fmul(*pair))
    return total


@mock.patch.object(inference_compiler, "_compile", inference_codegen.compile_kernel)
@mock.patch.object(matrix, "_emit_multiply_add", emit_emulated_multiply_add)
def check_emulated_kernels():
    assert inference_kernels.ROWS == 7
    for graph, pixels, expected in pickle.load(sys.stdin.buffer):
        for dtype, tolerance in (("float32", 2e-5), ("bfloat16", 0.05)):
            logits = inference_executor.CpuExecutor(graph, dtype).logits(pixels)
            np.testing.assert_allclose(logits, expected, atol=tolerance)


if __name__ == "__main__":
    {"compile": print_assembly, "emulate": check_emulated_kernels}[sys.argv[1]]()
