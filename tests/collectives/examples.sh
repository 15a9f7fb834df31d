#!/usr/bin/env bash
# Runs the programs of contrib/examples and benchmarks.
# usage: examples.sh BIN_FOLDER host|mpi|gpu
# shellcheck source=tests/support/lib.sh
. "$(dirname "$0")/../support/lib.sh"
bin=$(realpath "$1")
export XDG_RUNTIME_DIR=$scratch

# job RANKS SETTINGS EXAMPLE [ARGUMENTS]
job() {
    printf 'ranks: %s\ndataplane: {%s, timeout: 60s}\ncommand: ["%s"%s]\n' "$1" "$2" \
        "$bin/example-$3" "${4:+, $4}" >"$scratch/job.yaml"
    expect 0 "$bin/gdactl" run "$scratch/job.yaml"
    echo "$3, $2:" && cat "$out"
}

# one_sided MEMORY PING_PONG
one_sided() {
    for path in mapped tcp; do
        job 2 "memory: $1, path: $path" "$2"
        has "$out" 'rank 0 received 2000,'
        has "$out" 'rank 1 received 1999,'
        job 2 "memory: $1, path: $path" cache-pages
        has "$out" '256 pages arrived, with 0 wrong words'
    done
}

case $2 in
host)
    one_sided host ping-pong
    ;;
mpi)
    [ -x "$bin/example-with-mpi" ] || skip "MPI was not found at build time"
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    mpirun --version 2>&1 | grep -q 'Open MPI' || skip "needs Open MPI's mpirun"
    mpirun=(mpirun --oversubscribe --mca btl "self,vader" --mca oob_tcp_if_include lo
        --mca mpi_yield_when_idle 1)
    expect 0 "${mpirun[@]}" -n 3 "$bin/example-with-mpi"
    [ "$(grep -c 'of 3 has 0 wrong sums' "$out")" = 3 ] || fail "not every rank has the sums"
    expect 0 "${mpirun[@]}" -n 2 "$bin/versus-mpi" 8
    has "$out" '^reduce_scatter +8 '
    ;;
gpu)
    [ -x "$bin/example-ping-pong-cuda" ] || skip "built without CUDA"
    "$bin/gdactl" bench put --memory gpu --ranks 2 -e 8 -n 1 >"$out" 2>"$err" ||
        skip "$(head -n 1 "$err")"
    ! grep -q 'share one GPU as threads' "$out" || skip "processes share a GPU only under MPS"
    expect 0 "$bin/nccl-sweep" 3 1,32,4096
    has "$out" '^sends_to_all +32 '
    one_sided gpu ping-pong-cuda
    ;;
esac
