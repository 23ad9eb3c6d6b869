#!/usr/bin/env bash
# Trains on every NVIDIA GPU of this machine, or on those in CUDA_VISIBLE_DEVICES.
#
#   scripts/train_multi_gpu.sh DATASET_DIR TRAIN_DIR [FLAG...]
set -euo pipefail
source "$(dirname "$0")/env.sh"
require_arguments 2 "$@"

gpus=$(count_gpus)
((gpus > 0)) || { echo "error: no NVIDIA GPU found" >&2 && exit 1; }
exec "$PYTHON" "$ROOT/train_image_classifier.py" --dataset_dir="$1" --train_dir="$2" --num_clones="$gpus" "${@:3}"
