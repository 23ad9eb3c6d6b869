"""Compares eval directories or runs with the first: the settings that differ, the curves, and paired differences.

  densenet-slim compare runs/baseline runs/mixup
  densenet-slim compare runs/scans/eval_test eval_test_int8.tflite --compare_dir=int8_check

docs/statistics.md describes the outputs.
"""

import dataclasses
import os
from typing import TYPE_CHECKING

from densenet_slim.cli.settings import Path, Settings, define
from densenet_slim.evaluation.options import CompareOptions, create_entry_error

if TYPE_CHECKING:
    from densenet_slim.evaluation.comparison.comparer import CompareResult


@dataclasses.dataclass
class Flags(Settings):
    paths: list[str] | None = define(
        None, "Eval directories or runs, baseline first. The command takes them as arguments."
    )
    compare_dir: Path = define(CompareOptions.compare_dir, "The directory for comparison.html and comparison.json.")


def run(flags: Flags) -> "CompareResult":
    """Compares `paths` with the first, writes the page and the JSON to `compare_dir`, and returns the differences."""
    options = flags.build_options(CompareOptions, paths=tuple(map(os.fspath, flags.paths or ())))
    from densenet_slim.utils import files

    for path in options.paths:
        if not files.is_directory(files.make_absolute(path)):
            raise create_entry_error(path)
    from densenet_slim.evaluation.comparison import comparer

    return comparer.compare_runs(options)


def main(flags: Flags, *paths: str) -> None:
    result = run(dataclasses.replace(flags, paths=[*(flags.paths or ()), *paths]))
    print("\n".join(result.format_lines()))
