# Sourced by the other scripts. Sets ROOT and PYTHON, and makes .venv first unless PYTHON is given.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -z ${PYTHON:-} ]]; then
  cmp -s "$ROOT/requirements.txt" "$ROOT/.venv/requirements.txt" || "$ROOT/scripts/setup.sh"
  PYTHON=$ROOT/.venv/bin/python
fi

# require_arguments COUNT "$@": prints the comment at the top of the script, and exits, unless COUNT arguments precede the flags.
require_arguments() {
  local count=$1 argument
  shift
  for argument in "${@:1:count}"; do [[ $argument == -* ]] || count=$((count - 1)); done
  ((count == 0)) || { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2 && exit 2; }
}

count_gpus() {
  if [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then
    tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]' || true
  else
    nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true
  fi
}
