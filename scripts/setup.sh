#!/usr/bin/env bash
# Makes .venv with the pinned packages, and TensorFlow's CUDA extra where there is an NVIDIA GPU.
# BASE_PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
base=${BASE_PYTHON:-python3}
"$base" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14) and "error: Python 3.11 to 3.13 is needed; set BASE_PYTHON")'

packages=(-r requirements.txt)
if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
  packages+=('tensorflow[and-cuda]' 'nvidia-cudnn-cu12<9.11')
fi
echo "Installing into $PWD/.venv; this takes a few minutes." >&2
"$base" -m venv .venv
.venv/bin/python -m pip install --quiet --disable-pip-version-check "${packages[@]}"
cp requirements.txt .venv/requirements.txt  # marks the installation as complete and current
