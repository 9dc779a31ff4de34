#!/usr/bin/env bash
# usage: example_test.sh PROGRAM DRIVER...
# The C++ example has no Python in it, learns, and has the CPU's losses on each driver.
set -euo pipefail
export OMP_NUM_THREADS=1
program=$1
shift

fail() {
  echo "$*" >&2
  exit 1
}

libraries=$(ldd "$program")
[[ $libraries == *libtorch_tenon.so* ]] || fail "no Tenon in: $libraries"
! grep -E '^\s*lib(torch_)?python' <<<"$libraries" || fail "it links Python"

want=$("$program" cpu)
for driver in "$@"; do
  got=$("$program" "$driver")
  [[ $got == *"on tenon:0" ]] || fail "$driver: not on the device: $got"
  paste <(echo "$want") <(echo "$got") | awk '
    /^step/ { steps++; if (!($8 ~ /^[0-9.]+$/ && ($4 - $8) ^ 2 < 1e-6)) wrong = 1; last = $8 }
    END { exit wrong || steps != 9 || last > 0.1 }' || fail "$driver gave: $got; the CPU: $want"
done

! message=$("$program" ./absent.so 2>&1) || fail "it ran with no driver"
[[ $message == *"not available"*absent.so* ]] || fail "unclear: $message"

got=$(TENON_VISIBLE_DEVICES=1 "$program" "$driver")
[[ $got == *"on tenon:0" ]] || fail "not on the one visible device: $got"
! message=$(TENON_VISIBLE_DEVICES='' "$program" "$driver" 2>&1) || fail "it ran on a hidden device"
[[ $message == *"TENON_VISIBLE_DEVICES='' hides"* ]] || fail "unclear: $message"
