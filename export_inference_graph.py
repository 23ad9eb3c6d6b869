"""The `densenet-slim export` command. --help lists its flags, which densenet_slim/cli/export.py defines."""

import datasets.dataset_factory  # noqa: F401 (registers the data sets that were added there)
from densenet_slim.cli import app, export

if __name__ == "__main__":
    app.run_command(export)
