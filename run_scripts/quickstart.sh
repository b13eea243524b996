#!/usr/bin/env bash
# Installs mxzoo into a virtual environment, then trains and evaluates Wide&Deep on generated data.
# Arguments go to `mxzoo train`. PYTHON=... picks the interpreter.
set -euo pipefail
# shellcheck source=run_scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

# shellcheck disable=SC2119
set_up
data=$ROOT/data/synthetic
run=$ROOT/runs/quickstart${VENV##*/.venv}

if [[ ! -f $data/manifest.json ]]; then
    "$VENV/bin/mxzoo" prepare synthetic --out "$data"
fi
"$VENV/bin/mxzoo" train wide_deep --preset small --data "$data" --out "$run" "$@"

cat <<END

That data is generated, so its AUC says nothing about real clicks. The run is in $run.
Next, with your own data:
  source $(printf %q "$VENV/bin/activate")
  mxzoo prepare criteo train.txt --out data/criteo
  mxzoo train wide_deep --data data/criteo --out runs/criteo
END
