"""Loads the inference kernel as machine code from the user's cache. Only a cache miss runs Numba.

Numba then runs in a child process, so that it overlaps with the loading and tracing of the model.
"""

import contextlib
import ctypes
import functools
import os
import pathlib
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

import llvmlite
from llvmlite import binding

from densenet_slim.backends.cpu.inference.llvm_target import create_target_machine, describe_target
from densenet_slim.utils import hardware
from densenet_slim.utils.cache import Cache

_FEATURES = {"float32": "avx2", "bfloat16": "avx512bf16"}
_LOAD_LOCK = threading.Lock()
_object_code: dict[str, bytes] = {}  # by precision


class Kernels(NamedTuple):
    """The compiled functions. They take an array as its address, and release the GIL."""

    run_jobs: Callable[..., int]
    resample_columns: Callable[..., int]


def supports_precision(precision: str) -> bool:
    """Returns whether this processor has the instructions that the kernel needs for `precision`."""
    return precision in _FEATURES and hardware.has_cpu_feature(_FEATURES[precision])


def prefetch_kernel(precision: str) -> None:
    """Starts to read or compile the object file of `load_kernels(precision)` in the background."""
    # The thread does not call LLVM, so that the process can exit while it runs.
    threading.Thread(target=_load_object_code, args=[precision, describe_target()], daemon=True).start()


@functools.cache
def load_kernels(precision: str) -> Kernels:
    """Returns the kernels for `precision`."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(_load_object_code(precision, describe_target())))
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 11)  # both have that many arguments
    kernels = Kernels(*(prototype(engine.get_function_address(name)) for name in Kernels._fields))
    engine.detach()  # the code stays mapped until the process ends
    return kernels


def _load_object_code(precision: str, target: list[str]) -> bytes:
    key = [precision, llvmlite.__version__, *target]
    sources = [*pathlib.Path(__file__).parents[1].rglob("[!.]*.py"), pathlib.Path(hardware.__file__)]
    with _LOAD_LOCK:
        if precision not in _object_code:
            _object_code[precision] = Cache("kernels").load_or_build(key, lambda: _compile(precision), sources)
        return _object_code[precision]


def _compile(precision: str) -> bytes:
    command = [sys.executable or "", "-P", "-m", f"{__package__}.inference_codegen", precision]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["NUMBA_OPT"] = "0"  # or it would optimize each function again in every caller
    environment["PYTHONPATH"] = str(pathlib.Path(__file__).parents[4])
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(command, input=b"", capture_output=True, env=environment, check=True).stdout
    from densenet_slim.backends.cpu.inference import inference_codegen  # an embedded interpreter may have no executable

    return inference_codegen.compile_kernel(precision)
