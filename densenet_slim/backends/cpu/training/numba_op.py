"""Makes a Numba function an op of a TensorFlow graph, through TensorFlow's C API for kernels. Linux only.

The executor calls the compiled code directly, so a call costs microseconds and runs no Python. The ops exist in
this process alone: a graph that has one cannot be compiled by XLA or exported.
"""

import ctypes
import functools
import pathlib
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np
import tensorflow as tf
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from densenet_slim.backends.cpu.jit import compile_cached
from densenet_slim.backends.cpu.simd import INT64, define_intrinsic

_LIBRARY = ctypes.CDLL(str(pathlib.Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))
_ELEMENT_TYPES = {tf.float32: types.float32, tf.bfloat16: types.uint16}
_SHAPE_DTYPE = tf.int64.as_datatype_enum
_KERNEL_MUTEX = (ctypes.c_int64 * 8)()  # a pthread mutex: Numba's portable thread pool is not thread-safe
_REGISTRATION_LOCK = threading.Lock()  # TensorFlow aborts the process if two threads register the same op
_REGISTERED_CALLBACKS: list[object] = []  # keeps alive the callbacks whose addresses TensorFlow holds
# By graph. The values are names, because a tensor would keep its graph alive.
_CONSTANT_NAMES: weakref.WeakKeyDictionary[tf.Graph, dict[object, str]] = weakref.WeakKeyDictionary()


class OutputSpec(NamedTuple):
    """The shape and dtype of an output that the op allocates, uninitialized, for the kernel to write."""

    shape: Sequence[int]
    dtype: tf.DType = tf.float32


def call_kernel(
    kernel: Any,
    reads: list[tf.Tensor],
    writes: list[tf.Tensor | OutputSpec],
    *settings: float,
    after: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    """Adds `kernel(*reads, *writes, *settings)` to the graph, to run no sooner than `after`. Returns the `writes`.

    An image reaches the kernel as [pixels, channels], and bfloat16 as uint16. A tensor in `writes` is changed in
    place. An op that changes nothing in place is dropped from the graph if nothing uses its results.
    """
    argument_types = [types.Array(_ELEMENT_TYPES[item.dtype], min(len(item.shape), 2), "C") for item in reads + writes]
    argument_types += [types.float64 if isinstance(setting, float) else types.int64 for setting in settings]
    with _REGISTRATION_LOCK:
        entry = _compile_entry(kernel, tuple(argument_types), len(reads), len(writes))
        name = _register_op(entry, not all(isinstance(item, OutputSpec) for item in writes))
    inputs = [_get_constant(tuple(item.shape)) if isinstance(item, OutputSpec) else item for item in writes]
    inputs += [*reads, *map(_get_constant, settings)]
    type_lists = {"Tin": inputs, "Tout": writes}
    attributes = {key: tf.compat.v1.AttrValue() for key in type_lists}
    for key, tensors in type_lists.items():
        attributes[key].list.type.extend(item.dtype.as_datatype_enum for item in tensors)
    with tf.control_dependencies([] if after is None else [after]):
        op = tf.compat.v1.get_default_graph().create_op(name, inputs, name=kernel.__name__, attrs=attributes)
    for output, spec in zip(op.outputs, writes, strict=True):
        output.set_shape(spec.shape)
    return list(op.outputs)


def _get_constant(value: float | tuple[int, ...]) -> tf.Tensor:
    """Returns the default graph's one float64 or int64 constant of `value`. Creating an op takes about 0.5 ms."""
    graph, dtype = tf.compat.v1.get_default_graph(), tf.float64 if isinstance(value, float) else tf.int64
    names = _CONSTANT_NAMES.setdefault(graph, {})
    if (value, dtype) not in names:
        with graph.control_dependencies(None):
            names[value, dtype] = tf.constant(value, dtype).name
    return graph.get_tensor_by_name(names[value, dtype])


def _call_c_api(name: str, *arguments: Any) -> Any:
    function = getattr(_LIBRARY, name)
    function.restype = ctypes.c_void_p
    return ctypes.c_void_p(function(*arguments))


@functools.cache
def _compile_entry(kernel: Any, argument_types: tuple[Any, ...], reads: int, writes: int) -> Any:
    """Returns `kernel` as a C function of a table of its op's tensors, in which the `writes` outputs come first."""
    numba.get_num_threads()  # starts Numba's thread pool, which cached code does not do
    table_indices = [*range(writes, writes + reads), *range(writes), *range(reads + writes, len(argument_types))]
    scope = globals() | {"_kernel": kernel, "_read_arguments": _make_table_reader(argument_types, table_indices)}
    # Not a closure, whose contents Numba would pickle into the cache key.
    entry = FunctionType(_call_with_table.__code__, scope, kernel.__name__)
    key = kernel.__module__, argument_types, reads, writes
    return compile_cached(numba.cfunc, types.void(types.CPointer(types.int64)), key=key)(entry)


@functools.cache
def _register_op(entry: Any, stateful: bool) -> str:
    name = f"DenseNet{'InPlace' if stateful else ''}_{entry.__name__}"
    state = (ctypes.c_int64 * 2)(entry.address, ctypes.addressof(_KERNEL_MUTEX))
    create = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: ctypes.addressof(state))
    _REGISTERED_CALLBACKS.append(create)

    status, op = _call_c_api("TF_NewStatus"), _call_c_api("TF_NewOpDefinitionBuilder", name.encode())
    _call_c_api("TF_OpDefinitionBuilderAddInput", op, b"inputs: Tin")
    _call_c_api("TF_OpDefinitionBuilderAddOutput", op, b"outputs: Tout")
    _call_c_api("TF_OpDefinitionBuilderAddAttr", op, b"Tin: list(type)")
    _call_c_api("TF_OpDefinitionBuilderAddAttr", op, b"Tout: list(type)")
    _call_c_api("TF_OpDefinitionBuilderSetIsStateful", op, stateful)
    _call_c_api("TF_OpDefinitionBuilderSetShapeInferenceFunction", op, _LIBRARY.TF_ShapeInferenceContextSetUnknownShape)
    _call_c_api("TF_RegisterOpDefinition", op, status)
    builder = _call_c_api("TF_NewKernelBuilder", name.encode(), b"CPU", create, _compute_op.ctypes, None)
    _call_c_api("TF_RegisterKernelBuilder", name.encode(), builder, status)
    _call_c_api("TF_DeleteStatus", status)
    return name


