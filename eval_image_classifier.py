"""The `densenet-slim eval` command. --help lists its flags, which densenet_slim/cli/evaluate.py defines."""

import datasets.dataset_factory  # noqa: F401 (registers the data sets that were added there)
from densenet_slim.cli import app, evaluate

if __name__ == "__main__":
    app.run_command(evaluate)
