# shellcheck shell=bash
# Sourced by ./dev: the frameworks that tests/frameworks trains with, and the tools that build a
# vendor's wheel. Each has a folder of its own, which only its jobs get on their path, so that no
# other test can come to depend on it.

# DS_BUILD_OPS=0 leaves DeepSpeed's operators unbuilt, as its own wheel does. The folder's name is
# how `datasets` tells an installed module from a user's.
install_framework() {
  DS_BUILD_OPS=0 quietly "installing $1 in $2" "${python_env:?}/bin/python" -m pip install \
    --no-deps --no-build-isolation --target "$2/site-packages" -r "${root:?}/bazel/env/$1.txt"
}

# Sets DEEPSPEED_PACKAGES and its like.
use_frameworks() {
  local name prefix
  for name in deepspeed lightning torchtitan vendor; do
    prefix=$(prefix_of "$name")
    once "$prefix" install_framework "$name" "$prefix" || exit 1
    export "${name^^}_PACKAGES=$prefix/site-packages"
  done
}