def _call_with_table(table: Any) -> None:
    _kernel(*_read_arguments(table))  # type: ignore[name-defined] # noqa: F821


def _make_table_reader(argument_types: tuple[Any, ...], table_indices: list[int]) -> Callable[..., Any]:
    """Returns an intrinsic that converts a table of [address, rows, columns] to a kernel's arguments."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = []
        for value_type, index in zip(argument_types, table_indices, strict=True):
            address, rows, columns = (builder.load(builder.gep(arguments[0], [INT64(3 * index + i)])) for i in range(3))
            element = context.get_data_type(getattr(value_type, "dtype", value_type))
            data = builder.inttoptr(address, element.as_pointer())
            if isinstance(value_type, types.Array):
                array, size = context.make_array(value_type)(context, builder), INT64(context.get_abi_sizeof(element))
                shape, strides, rank = [rows, columns], [builder.mul(columns, size), size], value_type.ndim
                values.append(populate_array(array, data, shape[-rank:], strides[-rank:], size, None)._getvalue())
            else:
                values.append(builder.load(data))
        return context.make_tuple(builder, signature.return_type, values)

    return intrinsic(lambda _, table: (types.Tuple(argument_types)(table), generate))


@define_intrinsic
def _call_function_pointer(builder: Any, address: Any, argument: Any) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [INT64]).as_pointer()), [argument])


def _declare_functions(result_type: Any, **argument_counts: int) -> None:
    """Adds C functions to `_c_api`. Their arguments are integers or pointers, which x86-64 passes alike."""
    for name, count in argument_counts.items():
        binding.add_symbol(name, ctypes.cast(getattr(_LIBRARY, name), ctypes.c_void_p).value)
        setattr(_c_api, name, types.ExternalFunction(name, result_type(*[types.int64] * count)))


_c_api: Any = ModuleType("c_api")  # Numba resolves the attributes of a module at compile time
_declare_functions(types.int64, TF_NewStatus=0, TF_AllocateOutput=7, TF_TensorData=1, TF_TensorElementCount=1, TF_Dim=2)
_declare_functions(types.int32, TF_GetCode=1, TF_NumInputs=1, TF_NumOutputs=1, TF_ExpectedOutputDataType=2)
_declare_functions(types.int32, TF_TensorType=1, TF_NumDims=1, pthread_mutex_lock=1, pthread_mutex_unlock=1)
_declare_functions(types.void, TF_DeleteStatus=1, TF_DeleteTensor=1, TF_GetInput=4, TF_SetOutput=4)
_declare_functions(types.void, TF_OpKernelContext_Failure=2)


@compile_cached(numba.cfunc, types.void(types.CPointer(types.int64), types.int64), error_model="numpy")
def _compute_op(state: Any, op: int) -> None:
    """The body of every op. Its first inputs describe its outputs: a tensor to forward, or a shape to allocate."""
    status, table = _c_api.TF_NewStatus(), np.empty((_c_api.TF_NumInputs(op), 3), np.int64)
    for index in range(len(table)):
        _c_api.TF_GetInput(op, index, table[index].ctypes.data, status)
        tensor, is_output = table[index, 0], index < _c_api.TF_NumOutputs(op)
        if is_output and _c_api.TF_TensorType(tensor) == _SHAPE_DTYPE:
            dtype, shape = _c_api.TF_ExpectedOutputDataType(op, index), tensor
            dimensions, rank = _c_api.TF_TensorData(shape), _c_api.TF_TensorElementCount(shape)
            tensor = _c_api.TF_AllocateOutput(op, index, dtype, dimensions, rank, 0, status)
            _c_api.TF_DeleteTensor(shape)
        elif is_output:
            _c_api.TF_SetOutput(op, index, tensor, status)
        if _c_api.TF_GetCode(status):
            _c_api.TF_OpKernelContext_Failure(op, status)
            break
        rank, size = _c_api.TF_NumDims(tensor), _c_api.TF_TensorElementCount(tensor)
        columns = _c_api.TF_Dim(tensor, rank - 1) if rank else 1
        table[index, 0], table[index, 1], table[index, 2] = _c_api.TF_TensorData(tensor), size // columns, columns
        _c_api.TF_DeleteTensor(tensor)  # only the handle: the op's context owns the memory
    else:
        _c_api.pthread_mutex_lock(state[1])
        _call_function_pointer(state[0], table.ctypes.data)
        _c_api.pthread_mutex_unlock(state[1])
    _c_api.TF_DeleteStatus(status)
    table[0, 0] = 0  # keeps `table` alive during the call: Numba frees an array after its last use
