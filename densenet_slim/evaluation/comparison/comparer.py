"""Compares eval directories or runs with the first, and writes comparison.json and comparison.html."""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from densenet_slim.evaluation.comparison import pairing
from densenet_slim.evaluation.comparison.entries import Entry, read_entries
from densenet_slim.evaluation.options import CompareOptions
from densenet_slim.evaluation.output_directory import open_output
from densenet_slim.evaluation.report import curves, rendering
from densenet_slim.tasks.base import RAW_SUFFIX
from densenet_slim.tasks.classification import RECALL_AT
from densenet_slim.utils import files, progress, text
from densenet_slim.utils.outputs import OutputGuard

RESULTS, PAGE = "comparison.json", "comparison.html"


@dataclasses.dataclass(frozen=True)
class CompareResult:
    """The result of a comparison. docs/statistics.md lists the keys.

    Attributes:
        compare_dir: The directory of the output files.
        settings: The settings that differ, each with a value for each path.
        runs: For each path: its evaluation's metrics, and their paired `differences` from the first path's.
    """

    compare_dir: str
    settings: dict[str, list[Any]]
    runs: list[dict[str, Any]]

    def format_lines(self) -> Iterator[str]:
        """Yields the settings that differ and the paired differences, as printable text."""
        lines = [f"{name}: {' | '.join(map(json.dumps, values))}" for name, values in self.settings.items()]
        for run in self.runs[1:]:
            lines += ["", f"{run['path']} against {self.runs[0]['path']}, {run['paired_count']:,} paired images"]
            for name, row in run["differences"].items():
                interval = row["confidence_interval"]
                bounds = f" (95% interval {interval[0]:+.4f} to {interval[1]:+.4f})" if interval else ""
                if not name.endswith(RAW_SUFFIX):
                    lines.append(
                        f"  {name:24}{row['baseline']:.4f} -> {row['value']:.4f}  {row['difference']:+.4f}{bounds}"
                    )
            lines += [f"  {run['note']}"] if run["note"] else []
        return map(text.escape_unprintable, lines)


def compare_runs(options: CompareOptions) -> CompareResult:
    """Compares `options.paths`, and writes the results to `options.compare_dir`.

    Raises:
        UserError: If a path is neither an eval directory nor a run, or an output would replace another's file.
    """
    entries, directory = read_entries(options.paths or []), files.make_absolute(options.compare_dir)
    guard = OutputGuard("compare", [])  # The inputs have other filenames, so only foreign outputs are at risk.
    with files.convert_io_errors():
        guard.check(os.path.join(directory, filename) for filename in (RESULTS, PAGE))
    runs = [_describe_run(entry) | pair for entry, pair in zip(entries, pairing.compare_entries(entries), strict=True)]
    settings, names = _find_differing_settings(entries), [_name_run(index) for index in range(len(entries))]
    metrics = [entry.settings.get("selection_metric", "loss") for entry in entries]
    chart = curves.plot_curves({name: entry.history for name, entry in zip(names, entries, strict=True)}, metrics)
    shown = [run | {"shown": run["paired_metrics"] or run["metrics"]} for run in runs]
    documents = {
        RESULTS: json.dumps({"settings": settings, "runs": runs}, indent=1) + "\n",
        PAGE: rendering.render_template("comparison.html", runs=shown, settings=settings, names=names, curves=chart),
    }
    with files.convert_io_errors():
        tf.io.gfile.makedirs(directory)
    for filename, document in documents.items():
        with open_output(guard, directory, filename) as file:
            file.write(document)
    progress.print_message(f"Wrote {RESULTS}, {PAGE} to {directory}")
    return CompareResult(directory, settings, runs)


def _describe_run(entry: Entry) -> dict[str, Any]:
    omitted_keys: tuple[str, ...] = ("classes", "groups", "subgroups", "run_settings", "data_settings", "transform")
    if len(entry.metrics.get("classes", ())) <= RECALL_AT:
        omitted_keys += ("recall_5",)  # always 1
    metrics = {key: value for key, value in entry.metrics.items() if key not in omitted_keys}
    return {"path": entry.path, "eval_dir": entry.eval_dir, "metrics": metrics}


def _find_differing_settings(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    """A setting that an entry lacks is None there."""
    names = dict.fromkeys(name for entry in entries for name in entry.settings)
    settings = {name: [entry.settings.get(name) for entry in entries] for name in names}
    return {name: values for name, values in settings.items() if any(value != values[0] for value in values)}


def _name_run(index: int) -> str:
    return chr(ord("A") + index) if index < 26 else str(index + 1)
