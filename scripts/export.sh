#!/usr/bin/env bash
# Exports a training run as a frozen graph, or in the format that the output's suffix or --format names.
#
#   scripts/export.sh CHECKPOINT_PATH OUTPUT_FILE [FLAG...]
set -euo pipefail
source "$(dirname "$0")/env.sh"
require_arguments 2 "$@"

exec "$PYTHON" "$ROOT/export_inference_graph.py" --checkpoint_path="$1" --output_file="$2" "${@:3}"
