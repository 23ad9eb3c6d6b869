"""Compiles one kernel to PTX, with no GPU. Reads a `KernelSpec` and a compute capability as JSON, and writes JSON."""

import json
import re
import sys
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from densenet_slim.backends.cuda.kernels import import_kernel

_PTX_VERSION = 80  # the oldest with wgmma; a driver refuses a version that is newer than itself
_POINTER_TYPES = {"float32": "*fp32", "bfloat16": "*bf16", "float16": "*fp16", "int8": "*i8", "int32": "*i32"}


def compile_kernel(spec: list[Any], capability: int) -> dict[str, Any]:
    """Returns the fields of `compiler.CompiledKernel`."""
    name, dtypes, constant_items, warp_count = spec
    kernel = import_kernel(name)
    pointers = [_POINTER_TYPES[dtype] for dtype in ("int32", *dtypes)]
    signature = dict(zip(kernel.arg_names, pointers + ["constexpr"] * len(constant_items), strict=True))
    alignments = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    source = triton.compiler.ASTSource(kernel, signature, dict(constant_items), alignments)
    options = {"num_warps": warp_count} | ({"ptx_version": _PTX_VERSION} if capability <= 90 else {})
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    ptx = re.sub(r"//.*|\.loc\s.*|\.file\s.*|\$L__tmp\d+:", "", compiled.asm["ptx"].partition(".section")[0])
    ptx = "\n".join(" ".join(words) for line in ptx.splitlines() if (words := line.split()))
    return {"name": compiled.metadata.name, "ptx": ptx + "\n", "shared_bytes": compiled.metadata.shared}


if __name__ == "__main__":
    json.dump(compile_kernel(*json.load(sys.stdin)), sys.stdout)
