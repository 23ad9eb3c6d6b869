"""The `densenet-slim convert` command. --help lists its flags, which densenet_slim/cli/convert.py defines."""

import datasets.dataset_factory  # noqa: F401 (registers the data sets that were added there)
from densenet_slim.cli import app, convert

if __name__ == "__main__":
    app.run_command(convert)
