#!/usr/bin/env bash
# Runs the tests. Set PYTHON to use an interpreter that already has the requirements.
set -euo pipefail
cd "$(dirname "$0")/.."

device=cpu
case "${1:-}" in
  cpu | gpu) device=$1 && shift ;;
  "" | -*) ;;
  *) echo "usage: ci/test.sh [cpu|gpu] [--full] [--slow] [pytest's options]" >&2 && exit 2 ;;
esac
. ci/python.sh test

workers=()
if "$PYTHON" -c 'import xdist' 2>/dev/null; then workers=(-n 2 --dist loadfile); fi
MS_OPTIM_TEST_DEVICE=${device^^} "$PYTHON" -m pytest -q "${workers[@]}" "$@"
ci/kge_test.sh graph "$device"
