#!/usr/bin/env bash
# Builds the native caller, and fails unless it gives what Python gives.
#
#   check.sh [PYTHON]
#
# The `python` on the PATH has ss_keras and makes the exports. The caller runs them on PYTHON's
# TensorFlow, which by default is the same one.
set -euo pipefail

here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export TF_CPP_MIN_LOG_LEVEL=3 CUDA_VISIBLE_DEVICES=

"${1:-python}" -c 'from importlib.metadata import version
print("Runtime: TensorFlow", version("tensorflow"), "with text ops", version("tensorflow-text"))'
"$here/build.sh" "$work/translate" "${1:-python}"
if ldd "$work/translate" | grep -E '^\s*libpython'; then
  echo "The caller loads Python." >&2
  exit 1
fi
python "$here/compare.py" "$work/translate" "$work"
