"""The `densenet-slim classify` command. --help lists its flags, which densenet_slim/cli/classify.py defines."""

from densenet_slim.cli import app, classify

if __name__ == "__main__":
    app.run_command(classify)
