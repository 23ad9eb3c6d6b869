"""Keeps the programs that XLA compiles for a GPU in the user's cache, so that a restart does not compile them again."""

import contextlib
import hashlib
import importlib.metadata
import os
import pathlib
import re
import shutil
import subprocess

from densenet_slim.utils import files

_MAX_BYTES = 2 << 30


def enable_xla_cache() -> None:
    """Sets XLA's flags, before TensorFlow is imported. Does nothing without a GPU, or if the cache is not writable."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not shutil.which("nvidia-smi"):
        return
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    gpus = subprocess.run(query, capture_output=True, text=True).stdout
    # XLA's own key omits all of these.
    key = [gpus, importlib.metadata.version("tensorflow"), *map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "XLA_FLAGS"))]
    root = pathlib.Path(files.get_cache_directory("xla"))
    directory = root / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        files.evict_oldest_files(root.glob("*/*"), _MAX_BYTES, os.path.getsize)
    if os.access(directory, os.W_OK) and not re.search("['\"]", str(directory)):
        flags = f"--tf_xla_persistent_cache_directory='{directory}' --tf_xla_persistent_cache_device_types=GPU"
        os.environ["TF_XLA_FLAGS"] = f"{flags} {os.environ.get('TF_XLA_FLAGS', '')}"
