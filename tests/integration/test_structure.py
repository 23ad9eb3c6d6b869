"""Rules of the architecture that import-linter cannot state."""

import graphlib
import re

import grimp

from tests.helpers.training import ROOT


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("densenet_slim", "nets", cache_dir=None)
    modules = graph.modules - {"densenet_slim"}  # whose names are imported on first use
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)


def test_only_tasks_names_a_task():
    pattern = re.compile(r"multi_label\b|(Label|Regression|Ordinal)Task|label_mode (==|!=|in) |task\.name (==|!=|in) ")
    paths = [path for path in (ROOT / "densenet_slim").rglob("*.*") if path.suffix in (".py", ".html")]
    allowed = ("tasks", "migration", "importers")  # the last two translate other formats' names for a task
    assert not [path for path in paths if not set(allowed) & set(path.parts) and pattern.search(path.read_text())]
