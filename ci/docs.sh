#!/usr/bin/env bash
# Builds the manual into site/, and fails on any warning. `ci/docs.sh serve` shows it in a browser.
set -euo pipefail
cd "$(dirname "$0")/.."
. ci/python.sh docs
NO_MKDOCS_2_WARNING=1 "$PYTHON" -m mkdocs "${@:-build}"
