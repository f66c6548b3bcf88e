# Sourced from the project's root with the extras to install, as in `. ci/python.sh demo`.
# Leaves PYTHON naming an interpreter that has them. One that is already set is used as it is.
if [ -z "${PYTHON:-}" ]; then
  PYTHON=$PWD/.venv/bin/python
  if [ ! -x "$PYTHON" ]; then
    for candidate in python3 python3.12 python3.11 python3.10 ""; do
      [ -n "$candidate" ] || { echo "ms_optim needs Python 3.10 to 3.12" >&2; exit 1; }
      "$candidate" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' \
        2>/dev/null && break
    done
    "$candidate" -m venv .venv
  fi
  if ! cmp -s pyproject.toml ".venv/installed-$1"; then
    echo "Installing ms_optim[$1] into .venv (MindSpore is an 800 MB download)"
    "$PYTHON" -m pip install --quiet --editable ".[$1]"
    cp pyproject.toml ".venv/installed-$1"
  fi
fi
export PYTHON PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
