# shellcheck shell=bash
# Sourced by the end-to-end tests: a scratch folder, and checks on a command's status and output.
set -euo pipefail

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
out=$scratch/stdout
err=$scratch/stderr

fail() {
    echo "FAILED: $*" >&2
    # A sanitizer says the most at the top of its report.
    grep -Ehs -m 1 -A 40 '(WARNING|ERROR): [A-Za-z]+Sanitizer' "$err" >&2 || true
    tail -n 40 "$out" "$err" >&2 || true
    exit 1
}

skip() {
    if [ "${GDA_TEST_STRICT:-}" = 1 ]; then
        echo "failed, as GDA_TEST_STRICT allows no skips: $*"
        exit 1
    fi
    echo "skipped: $*"
    exit 77
}

# expect STATUS COMMAND...: runs the command, with its output in $out and $err.
expect() {
    local want=$1 got=0
    shift
    "$@" >"$out" 2>"$err" || got=$?
    [ "$got" = "$want" ] || fail "$* exited $got, not $want"
}

# has FILE REGEX, lacks FILE REGEX
has() { grep -Eq -- "$2" "$1" || fail "$(basename "$1") lacks /$2/"; }
lacks() { ! grep -Eq -- "$2" "$1" || fail "$(basename "$1") has /$2/"; }
