#!/usr/bin/env bash
# Run `gpu-etl selftest --full` on a machine that has CuPy and no network, from what `make gpu-wheels` has downloaded.
# The arguments go to the selftest. The packages go to a temporary folder, and the machine's own are left as they are.
set -euo pipefail

python=${PYTHON:-python3}
checkout=$(cd "$(dirname "$0")/../.." && pwd)
wheels=${WHEELS:-$checkout/wheels}

fail() {
  echo "$1" >&2
  exit 1
}

[ -d "$wheels/pinned" ] || fail "There are no wheels in $wheels. Run \`make gpu-wheels\` where there is a network."

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
export PYTHONPATH=$checkout:$site

install() {
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir --upgrade --target "$site" "$@" ||
    fail "If the wheels are for another Python, set PYTHON here, or GPU_PYTHON for \`make gpu-wheels\`."
}

if [ -d "$wheels/common" ]; then
  install "$wheels"/common/*.whl
fi
install "$wheels"/pinned/*.whl

# numba-cuda and RAPIDS hook into imports with .pth files, which Python reads only in a site folder.
echo 'import os, site; site.addsitedir(os.path.dirname(__file__))' >"$site/sitecustomize.py"

"$python" -c 'import gpu_etl.cli.commands, gpu_etl.tools.selftest.run' ||
  fail "A package is missing here, or is too old. Copy $wheels/common to this machine too."

# UNDER may name a command to run it under, such as compute-sanitizer with its options.
${UNDER:-} "$python" -m gpu_etl selftest --full "$@"
