#!/usr/bin/env bash
# With the archive and a C compiler alone, the template builds and conforms.
set -euo pipefail

tar -xzf "$1" -C "$TEST_TMPDIR"
cd "$TEST_TMPDIR/tenon-sdk"
[[ -z $(find . -type l) ]]
cc -shared -fPIC -Iinclude -o mychip.so template/mychip.c
env -i TMPDIR="$TEST_TMPDIR" bin/tenon-conformance --only 'copy.*' mychip.so | grep '^3 passed, 0 failed'
