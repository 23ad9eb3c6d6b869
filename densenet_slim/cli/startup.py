"""Sets the process up for TensorFlow: threads, memory and logging. TensorFlow is imported only where it is needed."""

import contextlib
import functools
import gc
import importlib.machinery
import os
import platform
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_GC_THRESHOLD = 100_000  # allocations between collections; the default of 700 slows the imports
_CONFIGURATION_LOCK = threading.Lock()
_IMPORT_ENVIRONMENT = {  # read once, when the libraries are loaded
    "OMP_WAIT_POLICY": "passive",  # idle Numba threads would otherwise spin on the cores that oneDNN needs
    **({"TF_ENABLE_ONEDNN_OPTS": "1"} if platform.machine() == "x86_64" else {}),  # by default, only with AVX-512
}
_COMMAND_ENVIRONMENT = {
    **_IMPORT_ENVIRONMENT,
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ONEDNN_THREADPOOL_USE_CALLER_THREAD": "true",
    "TF_USE_LEGACY_KERAS": "1",  # or TensorFlow would import Keras 3 and matplotlib, which take a second
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # lets eval run beside a trainer
}


def print_help(text: str) -> None:
    """Prints `text`. Exits as SIGPIPE would if the reader, such as `head`, has closed the pipe."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os._exit(141)


def restart_with_huge_pages(command_name: str) -> None:
    """Replaces the process with one whose malloc uses huge pages, which glibc decides at start-up only.

    Classify is exempt: it reuses its buffers, so the restart would cost more than it saves.
    """
    if command_name != "classify" and "GLIBC_TUNABLES" not in os.environ and platform.libc_ver()[0] == "glibc":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": _HUGE_PAGES})


def configure_command() -> None:
    """Sets a command's environment, and makes the first `import tensorflow` quiet. Imports nothing."""
    quiet = os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0"
    for name, value in _COMMAND_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    gc.set_threshold(_GC_THRESHOLD)
    warnings.filterwarnings("ignore", "`layer\\.(apply|updates)`")  # from inside tf-slim
    sys.meta_path.insert(0, _TensorFlowFinder(functools.partial(_wrap_command_import, quiet)))


def import_tensorflow() -> None:
    """Imports TensorFlow as a command does: without its banners, unless TF_CPP_MIN_LOG_LEVEL is 0."""
    configure_command()
    import tensorflow  # noqa: F401


def configure_api() -> None:
    """Makes the first `import tensorflow` load it and Numba's OpenMP runtime with the API's settings.

    `os.environ` is left as it was. A library that is already loaded, and a variable that the caller has set, are not
    affected.
    """
    with _CONFIGURATION_LOCK:
        if "tensorflow" not in sys.modules:
            if not any(isinstance(finder, _TensorFlowFinder) for finder in sys.meta_path):
                sys.meta_path.insert(0, _TensorFlowFinder(_wrap_api_import))
        elif "numba.np.ufunc.omppool" not in sys.modules:
            with _wrap_api_import():
                pass


class _TensorFlowFinder:
    """Runs the import of `tensorflow` inside `create_context()`, whichever module asks for it first."""

    def __init__(self, create_context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._create_context = create_context

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target) if name == "tensorflow" else None
        if not spec or not spec.origin:
            return None
        create_context = self._create_context

        class Loader(importlib.machinery.SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                with create_context():
                    super().exec_module(module)

        spec.loader = Loader(name, spec.origin)
        return spec


@contextlib.contextmanager
def _wrap_api_import() -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        for name in _IMPORT_ENVIRONMENT.keys() - os.environ.keys():
            os.environ[name] = _IMPORT_ENVIRONMENT[name]
            cleanup.callback(os.environ.pop, name, None)
        yield
        with contextlib.suppress(ImportError):  # without libgomp, Numba uses its own thread pool
            import numba.np.ufunc.omppool  # noqa: F401


@contextlib.contextmanager
def _wrap_command_import(quiet: bool) -> Iterator[None]:
    from densenet_slim.cli import xla_cache

    xla_cache.enable_xla_cache()
    stderr = os.dup(2)
    gc.disable()  # the import creates many long-lived objects, which every full collection would traverse
    try:
        with tempfile.TemporaryFile() as sink:
            os.dup2(sink.fileno() if quiet else stderr, 2)
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        gc.freeze()
        gc.enable()
    if quiet:
        sys.modules["tensorflow"].get_logger().setLevel("ERROR")
