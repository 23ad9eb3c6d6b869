"""Local copies of remote shards, for random access.

TensorFlow opens a file for each random read, and its GCS client then fetches a 64 MiB block. Copying transfers each
byte once, however many epochs follow.
"""

import functools
import os
import shutil
from collections.abc import Sequence

import filelock
import tensorflow as tf

from densenet_slim.utils import cache_entries, files, progress
from densenet_slim.utils.errors import UserError

_acquire_process_lease = functools.cache(cache_entries.Lease)


@files.convert_io_errors()
def fetch_shards(paths: Sequence[str]) -> list[str]:
    """Returns the path in the user's cache of each remote shard in `paths`, and copies those that are absent.

    Raises:
        UserError: The cache's disk lacks the space, or a shard cannot be read.
    """
    directory = files.get_cache_directory("shards")
    _acquire_process_lease(directory)
    os.makedirs(directory, exist_ok=True)
    stats = list(progress.parallel_map(tf.io.gfile.stat, paths))
    local_paths = [
        os.path.join(directory, files.compute_digest([path, stat.length, stat.mtime_nsec]))
        for path, stat in zip(paths, stats, strict=True)
    ]

    def copy_shard(index: int) -> None:
        name = os.path.basename(local_paths[index])
        with files.write_atomically(directory, staging_name=f".{name}") as staging_directory:
            tf.io.gfile.copy(paths[index], os.path.join(staging_directory, name))

    with filelock.FileLock(os.path.join(directory, ".lock")):
        missing = [index for index, path in enumerate(local_paths) if not os.path.exists(path)]
        byte_count, free_bytes = sum(stats[index].length for index in missing), shutil.disk_usage(directory).free
        if byte_count > free_bytes:
            raise UserError(
                f"the shards in {os.path.dirname(paths[0])} need {byte_count / 2**30:,.1f} GiB in {directory}, which "
                f"has {free_bytes / 2**30:,.1f} GiB free; set XDG_CACHE_HOME to a directory on a larger disk"
            )
        if missing:
            progress.print_message(f"Copying {len(missing):,} shards ({byte_count / 2**20:,.0f} MiB) to {directory}")
            list(progress.show_progress(progress.parallel_map(copy_shard, missing), len(missing), "Copying", "file"))
    return local_paths
