#!/usr/bin/env bash
# The installed library takes another's place when it is asked for, and only then.
# usage: installed.sh BUILD
# shellcheck source=../support/lib.sh
source "$(dirname "$0")/../support/lib.sh"
here=$(cd "$(dirname "$0")" && pwd)
cd "$scratch"
export GDA_MEMORY=host GDA_TIMEOUT=60s NCCL_SOCKET_IFNAME=lo
unset NCCL_DEBUG GDA_INTERFACE

expect 0 cmake --install "$1" --prefix installed
mv installed prefix
expect 0 find "$PWD/prefix" -name 'libnccl*' -o -name nccl.h
expect 1 grep -v /gdactl-nccl/ <<<"$(cat "$out")"
library=$(find "$PWD/prefix" -name libnccl.so.2)
header=prefix/include/gdactl-nccl/nccl.h
expect 0 c++ -x c++ -std=c++17 -Wall -Wextra -Wpedantic -Werror -fsyntax-only $header

nm -DP --defined-only "$library" | cut -d ' ' -f 1 | sort >exported
expect 1 grep -Ev '^(nccl[A-Z][A-Za-z0-9]+|gda_nccl_comm)$' exported
grep -oE '\bnccl[A-Za-z]+\(' $header | tr -d '(' | sort -u >declared
has declared ncclAllReduce
expect 1 grep -vxFf exported declared

# The program is linked to a stand-in for NVIDIA's library, whose calls all fail.
mkdir theirs
sed 's/.*/long &(void) { return 3; }/; /LastError/s/3/(long)"theirs"/' declared >theirs.c
expect 0 cc -shared -fPIC -Wl,-soname,libnccl.so.2 theirs.c -o theirs/libnccl.so.2
build=(cc -std=c11 -D_GNU_SOURCE -Wall -Wextra -Wpedantic -Werror -I"${header%/*}" "$here/program.c"
    theirs/libnccl.so.2 "-Wl,-rpath,$PWD/theirs")
expect 0 "${build[@]}" -Wl,--enable-new-dtags -o program
# PyTorch's libraries have the old kind of path, which comes before LD_LIBRARY_PATH.
expect 0 "${build[@]}" -Wl,--disable-new-dtags -o like-pytorch

expect 1 env LD_LIBRARY_PATH="${library%/*/*}" ./program
has "$err" 'error 3: theirs'
expect 0 env LD_LIBRARY_PATH="${library%/*}" ./program
has "$out" 'rank 0 has 42'
has "$out" 'rank 1 has 42'
lacks "$err" .

export LD_PRELOAD=$library
expect 0 env NCCL_DEBUG=INFO GDA_PATH=tcp ./like-pytorch
has "$err" 'rank 1 of 2 runs on gdactl .* tcp'
has "$err" 'rank 0 of 2 leaves after 2 collectives and 8 bytes'
expect 1 ./program die
has "$err" 'error 6: ncclAllReduce: .*rank 1'
expect 1 env NCCL_SOCKET_IFNAME==l NCCL_DEBUG=WARN ./program
has "$err" "WARN ncclGetUniqueId: NCCL_SOCKET_IFNAME is '=l', which fits no interface"
