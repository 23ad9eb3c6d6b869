#!/usr/bin/env bash
# Fine-tunes ImageNet weights on class directories, a CSV or records, then evaluates the result.
#
#   scripts/finetune.sh IMAGES TRAIN_DIR [FLAG...]
set -euo pipefail
source "$(dirname "$0")/env.sh"
require_arguments 2 "$@"

"$PYTHON" "$ROOT/train_image_classifier.py" --dataset_dir="$1" --train_dir="$2" \
  --checkpoint_path=hf:timm/densenet121.tv_in1k "${@:3}"
exec "$PYTHON" "$ROOT/eval_image_classifier.py" --dataset_dir="$1" --checkpoint_path="$2"
