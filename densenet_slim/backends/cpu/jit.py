"""The Numba compilation options and the on-disk cache that all kernels share."""

import hashlib
import pathlib
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np

Array = np.ndarray[Any, Any]

_SOURCE_FILES = sorted(pathlib.Path(__file__).parent.rglob("*.py"))
_SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCE_FILES)).digest()

# A function that allocates nothing needs no reference counts, which threads would contend for.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compile_kernel, compile_inline = numba.njit(**_OPTIONS), numba.njit(**_OPTIONS, forceinline=True)


def compile_cached(compiler: Any, *arguments: Any, key: Any = None, **options: Any) -> Callable[[Any], Any]:
    """Returns the decorator `compiler(*arguments, **options)`, with a cache that depends on this package's source.

    Numba invalidates a function when its own file changes, but not when those of its callees do. So the function is
    renamed after a hash of all files here, and of `key`, which must identify whatever else it depends on. If neither
    NUMBA_CACHE_DIR, the installation nor the user's cache directory is writable, each process compiles it again.
    """

    def decorate(function: Any) -> Any:
        digest = hashlib.sha256(_SOURCE_HASH + repr(key).encode()).hexdigest()
        renamed = FunctionType(function.__code__, function.__globals__)
        renamed.__name__ = renamed.__qualname__ = f"{function.__name__}_{digest[:12]}"
        try:
            return compiler(*arguments, cache=True, **options)(renamed)
        except RuntimeError:  # Numba found no writable cache directory
            return compiler(*arguments, **options)(renamed)

    return decorate


@compile_inline
def round_up(count: int, unit: int) -> int:
    """Returns the smallest multiple of `unit` that is at least `count`."""
    return (count + unit - 1) // unit * unit
