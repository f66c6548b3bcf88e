#!/usr/bin/env bash
# Builds the manual into site/, and fails on any warning. `ci/docs.sh serve` shows it in a browser.
set -euo pipefail
cd "$(dirname "$0")/.."
. ci/python.sh docs
# mkdocstrings wraps long signatures with ruff, which it looks for on the PATH.
PATH=$(dirname "$PYTHON"):$PATH NO_MKDOCS_2_WARNING=1 "$PYTHON" -m mkdocs "${@:-build}"
