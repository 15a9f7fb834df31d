#!/usr/bin/env bash
# Schedule.cmake names only what exists. Without a GPU, nothing else would notice a renamed case.
# usage: schedule.sh UNMATCHED_PATTERNS CASE...
# shellcheck source=support/lib.sh
source "$(dirname "$0")/support/lib.sh"

[ -z "$1" ] || fail "in tests/Schedule.cmake, no test matches $1"
expect 0 grep -rohE --include='*.c' 'TEST\(\w+\)' "$(dirname "$0")"
for name in "${@:2}"; do
    grep -qxF "TEST($name)" "$out" || fail "tests/Schedule.cmake names $name, which is no case"
done
