#!/usr/bin/env bash
# The paper's ImageNet run: DenseNet-121, 90 epochs at a global batch of 256, shared among any --num_clones.
#
#   scripts/train_imagenet.sh DATASET_DIR TRAIN_DIR [FLAG...]
set -euo pipefail
source "$(dirname "$0")/env.sh"
require_arguments 2 "$@"

exec "$PYTHON" "$ROOT/train_image_classifier.py" --dataset_name=imagenet --dataset_dir="$1" --train_dir="$2" \
  --labels_offset=1 --model_name=densenet121 --recipe=paper "${@:3}"
