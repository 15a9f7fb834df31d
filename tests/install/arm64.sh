#!/usr/bin/env bash
# The dataplane cross-builds for arm64 with no other library, and reduces there under QEMU.
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"

compiler=aarch64-linux-gnu-gcc
type $compiler qemu-aarch64 >/dev/null 2>&1 || skip "arm64 needs gcc-aarch64-linux-gnu and qemu-user"
# With this build type only the reducers, which the compiler vectorises, are optimised.
expect 0 cmake -S "$source_dir" -B build -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=$compiler -DGDA_WERROR=ON -DGDA_TOOLS=OFF \
    -DCMAKE_BUILD_TYPE=None -DGDA_CUDA=OFF -DGDA_HIP=OFF
expect 0 cmake --build build --parallel "$(nproc)"
expect 0 cmake --install build --prefix "$scratch/prefix"
use_prefix "$scratch/prefix" dataplane
expect 0 $compiler -pthread app/threads.c "${flags[@]}" "-Wl,-rpath,$lib" -o threads
expect 0 qemu-aarch64 -L /usr/aarch64-linux-gnu ./threads
has "$out" '^300009 of 300009 are right$'
