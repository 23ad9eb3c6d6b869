"""Compiles `inference_kernels.run_jobs` to an object file that runs without Numba.

Run as a module with a precision as its argument, it writes the object file to stdout.
"""

import sys

import numba
from llvmlite import binding
from numba import types

from densenet_slim.backends.cpu.inference import llvm_target
from densenet_slim.backends.cpu.inference.inference_jobs import Job
from densenet_slim.backends.cpu.inference.inference_kernels import run_jobs


def build_module(precision: str) -> binding.ModuleRef:
    """Returns LLVM IR with the C function `run_jobs`. `precision` is float32 or bfloat16."""
    value_type = types.float32 if precision == "float32" else types.uint16
    job_type = types.NamedUniTuple(types.int64, len(Job._fields), Job)
    element_types = job_type, types.int64, types.float32, value_type, types.int64, types.float32
    signature = types.void(types.int64, *map(types.CPointer, element_types))
    function = numba.cfunc(signature, error_model="numpy", _nrt=False)(run_jobs)
    module = binding.parse_assembly(function.inspect_llvm())
    module.get_function(function.native_name).name = "run_jobs"
    return module


def compile_kernel(precision: str) -> bytes:
    """Returns the object file for this processor."""
    module, machine = build_module(precision), llvm_target.create_target_machine()
    for function in module.functions:
        if not function.is_declaration and function.name != "run_jobs":
            function.linkage = "internal"
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_kernel(sys.argv[1]))
