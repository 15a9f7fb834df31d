#!/usr/bin/env bash
# The tarball and the .deb work wherever they are unpacked, and hold what users need.
# usage: package.sh BUILD
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"
build=$1

check_files() {
    local schema
    for schema in "$source_dir"/schemas/*; do
        expect 0 cmp "$schema" "$prefix/share/gdactl/schemas/${schema##*/}"
    done
    expect 1 grep -rlIF -e "$source_dir/" -e "$build/" "$lib" "$prefix/include"
    expect 0 readelf -d "$prefix/bin/gdactl" "$lib"/*.so
    has "$out" 'SONAME.*libgdactl-dataplane\.so\.0\]'
    has "$out" 'SONAME.*libgdactl-ctrl\.so\.0\]'
    lacks "$out" "PATH.*($source_dir|$build)"

    # shellcheck disable=SC2016
    expect 0 env PATH="$prefix/bin:$PATH" bash -c 'source "$0" && complete -p gdactl' \
        "$prefix/share/bash-completion/completions/gdactl"
}

check_man_pages() {
    local man=(env MANWIDTH=110 man --warnings -M "$prefix/share/man")
    expect 0 "${man[@]}" gdactl
    has "$out" '-b, --minbytes SIZE'
    has "$out" 'gdactl topology show'
    lacks "$err" warning
    expect 0 "${man[@]}" gda_put
    has "$out" 'gda_status gda_put\(gda_group'
    lacks "$err" warning
}

# The dataplane is small, stands on libc alone, and keeps to its own names.
check_libraries() {
    local dataplane=$lib/libgdactl-dataplane.so cuda=$lib/libgdactl-cuda.so
    expect 0 readelf -d "$dataplane"
    grep NEEDED "$out" >needed
    expect 1 grep -Ev '\[(lib(c|m|dl|rt|pthread)\.so|ld-linux)' needed
    nm -DP --defined-only "$lib"/libgdactl-*.so | grep -v ':$' >symbols
    has symbols '^gda_comm_create@'
    expect 1 grep -Ev '^(gda_|GDACTL_[0-9A-Z._]+ A)' symbols
    (($(stat -Lc %s "$dataplane") < 2000000)) || fail "the dataplane is 2 MB or more"

    [ -e "$build/lib/libgdactl-cuda.so" ] || return 0
    local architectures
    architectures=$(sed -n 's/^CMAKE_CUDA_ARCHITECTURES:[A-Z]*=//p' "$build/CMakeCache.txt" |
        tr ';' '\n' | wc -l)
    (($(stat -c %s "$cuda") < 15000000 * architectures)) ||
        fail "$cuda is 15 MB or more for each of $architectures architectures"
    # It is found beside the library, whether or not it then finds a GPU.
    "$prefix/bin/gdactl" bench put --memory gpu -e 8 -n 1 >"$out" 2>&1 || has "$out" 'no usable GPU'
    lacks "$out" 'cuda: (not built|/)'
}

expect 0 cpack --config "$build/CPackConfig.cmake" -B packages
mkdir tarball
expect 0 tar -xf packages/gdactl-*.tar.gz -C tarball --strip-components=1
use_prefix "$scratch/tarball" ctrl
check_files
check_libraries
run_main_job
build_c_programs
if man -w man >/dev/null 2>&1; then check_man_pages; else left_out="man is not installed"; fi

[ -e /etc/debian_version ] || skip "the rest passed, but a .deb needs Debian or Ubuntu"
expect 0 dpkg-deb --field packages/gdactl_*.deb Depends
has "$out" 'libhwloc'
lacks "$out" 'cuda|nvidia|gdactl'
expect 0 dpkg-deb --extract packages/gdactl_*.deb deb
use_prefix "$scratch/deb/usr" ctrl
check_files
run_main_job
build_c_programs
[ -z "${left_out:-}" ] || skip "the rest passed, but $left_out"
