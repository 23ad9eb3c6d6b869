#!/usr/bin/env bash
# Scores a training run, or an export, and writes its metrics and HTML report.
#
#   scripts/eval.sh CHECKPOINT_PATH DATASET_DIR [FLAG...]
set -euo pipefail
source "$(dirname "$0")/env.sh"
require_arguments 2 "$@"

exec "$PYTHON" "$ROOT/eval_image_classifier.py" --checkpoint_path="$1" --dataset_dir="$2" "${@:3}"
