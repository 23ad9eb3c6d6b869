#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest: -m "not slow" selects the quick subset.
set -euo pipefail
source "$(dirname "$0")/env.sh"
cd "$ROOT"
exec "$PYTHON" -m pytest -q -n auto --maxprocesses=4 --dist=worksteal "$@"
