#!/usr/bin/env bash
# Parsing, help, exit codes, bash completion and the shell with piped input. Usage: frame.sh GDACTL
here=$(dirname "$0")
# shellcheck source=tests/support/lib.sh
. "$here/../support/lib.sh"
gdactl=$1
cp "$here/../topology/files/smi.txt" "$scratch/-a b#"
cd "$scratch"

expect 0 "$gdactl" --version
has "$out" '^gdactl [0-9]+\.[0-9]+'
expect 0 "$gdactl" --help
has "$out" 'topology diff +Compare'
expect 0 "$gdactl" help topology show
has "$out" '^ +-f, --file FILE'
has "$out" 'One of: table, tree'

reads() {
    expect 0 "$gdactl" topology show "$@"
    has "$out" '2 GPUs and 2 NICs'
}
reads -f '-a b#'
reads '-f-a b#'
reads --file '-a b#'
reads '--file=-a b#'
expect 0 "$gdactl" validate -- '-a b#'

refuses() {
    local cause=$1
    shift
    expect 2 "$gdactl" "$@"
    has "$err" "$cause"
    [ ! -s "$out" ] || fail "a usage error wrote to stdout"
}
refuses 'Usage:'
refuses 'topology show' topology
refuses "did you mean 'doctor'" docter
refuses "did you mean 'topology show'" topology shwo
refuses 'did you mean --format' doctor --fromat=json
refuses 'takes table or json' doctor --format xml
refuses 'needs a value' doctor --format
refuses 'takes no value' topology show --explain=yes
refuses 'needs A \[B\]' topology diff
refuses "unexpected 'c'" topology diff a b c
refuses '\\x1b\[2J\\xff' $'\e[2J\xff'

to_full_disk() { "$@" >/dev/full; }
expect 1 to_full_disk "$gdactl" topology show --format yaml
has "$err" 'cannot write the output'

# completes WANTED WORD...: the words are as bash splits them.
eval "$("$gdactl" completion bash)"
# shellcheck disable=SC2317 # called by the script that was just loaded
compopt() { COMPREPLY+=(FILES); }
completes() {
    local wanted=$1
    shift
    COMP_WORDS=(gdactl "$@")
    COMP_CWORD=$#
    _gdactl "$gdactl"
    [ "${COMPREPLY[*]}" = "$wanted" ] || fail "'$*' completes as '${COMPREPLY[*]}', not '$wanted'"
}
completes topology to
completes 'show diff' topology ''
completes '--file --format' topology show --f
completes 'table tree' topology show --format t
completes json doctor --format = j
completes FILES topology show -f ''
completes FILES topology diff --format json a ''
completes '' topology show --nics none-such
completes 'mapped,tcp' bench put --path mapped,t
completes lo run --interface = lo
completes bash completion ''
SLURM_JOB_NODELIST='g[09-11]' completes 'g09,g10 g09,g11' run --hosts g09,g1
completes FILES run --hosts me @ n1 : 8 ''
completes '' run --hosts n1 : ''
completes FILES run -n 2 -- ls --f

expect 2 "$gdactl" shell <<'END'
# a comment, and then a blank line

gdactl validate './-a b#'  # as pasted from the manual
validate -
validate $(touch ran)
validate "open
cd /
validate dev/null
exit
--version
END
has "$out" '^\./-a b#: valid'
has "$err" '<stdin>:1:1: the file is empty'
has "$err" 'no pipes'
has "$err" 'quote is not closed'
has "$err" '^dev/null:1:1'
lacks "$out" 'gdactl'
[ ! -e ran ] || fail "the shell ran a substitution"
expect 0 "$gdactl" shell < <(printf 'help\r\n--version')
has "$out" '^gdactl [0-9]'
