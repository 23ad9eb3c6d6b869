"""Writes one machine's results into docs/benchmarks.md and README.md, between their markers.

python -m benchmarks.tables [RESULTS_FILE]
"""

import argparse
import json
import pathlib
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks import machine
from benchmarks.processes import ROOT
from benchmarks.results import Comparison, get_results_path, select_best_peer_settings, select_fastest_peers

PAGES = (ROOT / "docs" / "benchmarks.md", ROOT / "README.md")
_BLOCK_PATTERN = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def _format_median(values: Sequence[float], unit: str) -> str:
    if not values:
        return ""
    median = statistics.median(values)
    return f"{median:,.{0 if median >= 100 else 1 if median >= 3 else 2}f} {unit}"


def _format_ratio(comparison: Comparison) -> str:
    ratios = comparison.compute_ratios()
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}x{spread}" if ratios else ""


Columns = dict[str, Callable[[Comparison], str]]
_COLUMNS: Columns = {
    "Case": lambda row: row.case,
    "Ours": lambda row: _format_median(row.values, row.unit),
    "Compared with": lambda row: ", ".join(filter(None, (row.peer, row.peer_setting))),
    "Theirs": lambda row: _format_median(row.peer_values, row.unit),
    "Ratio (range)": _format_ratio,
    "Peak MB, ours and theirs": lambda row: " and ".join(f"{value:,}" for value in row.peak_mb),
    "Accuracy, ours and theirs": lambda row: " and ".join(f"{value:.1%}" for value in row.accuracies),
}
_HEADLINE_COLUMNS: Columns = {
    "Job": lambda row: row.case,
    "Compared with": lambda row: row.peer,
    "Our speed": lambda row: f"{statistics.median(row.compute_ratios()):.1f}x",
}


def format_table(comparisons: Iterable[Comparison], columns: Columns = _COLUMNS) -> str:
    """Returns a Markdown table of `comparisons`, without the columns that are empty."""
    rows = list(comparisons)
    columns = {title: format_cell for title, format_cell in columns.items() if any(map(format_cell, rows))}
    lines = [list(columns), ["---"] * len(columns), *([cell(row) for cell in columns.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_blocks(results: dict[str, Any]) -> dict[str, str]:
    """Returns the text for each marker: one for each suite, `conditions` and `headline`.

    Raises:
        ValueError: If the suites were measured with different versions of densenet-slim or of a package.
    """
    suites = results["suites"]
    versions = dict.fromkeys(entry for suite in suites.values() for entry in suite["versions"].items())
    if len(dict(versions.keys())) < len(versions):
        raise ValueError(f"the suites have different versions; rerun or delete the older ones: {sorted(versions)}")
    rows = {
        name: select_best_peer_settings(Comparison(**fields) for fields in suite["comparisons"])
        for name, suite in suites.items()
    }
    headline_rows = select_fastest_peers(row for suite_rows in rows.values() for row in suite_rows if row.is_headline)
    commits = ", ".join(dict.fromkeys(suite["commit"] for suite in suites.values()))
    return {name: format_table(suite_rows) for name, suite_rows in rows.items()} | {
        "conditions": f"{results['hardware']}. Commit {commits}.\n{', '.join(map(' '.join, versions))}.",
        "headline": f"On {results['hardware']}:\n\n{format_table(headline_rows, _HEADLINE_COLUMNS)}",
    }


def replace_blocks(page: str, blocks: dict[str, str]) -> str:
    """Returns `page` with the text between each pair of markers replaced. No earlier figure remains."""
    return _BLOCK_PATTERN.sub(
        lambda match: f"<!-- {match[1]} -->\n{blocks.get(match[1], 'Not measured.')}\n<!-- end -->", page
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_path = get_results_path(machine.describe_hardware())
    parser.add_argument("results_file", nargs="?", type=pathlib.Path, default=default_path, help="this machine's")
    try:
        blocks = format_blocks(json.loads(parser.parse_args().results_file.read_text()))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for path in PAGES:
        path.write_text(replace_blocks(path.read_text(), blocks))


if __name__ == "__main__":
    main()
