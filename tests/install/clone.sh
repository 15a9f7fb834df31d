#!/usr/bin/env bash
# A new user, who is not root, clones the last commit, runs the demo and installs. The clone is
# then removed, and the installed tree moved.
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"

[ -e "$source_dir/.git" ] || skip "the sources are not a git checkout"
mkdir home
expect 0 git clone "file://$source_dir" home/gdactl
# Unoptimised, which takes a fraction of the time, and which no other test builds.
user=(env -u CMAKE_C_COMPILER_LAUNCHER HOME="$scratch/home" CMAKE_BUILD_TYPE=Debug)
if [ "$(id -u)" = 0 ]; then
    chmod 755 "$scratch"
    chown -R 65534:65534 home
    user=(setpriv --reuid=65534 --regid=65534 --clear-groups "${user[@]}")
fi
expect 0 "${user[@]}" home/gdactl/contrib/dev demo
has "$out" '^# Out of bounds values : 0 OK'
(($(wc -l <"$err") < 10)) || fail "the demo shows more than its build's progress"
has home/gdactl/build/dev/build.log 'Linking'
expect 0 "${user[@]}" cmake --install home/gdactl/build/dev --prefix "$scratch/home/first"
mv home/first moved
rm -rf home

use_prefix "$scratch/moved" ctrl
run_main_job
build_c_programs
