#!/usr/bin/env bash
# Runs the Triton calls and the fused example on a GPU, with the wheel of that environment.
# usage: gpu.sh ENVIRONMENT PATH
# shellcheck source=../support/lib.sh
source "$(dirname "$0")/../support/lib.sh"
here=$(dirname "$0") root=$(dirname "$0")/../..

[ -e /dev/nvidiactl ] || skip "there is no NVIDIA GPU"
python3 -c "import torch, triton" || skip "PyTorch or Triton is not installed"
PYTHONPATH=$(echo "$1"/lib/python*/site-packages)
export PYTHONPATH GDA_PATH=$2 GDA_TIMEOUT=60s
run=("$root/tests/support/with-mps" "$1/bin/gdactl" run -n 3 -- python3)

expect 0 "${run[@]}" "$here/ranks.py"
[ "$(grep -c 'OK$' "$out")" = 3 ] || fail "not every rank has ended"
expect 0 "${run[@]}" "$root/contrib/examples/triton_fused.py" 768,512,1536
has "$out" 'Gather .* is right'
has "$out" 'Scatter .* is right'
