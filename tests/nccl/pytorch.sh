#!/usr/bin/env bash
# The PyTorch example passes its own checks, and PyTorch's other calls give the right values.
# usage: pytorch.sh LIBRARY
# shellcheck source=../support/lib.sh
source "$(dirname "$0")/../support/lib.sh"
here=$(dirname "$0")

[ -e /dev/nvidiactl ] || skip "there is no NVIDIA GPU"
python3 -c 'import torch' 2>/dev/null || skip "PyTorch is not installed"
export GDA_TIMEOUT=60s NCCL_SOCKET_IFNAME=lo
run=(env LD_PRELOAD="$1" python3 -m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d
    --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1)

for TORCH_NCCL_USE_COMM_NONBLOCKING in 0 1; do
    expandable=$([ $TORCH_NCCL_USE_COMM_NONBLOCKING = 1 ] && echo True || echo False)
    export TORCH_NCCL_USE_COMM_NONBLOCKING PYTORCH_CUDA_ALLOC_CONF=expandable_segments:$expandable
    expect 0 "${run[@]}" "$here/../../contrib/nccl/ddp.py"
    has "$out" 'rank 0: loss'
    has "$out" 'rank 1: loss'
    expect 0 "${run[@]}" "$here/torch_calls.py"
    has "$err" 'Ran [1-9][0-9]* tests'
done
