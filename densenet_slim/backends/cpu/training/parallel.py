"""Runs a kernel on Numba's threads, and allocates its scratch arrays.

Numba optimizes a function again as part of every caller, and a parallel loop adds three such callers. So there is one
parallel loop, which calls kernels through a pointer.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from densenet_slim.backends.cpu import simd
from densenet_slim.backends.cpu.simd import INT64

_TASK_TYPE = ir.FunctionType(INT64, [INT64, INT64])  # (address of the arguments, index) -> 1 if it raised, else 0
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compile_task = numba.njit(**_OPTIONS)  # may allocate, and is called only by other kernels


@intrinsic
def allocate(_: Any, shape: Any) -> Any:
    """`allocate(shape)` returns an uninitialized float32 array that starts a cache line, unlike `np.empty`."""
    array_type = types.Array(types.float32, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sides, strides = cgutils.unpack_tuple(builder, values[0]), [INT64(4)]
        for side in reversed(sides):
            strides.insert(0, builder.mul(strides[0], side))
        memory, array = context.nrt.meminfo_alloc_aligned(builder, strides[0], 64), context.make_array(array_type)
        data = builder.bitcast(context.nrt.meminfo_data(builder, memory), ir.FloatType().as_pointer())
        return populate_array(array(context, builder), data, sides, strides[1:], strides[-1], memory)._getvalue()

    return array_type(types.UniTuple(types.int64, len(shape))), generate


def _emit_task_call(builder: Any, task: Any, arguments: Any, index: Any) -> Any:
    return builder.call(builder.inttoptr(task, _TASK_TYPE.as_pointer()), [arguments, index])


_call_task = simd.define_intrinsic(_emit_task_call, types.int64)


@numba.njit(parallel={"prange": True}, **_OPTIONS)
def _run_tasks(task: int, arguments: int, task_count: int) -> None:
    if task_count == 1:  # wakes no thread
        failure_count = _call_task(task, arguments, 0)
    else:
        failure_count = 0
        for index in numba.prange(task_count):
            failure_count += _call_task(task, arguments, np.int64(index))
    if failure_count:
        raise MemoryError("a kernel could not allocate its scratch arrays")


def _emit_task(context: Any, module: Any, compiled: Any, arguments_type: Any) -> Any:
    """Returns a function of _TASK_TYPE that calls the `compiled` kernel, with denormals flushed to zero."""
    task = ir.Function(module, _TASK_TYPE, module.get_unique_name("task"))
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    arguments = builder.load(builder.inttoptr(task.args[0], arguments_type.as_pointer()))
    saved_mxcsr = simd.emit_mxcsr_swap(builder, INT64(simd.FLUSH_DENORMALS))
    values = [*cgutils.unpack_tuple(builder, arguments), task.args[1]]
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    simd.emit_mxcsr_swap(builder, saved_mxcsr)
    builder.ret(builder.zext(status.is_error, INT64))
    return task


@intrinsic
def run_parallel(_: Any, kernel: Any, arguments: Any, task_count: Any) -> Any:
    """`run_parallel(kernel, arguments, task_count)` calls kernel(*arguments, i) for each i < task_count."""
    arguments = types.Tuple([types.unliteral(item) for item in arguments])

    def compile_overload(function: Any, *argument_types: Any) -> Any:
        function.compile(argument_types)
        return function.overloads[argument_types]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        compiled = compile_overload(kernel.dispatcher, *arguments, types.int64)
        runner = compile_overload(_run_tasks, *[types.int64] * 3)
        context.add_linking_libs([compiled.library, runner.library])
        pointers = (
            _emit_task(context, builder.module, compiled, values[1].type),
            cgutils.alloca_once_value(builder, values[1]),
        )
        addresses = [builder.ptrtoint(pointer, INT64) for pointer in pointers]
        context.call_internal(builder, runner.fndesc, runner.signature, [*addresses, values[2]])

    return types.void(kernel, arguments, types.int64), generate
