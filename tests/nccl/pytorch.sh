#!/usr/bin/env bash
# Runs one of the PyTorch tests on a GPU.
# usage: pytorch.sh GDACTL calls|faults|gpt2
# shellcheck source=../support/lib.sh
source "$(dirname "$0")/../support/lib.sh"
here=$(dirname "$0") root=$(dirname "$0")/../..

has_module() { python3 -c "import importlib.util as u, sys; sys.exit(not u.find_spec('$1'))"; }

[ -e /dev/nvidiactl ] || skip "there is no NVIDIA GPU"
has_module torch || skip "PyTorch is not installed"
export GDA_TIMEOUT=60s NCCL_SOCKET_IFNAME=lo
# After a failure PyTorch would wait a minute for a dump of its own.
export TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=250
# Each run has an MPS daemon of its own, since a killed rank may leave one unusable.
on_gdactl=("$root/tests/support/with-mps" "$1" nccl -- python3)
torchrun=("${on_gdactl[@]}" -m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0
    --local-addr 127.0.0.1 --nproc-per-node)

# The example passes its own checks, and PyTorch's other calls give the right values.
calls() {
    for TORCH_NCCL_USE_COMM_NONBLOCKING in 0 1; do
        expandable=$([ $TORCH_NCCL_USE_COMM_NONBLOCKING = 1 ] && echo True || echo False)
        export TORCH_NCCL_USE_COMM_NONBLOCKING PYTORCH_CUDA_ALLOC_CONF=expandable_segments:$expandable
        expect 0 "${torchrun[@]}" 2 "$root/contrib/nccl/ddp.py"
        has "$out" 'rank 0: loss'
        has "$out" 'rank 1: loss'
        expect 0 "${torchrun[@]}" 2 "$here/torch_calls.py"
        has "$err" 'Ran [1-9][0-9]* tests'
    done
}

# A rank dies in a step that ends with a checkpoint. Fewer ranks then go on from the one before.
gpt2() {
    has_module transformers || skip "transformers is not installed"
    train=("$root/contrib/nccl/gpt2.py" "$scratch/saved" "$root"/docs/*.md)
    expect 1 "${torchrun[@]}" 3 "${train[@]}" --die-at 20
    has "$out" '^step 19 loss'
    lacks "$out" '^step 20 '
    [ "$(cd "$scratch/saved" && echo step-*)" = step-10 ] || fail "step 10 is not the last checkpoint"
    mv "$out" "$scratch/first"
    expect 0 "${torchrun[@]}" 2 "${train[@]}"
    awk '$1 != "step" { next }
        FILENAME ~ /first$/ { first[$2] = $4; next }
        $2 in first { repeated++; wrong += !($4 > 0.99 * first[$2] && $4 < 1.01 * first[$2]) }
        { last = $4 }
        END {
            printf "loss %s at step 1, %s at 19, %s at the end; %d of %d repeated steps differ\n",
                first[1], first[19], last, wrong, repeated
            exit !(repeated == 9 && !wrong && last < first[19])
        }' "$scratch/first" "$out" || fail "the second run did not go on from the checkpoint"
}

case $2 in
calls) calls ;;
faults) "${on_gdactl[@]}" "$here/torch_faults.py" "${@:3}" ;;
gpt2) gpt2 ;;
*) fail "there is no test $2" ;;
esac
