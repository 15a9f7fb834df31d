#!/usr/bin/env bash
# Each public header compiles alone and without a warning, as strict C11 and C++17.
# usage: headers.sh BUILD
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"

expect 0 cmake --install "$1" --prefix prefix
compilers=("cc -x c -std=c11" "c++ -x c++ -std=c++17")
if command -v clang-22 >/dev/null; then
    compilers+=("clang-22 -x c -std=c11" "clang++-22 -x c++ -std=c++17")
fi
for header in agent agent_trigger ctrl dataplane device experts norm; do
    echo "#include <gdactl/$header.h>" >program
    for compiler in "${compilers[@]}"; do
        # shellcheck disable=SC2086
        expect 0 $compiler -Wall -Wextra -Wpedantic -Wshadow -Werror -Iprefix/include -c program -o out.o
    done
done
