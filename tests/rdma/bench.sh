#!/usr/bin/env bash
# Reduce-scatter through the CLI on the NIC model, and what the CLI says where direct cannot be had.
# shellcheck source=tests/support/lib.sh
. "$(dirname "$0")/../support/lib.sh"
gdactl=$1

bench() {
    expect "$1" "$gdactl" bench reduce_scatter --memory host --ranks 3 -b 48 -e 768K -f 128 -n 1 --blocks 2 "${@:2}"
}

takes() {
    bench 0 "${@:2}"
    has "$out" "^# Path: .*$1"
    has "$out" "Out of bounds values : 0 OK"
}

for nics in mlx5_0 mlx5_0,mlx5_1; do
    for channels in 1 32; do
        takes direct --path direct --nics "$nics" --channels "$channels"
    done
done
takes direct --team-size 2 --doorbell engine
takes verbs --path verbs --nics mlx5_0,mlx5_1 --channels 3
takes verbs --path verbs --nics mlx5_0,mlx5_1 --channels 1
has "$out" "Rank  0 .*, NICs mlx5_.:1$"

export NIC_MODEL_MLX5=no
takes verbs --team-size 2
has "$out" "direct.*is not an mlx5"
bench 1 --path direct
has "$err" "direct: rank 0: mlx5_.* is not an mlx5"
