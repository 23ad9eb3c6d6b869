"""Measurements, and the results files: one for each processor model and core count."""

import dataclasses
import json
import pathlib
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks.processes import ROOT

RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"
SECONDS, IMAGES_PER_SECOND = "s", "images/s"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Our values and one peer setting's, from one set of turns. `values[i]` and `peer_values[i]` share a repeat."""

    case: str
    unit: str
    values: Sequence[float]
    peer: str = ""
    peer_values: Sequence[float] = ()
    peer_setting: str = ""
    peak_mb: Sequence[int] = ()  # ours and the peer's
    accuracies: Sequence[float] = ()  # ours and the peer's
    is_headline: bool = False  # whether the README lists it

    def compute_ratios(self) -> list[float]:
        """Returns how many times as fast as the peer we were in each repeat."""
        pairs = zip(self.values, self.peer_values, strict=bool(self.peer_values))
        return [peer / ours if self.unit == SECONDS else ours / peer for ours, peer in pairs]


def select_best_peer_settings(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """Returns, for each case and peer, the comparison in which our median ratio is lowest."""
    return _select_lowest_ratios(comparisons, lambda comparison: (comparison.case, comparison.peer))


def select_fastest_peers(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """Returns, for each case, the comparison in which our median ratio is lowest."""
    return _select_lowest_ratios(comparisons, lambda comparison: comparison.case)


def _select_lowest_ratios(
    comparisons: Iterable[Comparison], get_key: Callable[[Comparison], object]
) -> list[Comparison]:
    groups: dict[object, list[Comparison]] = {}
    for comparison in comparisons:
        groups.setdefault(get_key(comparison), []).append(comparison)
    return [min(group, key=lambda item: statistics.median(item.compute_ratios() or [0])) for group in groups.values()]


def get_results_path(hardware: str, directory: pathlib.Path = RESULTS_DIRECTORY) -> pathlib.Path:
    return directory / f"{'-'.join(re.findall('[a-z0-9]+', hardware.lower()))}.json"


def save_suite(
    path: pathlib.Path, hardware: str, suite: str, conditions: dict[str, Any], comparisons: Iterable[Comparison]
) -> None:
    """Replaces the entry of `suite` in the file at `path`, and keeps the other suites'."""
    results: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"hardware": hardware, "suites": {}}
    results["suites"][suite] = conditions | {"comparisons": list(map(dataclasses.asdict, comparisons))}
    rounded_results = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 4))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".tmp").write_text(json.dumps(rounded_results, indent=1) + "\n")
    path.with_suffix(".tmp").replace(path)
