#!/usr/bin/env bash
# usage: stage.sh PYTHON FOLDER [BAZEL_FLAG...]
# Builds against PYTHON's torch, and puts a wheel's files in FOLDER.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
# shellcheck source=bazel/setup.sh
source "$root/bazel/setup.sh"

# Prints the Bazel on PATH if it has the major version of .bazelversion, or else one of our own.
find_bazel() {
  local found version major prefix
  major=$(cut -d. -f1 "$root/.bazelversion")
  if found=$(type -P bazel bazelisk | head -n 1) || [[ -n $found ]]; then
    version=$(cd "$root" && "$found" --version 2>/dev/null | tail -n 1) || true
    if [[ $version == "bazel $major."* ]]; then
      realpath "$found"
      return
    fi
    echo "dev: $found is ${version:-not usable}, and Tenon needs Bazel $major: using another" >&2
  fi
  prefix=$(environment bazel) || exit 1
  echo "$prefix/bin/bazel"
}

check_machine
build_python=$1
build_prefix=${TENON_BUILD_PREFIX:-$(environment wheel)}
for file in lib/libdnnl.so.3 lib/libhwy.so.1 bin/patchelf share/doc/dnnl/LICENSE; do
  [[ -e $build_prefix/$file ]] || die "$build_prefix has no $file; see docs/installing.md"
done
headers_prefix=$build_prefix
[[ -e $build_prefix/include/CL/cl.h ]] || headers_prefix=$(environment headers)
program=$(find_bazel)
use_bazel_at "$program"
why=$("$build_python" -B "$root/tools/gpu_check/toolkit.py" 2>&1 >/dev/null) ||
  echo "The wheel will have no CUDA driver, since $why." >&2

# Bazel would not notice another torch behind the same interpreter, so each build has an output
# base of its own. The action cache makes it incremental all the same.
base=$(mktemp -d "$cache/wheel.XXXXXX")
trap 'chmod -R u+w "$base" && rm -rf "$base"' EXIT
# The JVM's optimizing compiler would cost more than it saves in one command.
bazel_command+=(--batch --output_base="$base" --host_jvm_args=-XX:TieredStopAtLevel=1)
bazel build --experimental_convenience_symlinks=ignore "${@:3}" //python:site //python:wheel_overlay
for tree in site wheel_overlay; do
  cp -RL --remove-destination "$base"/execroot/tenon/bazel-out/*-opt/bin/python/$tree/. "$2"
  chmod -R u+w "$2"
done
