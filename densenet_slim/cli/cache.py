"""Lists or clears the cache: conversions, record indexes, copies of remote shards, and compiled GPU programs.

  densenet-slim cache
  densenet-slim cache --clear

docs/data.md describes the cache.
"""

import dataclasses

from densenet_slim.utils.settings import Settings, define


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    clear: bool = define(False, "Delete every entry that no process is reading.")


def main(options: Options) -> None:
    """Prints one line per cache entry, and the total size."""
    from densenet_slim.utils import cache_entries, files, text

    total_bytes = 0
    for entry in cache_entries.list_entries():
        is_removed = options.clear and cache_entries.remove_entry(entry.path)
        total_bytes += entry.byte_count if is_removed or not options.clear else 0
        is_pinned = entry.path.parent.name == cache_entries.CONVERTED and not entry.source
        status = "deleted" if is_removed else "in use" if entry.is_in_use or options.clear else ""
        notes = filter(None, [entry.source, "kept for a run of format 1" if is_pinned else "", status])
        print(text.escape_unprintable("  ".join([f"{entry.byte_count / 2**20:10,.1f} MiB", str(entry.path), *notes])))
    print(
        f"{total_bytes / 2**20:10,.1f} MiB  {'deleted from' if options.clear else 'in'} {files.get_cache_directory('')}"
    )
