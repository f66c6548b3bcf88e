#!/usr/bin/env bash
# Installs the committed project from a wheel and from git, and trains with each outside the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
. ci/python.sh dev
root=$PWD scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export MS_OPTIM_CACHE=$scratch/cache
git clone --quiet "$root" source

# An empty environment shows a requirement that is not declared.
"$PYTHON" -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
"$PYTHON" -m venv empty
empty/bin/python -m pip install --quiet dist/*.whl
empty/bin/ms-optim doctor
for command in run schedule kge bench; do empty/bin/ms-optim "$command" --help >/dev/null; done
sed -n '/^```python$/,/^```$/{/^```/!p}' source/README.md >readme.py
empty/bin/python readme.py | grep "AdamW after 80 updates"

"$PYTHON" -m pip install --quiet --no-deps --target installed "git+file://$root"
PYTHONPATH=$scratch/installed "$PYTHON" - <<'PYTHON'
import importlib.resources, os, runpy, sys
import ms_optim

assert ms_optim.__file__.startswith(os.getcwd()), ms_optim.__file__
assert (importlib.resources.files("ms_optim") / "py.typed").is_file()
sys.argv = ["digits.py", "--mode", "graph"]
runpy.run_path("source/examples/digits.py", run_name="__main__")
PYTHON
