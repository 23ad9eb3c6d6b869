"""The `densenet-slim` command, whose first argument selects the command to run."""

import importlib
import os
import sys
from types import ModuleType

from densenet_slim.cli import startup

COMMANDS = ("convert", "train", "eval", "compare", "export", "classify", "audit", "cache")
USAGE = f"usage: densenet-slim {'|'.join(COMMANDS)} [FLAG...]\nEach command lists its flags with --help."


def import_command(name: str) -> ModuleType:
    """Returns the module of the command `name`."""
    return importlib.import_module(f"densenet_slim.cli.{'evaluate' if name == 'eval' else name}")


def main() -> None:
    name = sys.argv.pop(1) if sys.argv[1:] else ""
    if name in COMMANDS:
        # Read when NumPy is imported. Its idle threads would spin for 0.1 s, and slow the other imports.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
        startup.restart_with_huge_pages(name)  # before the imports, which the restart would repeat
        from densenet_slim.cli import app

        app.run_command(import_command(name))
    elif name in ("-h", "--help"):
        startup.print_help(USAGE)
    else:
        sys.exit(USAGE)
