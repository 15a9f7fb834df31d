#!/usr/bin/env bash
# Runs the Triton calls and the fused example on a GPU, with the wheel of that environment.
# usage: gpu.sh ENVIRONMENT
# shellcheck source=../support/lib.sh
source "$(dirname "$0")/../support/lib.sh"
here=$(dirname "$0") root=$(dirname "$0")/../..

[ -e /dev/nvidiactl ] || skip "there is no NVIDIA GPU"
python3 -c "from importlib.util import find_spec as f; exit(not (f('torch') and f('triton')))" ||
    skip "PyTorch or Triton is not installed"
PYTHONPATH=$(echo "$1"/lib/python*/site-packages):$root/contrib/examples
export PYTHONPATH GDA_TIMEOUT=${GDA_TIMEOUT:-60s}

expect 0 "$root/tests/support/with-mps" "$1/bin/gdactl" run -n 3 -- python3 "$here/ranks.py"
for path in mapped copy tcp verbs direct; do
    [ "$(grep -c " $path is right$" "$out")" = 3 ] || fail "not every rank has passed on $path"
done
