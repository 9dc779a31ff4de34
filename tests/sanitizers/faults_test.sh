#!/usr/bin/env bash
# usage: faults_test.sh PROGRAM FAULT REPORT
# A sanitizer that is missing, or that only warns, would let every other test pass.
set -euo pipefail
"$1" none || {
  echo "The sanitizer cannot run here. TSan needs 'setarch -R' to be allowed or vm.mmap_rnd_bits" \
    "to be at most 28, and LeakSanitizer needs ptrace." >&2
  exit 1
}
if output=$("$1" "$2" 2>&1) || [[ $output != *"$3"* ]]; then
  echo "The fault '$2' did not end the program with '$3'. It printed: $output" >&2
  exit 1
fi
