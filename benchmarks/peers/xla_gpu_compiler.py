"""Compiles a serialized HLO module for an H100 without a GPU, and prints its counts as JSON.

It runs in an environment with JAX's CUDA plugin, whose build of XLA accepts a description in place of a device.
"""

import json
import os
import pathlib
import re
import sys
import time

_H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 84_929_347_584,
    "cuda_compute_capability": "{ major: 9 }",
}
_OPCODE_PATTERN = re.compile(r"^\s+(?:ROOT )?\S+ = (?:\(.*?\)|\S+) ([\w-]+)\(", re.MULTILINE)
_OPCODES_WITHOUT_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


def count_compiled(hlo: bytes) -> dict[str, float]:
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import _jax, xla_client
    from jax._src.lib.mlir import ir
    from jax.experimental import topologies

    fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
    target = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    target += "dnn_version_info { major: 9 minor: 22 } runtime_version { major: 13 }"
    [device] = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1").devices
    module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo), mlir.make_ir_context())
    for function in module.body:
        for operation in list(function.regions[0].blocks[0]):
            if operation.operation.name == "mhlo.copy":  # TensorFlow's copy of a result, which JAX rejects
                operation.results[0].replace_all_uses_with(operation.operands[0])
                operation.operation.erase()
    options = compiler.get_compile_options(1, 1, env_options_overrides={"xla_gpu_autotune_level": 0})
    start_time = time.process_time()
    executable = device.client.compile(module, xla_client.DeviceList((device,)), options)
    seconds = time.process_time() - start_time
    opcodes = _OPCODE_PATTERN.findall(executable.hlo_modules()[0].to_string().rpartition("\nENTRY ")[2])
    return {
        "launches": sum(opcode not in _OPCODES_WITHOUT_KERNEL for opcode in opcodes),
        "memory_mb": round(executable.get_compiled_memory_stats().temp_size_in_bytes / 1e6),
        "seconds": round(seconds),
    }


if __name__ == "__main__":
    print(json.dumps(count_compiled(pathlib.Path(sys.argv[1]).read_bytes())))
