#!/usr/bin/env bash
# Runs the tests. Set PYTHON to use an interpreter that already has the requirements.
set -euo pipefail
cd "$(dirname "$0")/.."

device=cpu
case "${1:-}" in
  cpu | gpu) device=$1 && shift ;;
  "" | -*) ;;
  *) echo "usage: ci/test.sh [cpu|gpu] [--sample] [--full] [--slow] [pytest's options]" >&2 && exit 2 ;;
esac
. ci/python.sh test

options=(-q)
# The quick tests come last, so that the two workers end together.
if "$PYTHON" -c 'import xdist' 2>/dev/null; then options+=(-n 2 --dist loadfile --no-loadscope-reorder); fi
# A GPU's faults are printed below Python, where pytest would swallow them.
if [ "$device" = gpu ]; then options+=(-o testpaths=tests/st --capture=sys); fi
MS_OPTIM_TEST_DEVICE=${device^^} "$PYTHON" -m pytest "${options[@]}" "$@"
