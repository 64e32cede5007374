#!/usr/bin/env bash
# Run `gpu-etl selftest --full` on a machine that has CuPy and no network, from what `make gpu-wheels` has downloaded.
# The arguments go to the selftest. The packages go to a temporary folder, and the machine's own are left as they are.
set -euo pipefail

python=${PYTHON:-python3}
checkout=$(cd "$(dirname "$0")/../.." && pwd)
wheels=${WHEELS:-$checkout/wheels}
if [ ! -d "$wheels/pinned" ]; then
  echo "There are no wheels in $wheels. Run \`make gpu-wheels\` on a machine with a network, and copy them here." >&2
  exit 1
fi

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
export PYTHONPATH=$checkout:$site

install() {
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir --upgrade --target "$site" "$@"
}

install "$wheels"/pinned/*.whl

installed=$("$python" -m pip list --format freeze --disable-pip-version-check | tr '.-' '__')
missing=()
for wheel in "$wheels"/common/*.whl; do
  name=$(basename "$wheel" | cut -d- -f1)
  if [ -f "$wheel" ] && ! grep -qi "^$name==" <<<"$installed"; then
    missing+=("$wheel")
  fi
done
if [ ${#missing[@]} -gt 0 ]; then
  install "${missing[@]}"
fi

# numba-cuda and RAPIDS hook into imports with .pth files, which Python reads only in a site folder.
echo 'import os, site; site.addsitedir(os.path.dirname(__file__))' >"$site/sitecustomize.py"

# UNDER may name a command to run it under, such as compute-sanitizer with its options.
${UNDER:-} "$python" -m gpu_etl selftest --full "$@"
