"""The README's table."""

import dataclasses

from benchmarks import tables
from benchmarks.results import SECONDS, Comparison


def test_each_job_is_compared_with_its_fastest_peer():
    peers = {"slow": 9, "fast": 3, "medium": 5}
    rows = [Comparison("Job", SECONDS, [2], peer, [seconds], is_headline=True) for peer, seconds in peers.items()]
    suite = {"commit": "abc", "versions": {"a": "1"}, "comparisons": list(map(dataclasses.asdict, rows))}
    blocks = tables.format_blocks({"hardware": "CPU", "suites": {"classify": suite}})
    assert blocks["headline"].endswith("| --- |\n| Job | fast | 1.5x |")
    assert all(peer in blocks["classify"] for peer in peers)
