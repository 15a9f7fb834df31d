#!/usr/bin/env bash
# Usage: caught.sh SYMPTOM COMMAND...   Passes if the command fails, and with that symptom.
symptom=$1
shift
if output=$("$@" 2>&1); then
    echo "the mutation went unnoticed"
    exit 1
fi
grep -E -m1 "$symptom" <<<"$output" || { echo "$output" && exit 1; }
