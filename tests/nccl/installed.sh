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
# names.txt has NCCL 2.32.7's exports. All but one have a profiling form too.
{ sed '/Internal$/!{p;s/^/p/}' "$here/names.txt" && echo gda_nccl_comm; } | sort >wanted
expect 0 diff wanted exported
rccl=${library%/*}/librccl.so.1
nm -DP --defined-only "$rccl" | cut -d ' ' -f 1 | sort >exported-rccl
expect 1 grep -vxFf exported-rccl wanted
has exported-rccl '^pncclAllToAllv$'
grep -oE '\bnccl[A-Za-z]+\(' $header | tr -d '(' | sort -u >declared
has declared ncclAllReduce
expect 1 grep -vxFf exported declared

# Preloading takes no name that a program's own library may have, and joining takes few.
expect 0 ldd "$library" "$rccl"
expect 1 grep -Ev ':$|vdso|ld-linux|lib(c|m|dl|rt|pthread|gdactl-dataplane)\.so' <<<"$(cat "$out")"
if [ "$(grep -c '^GDA_CAN_CARRY_.*=1$' "$1/CMakeCache.txt")" = 3 ]; then
    expect 0 ldd "${library%/*/*}/libgdactl-ctrl.so"
    lacks "$out" 'lib(ssl|crypto|expat|yaml)'
else
    echo "skipped in part: this build has no archives of OpenSSL, expat and libyaml"
fi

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

gdactl=$PWD/prefix/bin/gdactl
expect 0 "$gdactl" nccl -- sh -c './like-pytorch'
has "$out" 'rank 1 has 42'
expect 7 "$gdactl" nccl -- sh -c 'exit 7'
expect 1 "$gdactl" nccl -- ./absent
has "$err" "cannot run './absent'"
expect 2 "$gdactl" nccl --
expect 0 "$gdactl" nccl --rccl -- ./like-pytorch
expect 0 "$gdactl" nccl --rccl
has "$out" '/gdactl-nccl/librccl.so.1$'

# A GPU that gdactl cannot use is an error, and so is its memory in a communicator on the host's.
rm -f "${library%/*/*}"/libgdactl-hip.so # which would take the stand-in's GPU for a real one
expect 0 cc -shared -fPIC "$here/fake_hip.c" -o libamdhip64.so.6
on_amd=(env CUDA_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES=-1 "LD_PRELOAD=$PWD/libamdhip64.so.6:$rccl")
expect 1 "${on_amd[@]}" GDA_MEMORY= ./program
has "$err" 'ncclCommInitRank: HIP finds a GPU, but gdactl has no usable GPU'
expect 1 "${on_amd[@]}" ./program
has "$err" "ncclAllReduce: .* is HIP's GPU memory"

export LD_PRELOAD=$library
expect 0 env NCCL_DEBUG=INFO GDA_PATH=tcp ./like-pytorch
has "$err" 'rank 1 of 2 runs on gdactl .* tcp'
has "$err" 'rank 0 of 2 leaves after 2 collectives and 8 bytes'
expect 1 ./program die
has "$err" 'error 6: ncclAllReduce: .*rank 1'
expect 1 env NCCL_SOCKET_IFNAME==l NCCL_DEBUG=WARN ./program
has "$err" "WARN ncclGetUniqueId: NCCL_SOCKET_IFNAME is '=l', which fits no interface"

# A user's file counts, the log goes where it says, and each process warns once.
printf '%s\n' NCCL_DEBUG=INFO "NCCL_DEBUG_FILE=$PWD/log.%p" NCCL_P2P_DISABLE=1 NCCL_ALGO=Ring >.nccl.conf
expect 0 env HOME="$PWD" NCCL_IB_DISABLE=1 ./program
lacks "$err" .
expect 0 cat log.[0-9]*
has "$out" 'rank 0 of 2 runs on gdactl .* tcp'
[ "$(grep -c 'WARN NCCL_ALGO is set, but has no effect' "$out")" = 2 ] || fail "not one warning each"

expect 0 env NCCL_COMM_ID="@gdactl-test-$$" ./program
has "$out" 'rank 1 has 42'
expect 1 env NCCL_COMM_ID=nonsense ./program
has "$err" 'NCCL_COMM_ID=nonsense: '
