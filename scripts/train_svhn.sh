#!/usr/bin/env bash
# The paper's SVHN run: DenseNet-BC-100-12, 40 epochs of train and extra, with about 6,000 images held out.
#
#   scripts/train_svhn.sh DATASET_DIR TRAIN_DIR [FLAG...]
set -euo pipefail
source "$(dirname "$0")/env.sh"
require_arguments 2 "$@"

exec "$PYTHON" "$ROOT/train_image_classifier.py" --dataset_name=svhn --dataset_dir="$1" --train_dir="$2" \
  --dataset_split_name=train+extra --model_name=densenet_bc_100_12 --recipe=paper --validation_fraction=0.01 "${@:3}"
