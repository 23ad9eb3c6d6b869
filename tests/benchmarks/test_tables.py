"""The benchmark's results files, and the tables that are written from them."""

import json
import re

import pytest

from benchmarks import results, run, tables
from benchmarks.results import IMAGES_PER_SECOND, SECONDS, Comparison

HARDWARE = "Example(R) CPU, 2 cores"
TRAINING = [
    Comparison("Train", IMAGES_PER_SECOND, [60, 90, 80], "PyTorch", [20, 30, 40], "eager", is_headline=True),
    Comparison("Train", IMAGES_PER_SECOND, [30, 50, 40], "PyTorch", [20, 25, 10], "compiled", is_headline=True),
]
STARTUP = [Comparison("Start", SECONDS, [2], "timm", [5]), Comparison("Error", SECONDS, [0.25])]


def save_suite(directory, suite, comparisons, hardware=HARDWARE, version="1.0"):
    path = results.get_results_path(hardware, directory)
    results.save_suite(path, hardware, suite, {"commit": "abc", "versions": {"densenet-slim": version}}, comparisons)
    return json.loads(path.read_text())


def test_saving_keeps_other_suites_and_other_machines(tmp_path):
    save_suite(tmp_path, "training", TRAINING)
    assert list(save_suite(tmp_path, "startup", STARTUP, "Example(R) CPU, 4 cores")["suites"]) == ["startup"]
    assert list(save_suite(tmp_path, "startup", STARTUP)["suites"]) == ["training", "startup"]
    assert {path.name for path in tmp_path.iterdir()} == {"example-r-cpu-2-cores.json", "example-r-cpu-4-cores.json"}


def test_tables_show_paired_ratios_against_the_best_peer_setting(tmp_path):
    save_suite(tmp_path, "training", TRAINING)
    blocks = tables.format_blocks(save_suite(tmp_path, "startup", STARTUP))
    assert blocks["training"].splitlines()[2:] == [
        "| Train | 40.0 images/s | PyTorch, compiled | 20.0 images/s | 2.00x (1.50 to 4.00) |"
    ]
    assert blocks["startup"].splitlines()[2:] == [
        "| Start | 2.00 s | timm | 5.0 s | 2.50x |",
        "| Error | 0.25 s |  |  |  |",
    ]
    assert blocks["headline"].endswith("| --- |\n| Train | PyTorch | 2.0x |")


def test_mixed_versions_are_refused(tmp_path):
    save_suite(tmp_path, "training", TRAINING)
    with pytest.raises(ValueError, match="different versions"):
        tables.format_blocks(save_suite(tmp_path, "startup", STARTUP, version="2.0"))


def test_suite_without_results_loses_its_earlier_table():
    page = "Text\n<!-- first -->\nold\n<!-- end -->\n<!-- second -->\nold\n<!-- end -->\n"
    expected = "Text\n<!-- first -->\nnew\n<!-- end -->\n<!-- second -->\nNot measured.\n<!-- end -->\n"
    assert tables.replace_blocks(page, {"first": "new"}) == expected


def test_pages_have_a_marker_for_each_suite():
    markers = re.findall(r"<!-- (\w+) -->", "".join(path.read_text() for path in tables.PAGES))
    assert set(markers) == {*run.SUITES, "conditions", "headline", "end"}
