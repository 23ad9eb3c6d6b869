#!/usr/bin/env bash
# Checks an NVIDIA GPU: the commands end to end, every backend against the CPU, and the speed beside PyTorch and Keras.
# The environment also needs torch and torchvision. PHOTOS is a directory of ImageNet's *.JPEG files.
#
#   scripts/check_gpu.sh PHOTOS [--tune MODEL:SIZE:BATCH...] [FLAG...]
set -euo pipefail
source "$(dirname "$0")/env.sh"
require_arguments 1 "$@"

photos=$(realpath "$1")
cd "$ROOT"
exec "$PYTHON" -m benchmarks.gpu.check --photos="$photos" "${@:2}"
