"""Lists or clears the cache: conversions, record indexes, copies of remote shards, and compiled GPU programs.

  densenet-slim cache
  densenet-slim cache --clear

docs/data.md describes the cache.
"""

import dataclasses

from densenet_slim.cli.settings import Settings, define


@dataclasses.dataclass(kw_only=True)
class Flags(Settings):
    clear: bool = define(False, "Delete every entry that no process is reading.")


def main(flags: Flags) -> None:
    """Prints one line per cache entry, and the total size."""
    from densenet_slim.utils import cache_entries, files, text

    total_bytes = 0
    for entry in cache_entries.list_entries():
        is_removed = flags.clear and cache_entries.remove_entry(entry.path)
        total_bytes += entry.byte_count if is_removed or not flags.clear else 0
        is_version_1 = entry.path.parent.name == cache_entries.CONVERTED and not entry.source
        status = "deleted" if is_removed else "in use" if entry.is_in_use or flags.clear else ""
        notes = filter(None, [entry.source, "for a run of release 0.2.0" if is_version_1 else "", status])
        print(text.escape_unprintable("  ".join([f"{entry.byte_count / 2**20:10,.1f} MiB", str(entry.path), *notes])))
    print(
        f"{total_bytes / 2**20:10,.1f} MiB  {'deleted from' if flags.clear else 'in'} {files.get_cache_directory('')}"
    )
