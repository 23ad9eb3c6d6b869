#!/usr/bin/env bash
# The paper's CIFAR-100 run: DenseNet-BC-100-12, 300 epochs. Add --noaugment for its variant with dropout.
#
#   scripts/train_cifar100.sh DATASET_DIR TRAIN_DIR [FLAG...]
set -euo pipefail
source "$(dirname "$0")/env.sh"
require_arguments 2 "$@"

exec "$PYTHON" "$ROOT/train_image_classifier.py" --dataset_name=cifar100 --dataset_dir="$1" --train_dir="$2" \
  --model_name=densenet_bc_100_12 --recipe=paper --validation_fraction=0 "${@:3}"
