#!/usr/bin/env bash
# With each interpreter given, installs a wheel, an sdist and a git URL outside the checkout, and
# runs a model.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH PYO3_PYTHON VIRTUAL_ENV
export CARGO_TARGET_DIR=$root/target/installs

cd "$root"
.venv/bin/maturin build --locked --release --out "$work"
.venv/bin/maturin sdist --out "$work"
cd "$work"
if "$1" -m zipfile -l ./*.whl | grep -E '\.(so|dll|dylib)' | grep -v npuasync/_core; then
    echo "the wheel holds other libraries than its core" >&2
    exit 1
fi
for python in "$@"; do
    for source in ./*.whl ./*.tar.gz "git+file://$root"; do
        "$python" -m venv --clear env
        env/bin/pip install --quiet --disable-pip-version-check --no-cache-dir "$source"
        env/bin/npuasync run --device cpu "$root/tests/fixtures/version1.npuasync"
        echo "ok: $source on $(env/bin/python --version)"
    done
done
