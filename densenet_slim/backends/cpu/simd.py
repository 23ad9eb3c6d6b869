"""A vector of sixteen float32 lanes as a Numba type, and the LLVM helpers that the other intrinsics are built from.

A DenseNet pixel has 12 to 2,000 channels, rarely a multiple of the vector width, which defeats automatic
vectorization. So loads and stores are explicit, at a flat offset into a float32 or bfloat16 array. NumPy has no
bfloat16, so such arrays are passed as uint16. Functions named `emit_*` generate IR; intrinsics are called by kernels.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from densenet_slim.utils import hardware

LANES, HALF_LANES = 16, 8
FLUSH_DENORMALS = 0x9FC0  # the MXCSR value that treats denormals as zero, as TensorFlow's threads do: they are slow
INT32, INT64 = ir.IntType(32), ir.IntType(64)
FLOAT_VECTOR, _INT32_VECTOR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT32, LANES)

_VECTOR = type("Vector", (types.Type,), {})(name="float32x16")
register_model(type(_VECTOR))(functools.partial(models.PrimitiveModel, be_type=FLOAT_VECTOR))


class _BFloatType(ir.Type):
    """LLVM's bfloat, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloatType()  # one instance, because llvmlite compares these types by identity


def define_intrinsic(emit: Callable[..., Any], result_type: Any = types.void) -> Any:
    """Returns `emit(builder, *arguments)` as a function that kernels can call with those arguments.

    `emit` receives an integer as i64, an array as a pointer to its first element, and a tuple as a list of those.
    """

    def unpack(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
        if isinstance(value_type, types.BaseTuple):
            items = zip(value_type, cgutils.unpack_tuple(builder, value), strict=True)
            return [unpack(context, builder, *item) for item in items]
        if isinstance(value_type, types.Array):
            return context.make_array(value_type)(context, builder, value).data
        return context.cast(builder, value, value_type, types.int64) if isinstance(value_type, types.Integer) else value

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *map(functools.partial(unpack, context, builder), signature.args, values))

    return intrinsic(functools.wraps(emit)(lambda _, *argument_types: (result_type(*argument_types), generate)))


_define_vector_intrinsic = functools.partial(define_intrinsic, result_type=_VECTOR)


def emit_call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Calls the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _emit_pointer(builder: Any, array: Any, offset: Any, lane_count: int = LANES) -> Any:
    """Returns the address of `array[offset]`, as a pointer to a vector of the array's elements."""
    return builder.bitcast(builder.gep(array, [offset]), ir.VectorType(array.type.pointee, lane_count).as_pointer())


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Returns a vector of the given `lanes` of `first` and `second`, concatenated."""
    indices = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indices))(indices))


def emit_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Returns left * right + addend, rounded once."""
    return emit_call(builder, "llvm.fma.v16f32", FLOAT_VECTOR, left, right, addend)


def emit_broadcast(builder: Any, value: Any) -> Any:
    """Returns a vector with the scalar `value` in every lane."""
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, INT32(0))
    return builder.shuffle_vector(vector, vector, _INT32_VECTOR(None))


def emit_prefetch(builder: Any, array: Any, offset: Any) -> None:
    """Starts loading the cache line of `array[offset]`. An offset past the end is harmless."""
    pointer = builder.bitcast(builder.gep(array, [offset]), cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))


def _emit_widening(builder: Any, stored: Any) -> Any:
    """Converts a vector of float32 or bfloat16 to float32."""
    if stored.type.element == ir.FloatType():
        return stored
    return builder.bitcast(builder.shl(builder.zext(stored, _INT32_VECTOR), _INT32_VECTOR(16)), FLOAT_VECTOR)


def _emit_rounding(builder: Any, value: Any, stored_type: Any) -> Any:
    """Converts a vector of float32 to `stored_type`. For bfloat16 it rounds to nearest, ties to even."""
    if stored_type.element == ir.FloatType():
        return value
    if hardware.has_cpu_feature("avx512bf16"):
        rounded = emit_call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES), value)
        return builder.bitcast(rounded, stored_type)
    bits, shift = builder.bitcast(value, _INT32_VECTOR), _INT32_VECTOR(16)
    bias = builder.add(builder.and_(builder.lshr(bits, shift), _INT32_VECTOR(1)), _INT32_VECTOR(0x7FFF))
    return builder.trunc(builder.lshr(builder.add(bits, bias), shift), stored_type)


def emit_load(builder: Any, array: Any, offset: Any, lane_count: int = LANES) -> Any:
    """Loads `lane_count` values as float32. For bfloat16 it must be LANES."""
    return _emit_widening(builder, builder.load(_emit_pointer(builder, array, offset, lane_count), align=2))


def emit_store(builder: Any, array: Any, offset: Any, value: Any) -> None:
    """Stores the vector `value` in the array's dtype."""
    pointer = _emit_pointer(builder, array, offset, value.type.count)
    builder.store(_emit_rounding(builder, value, pointer.type.pointee), pointer, align=2)


