#!/usr/bin/env bash
# One worker of a run on several machines. Start it on each, with the same list and its own INDEX from 0.
#
#   scripts/train_multi_host.sh HOST:PORT,HOST:PORT INDEX DATASET_DIR TRAIN_DIR [FLAG...]
set -euo pipefail
source "$(dirname "$0")/env.sh"
require_arguments 4 "$@"

gpus=$(count_gpus)
export TF_CONFIG="{\"cluster\": {\"worker\": [\"${1//,/\", \"}\"]}, \"task\": {\"type\": \"worker\", \"index\": $2}}"
exec "$PYTHON" "$ROOT/train_image_classifier.py" --dataset_dir="$3" --train_dir="$4" \
  --num_clones="$((gpus > 0 ? gpus : 1))" "${@:5}"
