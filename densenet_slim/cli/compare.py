"""Compares eval directories or runs with the first: the settings that differ, the curves, and paired differences.

  densenet-slim compare runs/baseline runs/mixup
  densenet-slim compare runs/scans/eval_test eval_test_int8.tflite --compare_dir=int8_check

docs/statistics.md describes the outputs.
"""

import dataclasses
from typing import TYPE_CHECKING

from densenet_slim.evaluation.options import CompareOptions, create_entry_error
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

if TYPE_CHECKING:
    from densenet_slim.evaluation.comparison.comparer import CompareResult

Options = CompareOptions


def run(options: Options) -> "CompareResult":
    """Compares `paths` with the first, writes the page and the JSON to `compare_dir`, and returns the differences."""
    if len(paths := options.paths or []) < 2:
        raise UserError(f"compare needs at least two eval directories or runs, not {len(paths)}")
    for path in (path for path in paths if not files.is_directory(files.make_absolute(path))):
        raise create_entry_error(path)
    from densenet_slim.evaluation.comparison import comparer

    return comparer.compare_runs(options)


def main(options: Options, *paths: str) -> None:
    print("\n".join(run(dataclasses.replace(options, paths=[*(options.paths or ()), *paths])).format_lines()))
