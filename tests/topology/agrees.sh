#!/usr/bin/env bash
# On the NIC model, the path that the doctor foretells is the one that a job takes.
# usage: agrees.sh GDACTL
# shellcheck source=tests/support/lib.sh
. "$(dirname "$0")/../support/lib.sh"
gdactl=$1

# The doctor asks libibverbs only about the live machine, so the model's NICs go into /sys.
classes=$HWLOC_FSROOT/sys/class
unset HWLOC_FSROOT
on_model() {
    # shellcheck disable=SC2016 # for the inner shell
    unshare --map-root-user --mount sh -c 'mount --bind "$0" /sys/class && exec "$@"' "$classes" "$@"
}
on_model true || skip "cannot make a mount namespace"

both_say() {
    on_model env "NIC_MODEL_$2" "$gdactl" doctor >"$out" || [ $? = 1 ]
    has "$out" "and $1 between hosts"
    expect 0 on_model env "NIC_MODEL_$2" "$gdactl" bench put -e 8 -n 1 --memory host --team-size 1
    has "$out" "^# Path: $1,"
}

both_say direct LINK=ib
both_say verbs ATOMICS=0
both_say tcp PORT=down
both_say tcp NICS=0
