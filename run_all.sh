#!/usr/bin/env bash
# Install what is missing, then run every missing experiment of both papers and write the report.
#   bash run_all.sh [OPTIONS]   the options of `python -m emnav_suite all`; --help lists them
#   bash run_all.sh --test      the tests
set -euo pipefail
trap "exit 130" INT # bash would go on after a child that handles Ctrl-C itself

exit_with_error() {
  echo "run_all.sh: $1" >&2
  exit 2
}

is_checkout() {
  [ -f "$1/run_all.sh" ] && [ -f "$1/requirements.txt" ]
}

root=$(dirname "$0")
is_checkout "$root" || root=${SLURM_SUBMIT_DIR:-$PWD} # sbatch runs a copy of this file
is_checkout "$root" || exit_with_error "no emnav checkout in $root or beside $0; run or submit this from the checkout"
root=$(CDPATH="" cd "$root" && pwd)
test_package=""
[[ " $* " != *" --test "* ]] || test_package=pytest

# Whether a Python has every package of requirements.txt, at its minimum version or later.
has_packages() {
  "$1" - "$root/requirements.txt" $test_package 2>/dev/null <<'PYTHON'
import importlib, re, sys
from pathlib import Path

def parse_version(version):
    return [int(number) for number in re.findall(r"\d+", version)[:3]]

requirements = re.findall(r"^(\w+)>=([\d.]+)", Path(sys.argv[1]).read_text(), re.M)
requirements += [(name, "0") for name in sys.argv[2:]]
for name, minimum in requirements:
    if parse_version(importlib.import_module(name).__version__) < parse_version(minimum):
        sys.exit(1)
PYTHON
}

python=python3
if ! "$python" -c "import sys; sys.exit(sys.version_info < (3, 12))"; then
  exit_with_error "python3 must be version 3.12 or newer"
fi
if ! has_packages "$python"; then
  python="$root/.venv/bin/python"
  if ! has_packages "$python"; then
    # A stale .venv is kept, since its Python may be missing only on this node, or until a module is loaded.
    if [ -e "$root/.venv" ] && ! "$python" -c "" 2>/dev/null; then
      exit_with_error "the Python of $root/.venv no longer runs; delete that directory, and run this again"
    fi
    echo "python3 lacks a package of requirements.txt, or has too old a one. Installing them in $root/.venv" >&2
    python3 -m venv "$root/.venv"
    if [ "$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null; then
      # The default Linux build of torch brings gigabytes of CUDA libraries.
      "$python" -m pip install -q --no-deps --retries 0 torch >&2 \
        --index-url "${TORCH_INDEX:-https://download.pytorch.org/whl/cpu}" || echo "Taking torch's default build." >&2
    fi
    "$python" -m pip install -q -r "$root/requirements.txt" $test_package >&2
  fi
fi

if [ -n "$test_package" ]; then
  cd "$root"
  exec "$python" -m pytest -q
fi
defaults=(--out "$root/results") # the caller's options come later, and win
if [ -d "$root/data/connectivity" ] || [[ " $* " == *" --download "* ]]; then
  defaults+=(--data "$root/data")
fi
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" PYTHONSAFEPATH=1
exec "$python" -m emnav_suite all "${defaults[@]}" "$@"
