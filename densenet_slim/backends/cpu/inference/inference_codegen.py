"""Compiles `run_jobs` and `resample_columns` to an object file that runs without Numba.

Run as a module with a precision as its argument, it writes the object file to stdout.
"""

import sys

import numba
from llvmlite import binding
from numba import float32, int64, types, uint8

from densenet_slim.backends.cpu.inference import llvm_target
from densenet_slim.backends.cpu.inference.inference_jobs import Job
from densenet_slim.backends.cpu.inference.inference_kernels import run_jobs
from densenet_slim.backends.cpu.inference.resampling_kernel import resample_columns

_FUNCTION_NAMES = run_jobs.__name__, resample_columns.__name__


def build_module(precision: str) -> binding.ModuleRef:
    """Returns LLVM IR with both as C functions. `precision` is float32 or bfloat16."""
    value_type = float32 if precision == "float32" else types.uint16
    job_type = types.NamedUniTuple(int64, len(Job._fields), Job)
    signatures = {  # the number of integer arguments, and the element types of the arrays that follow them
        run_jobs: (3, job_type, int64, float32, value_type, int64, value_type, int64, float32),
        resample_columns: (6, uint8, int64, float32, float32, uint8),
    }
    modules = []
    for function, (integer_count, *element_types) in signatures.items():
        signature = int64(*[int64] * integer_count, *map(types.CPointer, element_types))
        compiled = numba.cfunc(signature, error_model="numpy", _nrt=False)(function)
        modules.append(binding.parse_assembly(compiled.inspect_llvm()))
        modules[-1].get_function(compiled.native_name).name = function.__name__
    modules[0].link_in(modules[1])
    return modules[0]


def compile_kernel(precision: str) -> bytes:
    """Returns the object file for this processor."""
    module, machine = build_module(precision), llvm_target.create_target_machine()
    for function in module.functions:
        if not function.is_declaration and function.name not in _FUNCTION_NAMES:
            function.linkage = "internal"
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_kernel(sys.argv[1]))
