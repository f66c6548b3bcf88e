#!/usr/bin/env bash
# Runs the tests. Set PYTHON to use an interpreter that already has the requirements.
set -euo pipefail
cd "$(dirname "$0")/.."

usage() {
  echo "usage: ci/test.sh [cpu|gpu|ascend] [MindSpore's version] [--sample] [--full] [--slow] [pytest's options]" >&2
  exit 2
}
device=CPU version=
while [ $# -gt 0 ]; do
  case $1 in
    cpu | gpu) device=${1^^} ;;
    ascend) device=Ascend ;;
    [0-9]*.[0-9]*) version=$1 ;;
    -*) break ;;
    *) usage ;;
  esac
  shift
done
. ci/python.sh test

# Packages in a folder of their own, so that one environment serves every version.
install_aside() {
  folder=$PWD/.venv/aside/$1 && shift
  if [ "$(cat "$folder/installed" 2>/dev/null)" != "$*" ]; then
    rm -rf "$folder"
    "$PYTHON" -m pip install --quiet --no-deps --no-compile --target "$folder" "$@" && echo "$*" >"$folder/installed"
  fi
}
if [ -n "$version" ]; then
  install_aside "mindspore-$version" "mindspore==$version"
  export PYTHONPATH=$PYTHONPATH:$folder
fi
if [ "$device" = GPU ] && ! command -v nvdisasm >/dev/null; then
  install_aside nvdisasm nvidia-cuda-nvdisasm==13.5.37 && PATH=$PATH:$folder/nvidia/cu13/bin
fi
if [ -z "${MS_OPTIM_TOOLKITS+set}" ]; then
  if install_aside toolkits $(grep -v '^#' ci/toolkits.txt); then
    export MS_OPTIM_TOOLKITS=$folder
  else
    echo "The toolkits could not be installed, so their tests are skipped" >&2
  fi
fi

options=(-q)
# The quick tests come last, so that the two workers end together.
if "$PYTHON" -c 'import xdist' 2>/dev/null; then options+=(-n 2 --dist loadfile --no-loadscope-reorder); fi
# A GPU's faults are printed below Python, where pytest would swallow them.
if [ "$device" = GPU ]; then options+=(-o testpaths=tests/st --capture=sys); fi
if [ "$device" = Ascend ]; then options+=(-o testpaths=tests/ascend); fi
MS_OPTIM_TEST_DEVICE=$device "$PYTHON" -m pytest "${options[@]}" "$@"
