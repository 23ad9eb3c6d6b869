#!/usr/bin/env bash
# Converts Fashion-MNIST, trains a DenseNet of half a million parameters on it, and scores the whole test set.
# It downloads the data, unless SOURCE names a directory of the four idx files.
#
#   scripts/train_fashion_mnist.sh DATASET_DIR TRAIN_DIR [FLAG...]
set -euo pipefail
source "$(dirname "$0")/env.sh"
require_arguments 2 "$@"

"$PYTHON" "$ROOT/download_and_convert_data.py" --dataset_name=fashion_mnist --dataset_dir="$1" ${SOURCE:+--source="$SOURCE"}
"$PYTHON" "$ROOT/train_image_classifier.py" --dataset_dir="$1" --train_dir="$2" \
  --model_name=densenet_bc_22_32 --log_every_n_steps=100 "${@:3}"
exec "$PYTHON" "$ROOT/eval_image_classifier.py" --dataset_dir="$1" --checkpoint_path="$2"
