# shellcheck shell=bash
# Sourced by the install tests: uses an installed tree as its users would.
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source_dir=${here%/tests/install}
# shellcheck source=../support/lib.sh
source "$source_dir/tests/support/lib.sh"
cp -r "$here/app" "$scratch"
cd "$scratch"
unset LD_LIBRARY_PATH

# Sets $prefix and $lib, and $flags to what a program of gdactl-NAME is built with.
# use_prefix PREFIX NAME
use_prefix() {
    prefix=$1
    lib=$(dirname "$(find "$prefix" -name libgdactl-dataplane.so)")
    expect 0 env PKG_CONFIG_LIBDIR="$lib/pkgconfig" pkg-config --cflags --libs "gdactl-$2"
    read -ra flags <"$out"
}

run_main_job() {
    expect 0 ldd "$prefix/bin/gdactl"
    has "$out" "libgdactl-dataplane.so.0 => $prefix/"
    expect 0 "$prefix/bin/gdactl" bench reduce_scatter -b 1K -e 1M -f 32
    has "$out" '^ +1048576 +131072 +float'
    has "$out" '^# Out of bounds values : 0 OK'
}

run_as_two_ranks() {
    local job=(env GDA_SIZE=2 "GDA_ADDRESS=@$scratch/socket" GDA_TIMEOUT=60s)
    "${job[@]}" GDA_RANK=1 "$1" >second &
    expect 0 "${job[@]}" GDA_RANK=0 "$1"
    wait $! || fail "rank 1 of $1 failed: $(cat second)"
    has "$out" '^rank 0 has 10$'
    has second '^rank 1 has 12$'
}

build_c_programs() {
    use_prefix "$prefix" dataplane
    expect 0 cc -pthread app/threads.c "${flags[@]}" -o threads
    expect 0 ./threads
    use_prefix "$prefix" ctrl
    expect 0 cc app/job.c "${flags[@]}" -o job
    run_as_two_ranks ./job

    rm -rf app/build
    expect 0 cmake -S app -B app/build -DCMAKE_PREFIX_PATH="$prefix"
    expect 0 cmake --build app/build
    run_as_two_ranks app/build/job
}
