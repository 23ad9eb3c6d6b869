"""The `densenet-slim` command, whose first argument selects the command to run."""

import sys

from densenet_slim.cli import app, audit, cache, classify, compare, convert, evaluate, export, train

COMMANDS = {
    "convert": convert,
    "train": train,
    "eval": evaluate,
    "compare": compare,
    "export": export,
    "classify": classify,
    "audit": audit,
    "cache": cache,
}
USAGE = f"usage: densenet-slim {'|'.join(COMMANDS)} [FLAG...]\nEach command lists its flags with --help."


def main() -> None:
    name = sys.argv.pop(1) if sys.argv[1:] else ""
    if name in COMMANDS:
        app.run_command(COMMANDS[name])
    elif name in ("-h", "--help"):
        print(USAGE)
    else:
        sys.exit(USAGE)
