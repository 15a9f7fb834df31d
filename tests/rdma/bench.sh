#!/usr/bin/env bash
# Reduce-scatter through the CLI on the NIC model, and what the CLI says where direct cannot be had.
# shellcheck source=tests/support/lib.sh
. "$(dirname "$0")/../support/lib.sh"
gdactl=$1

bench() {
    "$gdactl" bench reduce_scatter --memory host --ranks 3 -b 12 -e 3M -f 64 -n 2 "$@" >"$out" 2>"$err"
}

takes() {
    local path=$1
    shift
    bench "$@" || fail "bench $*"
    grep -q "^# Path: .*$path" "$out" || fail "bench $* did not take $path"
    grep -q "Out of bounds values : 0 OK" "$out" || fail "bench $* gave wrong sums"
}

for nics in mlx5_0 mlx5_0,mlx5_1; do
    for channels in 1 32; do
        takes direct --path direct --nics "$nics" --channels "$channels"
    done
done
takes direct --team-size 2 --doorbell engine
takes verbs --path verbs --nics mlx5_0,mlx5_1 --channels 3

export NIC_MODEL_MLX5=no
takes verbs --team-size 2
grep -q "direct.*is not an mlx5" "$out" || fail "auto did not say why it passed over direct"
status=0
bench --path direct || status=$?
if ((status != 1)) || ! grep -q "direct: rank 0: mlx5_.* is not an mlx5" "$err"; then
    fail "--path direct gave status $status"
fi
