"""Compiles kernels in subprocesses, since Triton's LLVM clashes with TensorFlow's, and keeps them in the cache."""

import functools
import importlib.metadata
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from densenet_slim.backends.cuda.program import KernelSpec
from densenet_slim.utils import files, hardware
from densenet_slim.utils.cache import Cache

_DIRECTORY = pathlib.Path(__file__).parent
_CACHE = Cache("cuda")


class CompiledKernel(NamedTuple):
    """A kernel's entry point, its PTX, and the dynamic shared memory that it needs."""

    name: str
    ptx: str
    shared_bytes: int


class CompilationError(RuntimeError):
    """Triton could not compile a kernel."""


def compile_kernels(specs: Iterable[KernelSpec], capability: int) -> dict[KernelSpec, CompiledKernel]:
    """Returns each distinct kernel for GPUs of that compute `capability`, such as 90. Uses every core."""
    distinct = list(dict.fromkeys(specs))
    with ThreadPoolExecutor(hardware.get_cpu_count()) as pool:
        return dict(zip(distinct, pool.map(_load_kernel, distinct, [capability] * len(distinct)), strict=True))


@functools.cache
def compute_source_digest() -> str:
    """Returns a digest of the CUDA backend's source and of Triton's version."""
    sources = [path.read_bytes() for path in sorted(_DIRECTORY.rglob("*.py"))]
    return files.compute_digest([importlib.metadata.version("triton"), *sources])


@functools.cache
def _load_kernel(spec: KernelSpec, capability: int) -> CompiledKernel:
    key = [compute_source_digest(), spec, capability]
    return CompiledKernel(**json.loads(_CACHE.load_or_build(key, lambda: _run_worker(spec, capability).encode())))


def _run_worker(spec: KernelSpec, capability: int) -> str:
    command = [sys.executable, "-m", "densenet_slim.backends.cuda.compile_worker"]
    with tempfile.TemporaryDirectory() as triton_cache:
        environment = os.environ | {"TRITON_CACHE_DIR": triton_cache, "TRITON_INTERPRET": "0"}
        request = json.dumps([spec, capability])
        process = subprocess.run(
            command, input=request, capture_output=True, text=True, env=environment, cwd=_DIRECTORY.parents[2]
        )
    if process.returncode:
        raise CompilationError(f"cannot compile {spec.name} for sm_{capability}: {process.stderr.strip()[-2000:]}")
    return process.stdout
