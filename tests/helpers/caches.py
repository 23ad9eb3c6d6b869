"""Cache directories for tests."""

import pathlib

from densenet_slim.utils import files

# Their entries are keyed by the source code, and each takes seconds to build.
_SHARED_DIRECTORIES = [pathlib.Path(files.get_cache_directory(kind)) for kind in ("kernels", "topology")]


def create_cache(directory):
    """Returns `directory` as an XDG_CACHE_HOME that has no data, and shares the user's kernels and topologies."""
    (directory / "densenet-slim").mkdir(parents=True)
    for shared_directory in _SHARED_DIRECTORIES:
        shared_directory.mkdir(0o700, parents=True, exist_ok=True)
        (directory / "densenet-slim" / shared_directory.name).symlink_to(shared_directory)
    return directory
