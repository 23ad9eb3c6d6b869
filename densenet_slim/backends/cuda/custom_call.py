"""Runs a `Program` inside a jit-compiled tf.function, as XLA custom calls that carry their kernels' PTX."""

import functools
import json
import re
from collections.abc import Mapping

import tensorflow as tf
from tensorflow.compiler.mlir.stablehlo import stablehlo
from tensorflow.compiler.tf2xla.python import xla

from densenet_slim.backends.cuda import compiler
from densenet_slim.backends.cuda.compiler import CompiledKernel
from densenet_slim.backends.cuda.program import Launch, Program

_ELEMENT_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int8": "i8"}
_CALL_MODULE_VERSION = 9


def call_program(program: Program, inputs: Mapping[str, tf.Tensor], capability: int) -> dict[str, tf.Tensor]:
    """Adds the program to the graph, for GPUs of that compute `capability`. `inputs` and the results are flat."""
    module = stablehlo.serialize_portable_artifact_str(
        _write_module(program, capability), stablehlo.get_minimum_version()
    )
    dtypes, sizes = zip(*(program.buffers[name] for name in program.outputs), strict=True)
    results = xla.call_module(
        [inputs[name] for name in program.inputs],
        version=_CALL_MODULE_VERSION,
        module=module,
        Tout=list(map(tf.as_dtype, dtypes)),
        Sout=[[size] for size in sizes],
        platforms=["CUDA"],
        disabled_checks=["platform"],  # so that it can be lowered, though not run, without a GPU
    )
    return dict(zip(program.outputs, results, strict=True))


def _write_module(program: Program, capability: int) -> str:
    """Returns StableHLO in which each launch yields a new value for each buffer that it writes."""
    kernels = compiler.compile_kernels((launch.kernel for launch in program.launches), capability)
    types = {name: f"tensor<{size}x{_ELEMENT_TYPES[dtype]}>" for name, (dtype, size) in program.buffers.items()}
    values = {name: f"%{name}" for name in program.inputs}
    parameters, lines = ", ".join(f"%{name}: {types[name]}" for name in program.inputs), []
    for index, launch in enumerate(program.launches):
        values["arguments"], types["arguments"] = f"%arguments{index}", f"tensor<{len(launch.arguments)}xi32>"
        lines.append(
            f"{values['arguments']} = stablehlo.constant dense<{list(launch.arguments)}> : {types['arguments']}"
        )
        operands = [name for name in dict.fromkeys(("arguments", *launch.buffers)) if name in values]
        results = {name: f"%{name}.{index}" for name in launch.outputs}
        attributes = _write_attributes(launch, kernels[launch.kernel], operands)
        lines.append(
            f'{", ".join(results.values())} = stablehlo.custom_call @"__gpu$xla.gpu.ptx"'
            f"({', '.join(values[name] for name in operands)}) {attributes}"
            f" : ({', '.join(types[name] for name in operands)}) -> ({', '.join(types[name] for name in results)})"
        )
        values |= results
    result_types = ", ".join(types[name] for name in program.outputs)
    lines.append(f"return {', '.join(values[name] for name in program.outputs)} : {result_types}")
    return "\n".join([f"module {{ func.func public @main({parameters}) -> ({result_types}) {{", *lines, "}}"])


def _write_attributes(launch: Launch, kernel: CompiledKernel, operands: list[str]) -> str:
    """An output that is also an operand is aliased to it, so that XLA lets the kernel change it in place."""
    passed = [*operands, *launch.outputs]
    ptx = _quote_ptx(kernel, tuple(map(passed.index, ("arguments", *launch.buffers))), len(passed))
    grid_x, grid_y = (*launch.grid, 1)[:2]
    config = (
        f'{{name = "{kernel.name}", kernel_type = "ptx", kernel_data = {ptx}, grid_x = {grid_x}, grid_y = {grid_y}, '
        f"grid_z = 1, block_x = {32 * launch.kernel.warp_count}, block_y = 1, block_z = 1, "
        f"shared_mem_bytes = {kernel.shared_bytes}}}"
    )
    aliases = ", ".join(
        f"#stablehlo.output_operand_alias<output_tuple_indices = [{index}], operand_index = {operands.index(name)}, "
        "operand_tuple_indices = []>"
        for index, name in enumerate(launch.outputs)
        if name in operands
    )
    return f"{{backend_config = {json.dumps(config)}, output_operand_aliases = [{aliases}]}}"


@functools.lru_cache(maxsize=256)
def _quote_ptx(kernel: CompiledKernel, positions: tuple[int, ...], passed_count: int) -> str:
    """Returns the PTX as a string literal, with the parameters that XLA passes: the operands, then the results.

    `positions` holds the index among those of each of the kernel's own pointers.
    """
    parameters = ", ".join(f".param .u64 .ptr .global .align 16 buffer{index}" for index in range(passed_count))
    ptx = re.sub(rf"\.entry {kernel.name}\([^)]*\)", f".entry {kernel.name}({parameters})", kernel.ptx)
    return json.dumps(re.sub(rf"{kernel.name}_param_(\d+)", lambda match: f"buffer{positions[int(match[1])]}", ptx))
