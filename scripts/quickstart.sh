#!/usr/bin/env bash
# Sets up, then trains, evaluates and exports a small DenseNet on the sample of Fashion-MNIST.
#
#   scripts/quickstart.sh [OUTPUT_DIR]
set -euo pipefail
source "$(dirname "$0")/env.sh"
output_directory=${1:-$ROOT/runs/quickstart}

"$PYTHON" "$ROOT/download_and_convert_data.py" --dataset_name=fashion_mnist --source="$ROOT/sample" --dataset_dir="$output_directory/data"
"$PYTHON" "$ROOT/train_image_classifier.py" --dataset_dir="$output_directory/data" --train_dir="$output_directory/model" \
  --model_name=densenet_bc_22_16 --num_epochs=12 --log_every_n_steps=100
"$PYTHON" "$ROOT/eval_image_classifier.py" --dataset_dir="$output_directory/data" --checkpoint_path="$output_directory/model" --eval_dir="$output_directory/eval"
"$PYTHON" "$ROOT/export_inference_graph.py" --checkpoint_path="$output_directory/model" --output_file="$output_directory/model.pb"
