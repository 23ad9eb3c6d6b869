#!/usr/bin/env bash
# The paper's CIFAR-10 network with the `fast` recipe, for a sixth of the paper's epochs. The same command resumes it.
#
#   scripts/train_cifar10_fast.sh DATASET_DIR TRAIN_DIR [FLAG...]
set -euo pipefail
source "$(dirname "$0")/env.sh"
require_arguments 2 "$@"

exec "$PYTHON" "$ROOT/train_image_classifier.py" --dataset_name=cifar10 --dataset_dir="$1" --train_dir="$2" \
  --model_name=densenet_bc_100_12 --recipe=fast --num_epochs=50 --validation_fraction=0 "${@:3}"
