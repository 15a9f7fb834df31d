#!/usr/bin/env bash
# A failure or a skip of one command in the list must not be lost among the others.
here=$(dirname "$0")
# shellcheck source=tests/support/lib.sh
. "$here/../support/lib.sh"

list() {
    printf '%s\n' "${@:2}" >"$scratch/list"
    expect "$1" "$here/each" "$scratch/list"
}

list 0 '# exit 1' '' true
list 1 '# nothing'
list 77 'exit 77' true
list 1 'false | cat' 'exit 77' 'echo still "run"'
has "$out" '^still run'
has "$out" '3 commands: 1 failed, 1 skipped'