def _emit_masked(builder: Any, operation: str, pointer: Any, lane_count: Any, value: Any) -> Any:
    """Calls llvm.masked.load, with `value` for the other lanes, or llvm.masked.store on `lane_count` lanes."""
    limit = emit_broadcast(builder, builder.trunc(lane_count, INT32))
    mask = builder.icmp_signed("<", _INT32_VECTOR(list(range(LANES))), limit)
    name = f"llvm.masked.{operation}.{'v16f32' if value.type == FLOAT_VECTOR else 'v16i16'}.p0"
    if operation == "load":
        return emit_call(builder, name, value.type, pointer, INT32(2), mask, value)
    return emit_call(builder, name, ir.VoidType(), value, pointer, INT32(2), mask)


@_define_vector_intrinsic
def load_partial(builder: Any, array: Any, offset: Any, lane_count: Any) -> Any:
    """Loads min(lane_count, LANES) values, and zeros after them. Masked moves are slow, so full vectors avoid them."""
    pointer = _emit_pointer(builder, array, offset)
    slot = cgutils.alloca_once(builder, pointer.type.pointee)
    emit_barrier(builder)
    with builder.if_else(builder.icmp_signed(">=", lane_count, INT64(LANES)), likely=True) as (if_full, if_partial):
        with if_full:
            builder.store(builder.load(pointer, align=2), slot)
        with if_partial:
            builder.store(_emit_masked(builder, "load", pointer, lane_count, pointer.type.pointee(None)), slot)
    return _emit_widening(builder, builder.load(slot))


@define_intrinsic
def store_partial(builder: Any, array: Any, offset: Any, lane_count: Any, value: Any) -> None:
    """Stores the first min(lane_count, LANES) lanes of `value`."""
    pointer = _emit_pointer(builder, array, offset)
    value = _emit_rounding(builder, value, pointer.type.pointee)
    with builder.if_else(builder.icmp_signed(">=", lane_count, INT64(LANES)), likely=True) as (if_full, if_partial):
        with if_full:
            builder.store(value, pointer, align=2)
        with if_partial, builder.if_else(builder.icmp_signed("==", lane_count, INT64(12))) as (if_twelve, otherwise):
            with if_twelve:  # the most common growth rate. AMD's masked stores take tens of cycles
                part = emit_shuffle(builder, value, value, range(12))
                builder.store(part, builder.bitcast(pointer, part.type.as_pointer()), align=2)
            with otherwise:
                _emit_masked(builder, "store", pointer, lane_count, value)


def emit_barrier(builder: Any) -> None:
    """Emits no instruction, but keeps LLVM from unrolling or vectorizing the enclosing loop, which compiles slowly."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True, name="")


@contextlib.contextmanager
def emit_loop(builder: Any, start: Any, stop: Any) -> Iterator[Any]:
    """Yields the index of a loop from `start` to `stop` that LLVM does not vectorize, because it is short."""
    with cgutils.for_range(builder, stop, start) as loop:
        emit_barrier(builder)
        yield loop.index


@_define_vector_intrinsic
def where_positive(builder: Any, condition: Any, value: Any) -> Any:
    """Returns `value` where `condition` is above zero or NaN, and zero elsewhere: ReLU and its gradient."""
    return builder.select(builder.fcmp_unordered(">", condition, FLOAT_VECTOR(None)), value, FLOAT_VECTOR(None))


@_define_vector_intrinsic
def select_greater(builder: Any, left: Any, right: Any, if_greater: Any, otherwise: Any) -> Any:
    """Returns `if_greater` where `left` is above `right` or either is NaN, and `otherwise` elsewhere."""
    return builder.select(builder.fcmp_unordered(">", left, right), if_greater, otherwise)


def emit_mxcsr_swap(builder: Any, value: Any) -> Any:
    """Sets this thread's x86 floating-point control register to `value`, and returns its previous value."""
    old, new = cgutils.alloca_once(builder, INT32), cgutils.alloca_once_value(builder, builder.trunc(value, INT32))
    emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), old)
    emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), new)
    return builder.load(old)


@define_intrinsic
def clear(builder: Any, array: Any, count: Any) -> None:
    """Sets the first `count` values of a float32 array to zero. It compiles much faster than `np.zeros`."""
    cgutils.memset(builder, array, builder.mul(count, INT64(4)), 0)


def _define_operator(python_operator: Any, instruction: Any) -> None:
    apply = _define_vector_intrinsic(lambda builder, x, y: instruction(builder, x, y, flags=("contract",)))
    overload(python_operator)(lambda x, y: (lambda x, y: apply(x, y)) if x == y == _VECTOR else None)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
store, prefetch = define_intrinsic(emit_store), define_intrinsic(emit_prefetch)
prevent_unrolling = define_intrinsic(emit_barrier)
load = _define_vector_intrinsic(lambda builder, array, offset: emit_load(builder, array, offset))
broadcast = _define_vector_intrinsic(emit_broadcast)
multiply_add = _define_vector_intrinsic(emit_multiply_add)
zeros = _define_vector_intrinsic(lambda builder: FLOAT_VECTOR(None))
