"""Keeps the programs that XLA compiles for a GPU in the user's cache, so that a restart does not compile them again."""

import contextlib
import importlib.metadata
import os
import re
import shutil

from densenet_slim.utils import files, gpu
from densenet_slim.utils.cache import Cache

_CACHE = Cache("xla", max_bytes=2 << 30)
_MIN_FREE_BYTES = 1 << 30


def enable_xla_cache() -> None:
    """Sets XLA's flags, before TensorFlow is imported.

    XLA stops at an entry that is empty or that it cannot write. So this deletes empty entries, and does nothing
    unless there is a GPU, and the cache is writable and has _MIN_FREE_BYTES.
    """
    if not (devices := gpu.describe_devices()):
        return
    key = [devices, importlib.metadata.version("tensorflow"), os.environ.get("XLA_FLAGS")]  # XLA's own key omits these
    directory = _CACHE.directory / files.compute_digest(key)
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        _CACHE.evict_entries()
        is_usable = os.access(directory, os.W_OK) and shutil.disk_usage(directory).free >= _MIN_FREE_BYTES
        if is_usable and not re.search("['\"]", str(directory)):
            flags = f"--tf_xla_persistent_cache_directory='{directory}' --tf_xla_persistent_cache_device_types=GPU"
            os.environ["TF_XLA_FLAGS"] = f"{flags} {os.environ.get('TF_XLA_FLAGS', '')}"
