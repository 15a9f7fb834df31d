#!/usr/bin/env bash
# A CUDA program builds against the installed files alone, for each supported architecture.
# usage: cuda.sh BUILD NVCC
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"

expect 0 cmake --install "$1" --prefix "$scratch/prefix"
use_prefix "$scratch/prefix" ctrl
expect 0 "$2" -std=c++17 -Werror=all-warnings -gencode=arch=compute_80,code=sm_80 \
    -gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_100,code=sm_100 \
    app/kernel.cu "${flags[@]}" -o kernel
if ./kernel >"$out" 2>"$err"; then
    has "$out" '^got 42$'
else
    has "$out" '^no usable GPU'
    skip "the program was built, but there is $(cat "$out")"
fi
