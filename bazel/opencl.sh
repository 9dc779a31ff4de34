# shellcheck shell=bash
# Sourced by ./dev: what the OpenCL driver needs at run time, installed only where it is used.

# The environment's lib folder has its own libstdc++ and libgomp, which torch must not find.
link_opencl_libraries() {
  mkdir "$1/exposed" && ln -s ../lib/libOpenCL.so.1 ../lib/libclblast.so.1 "$1/exposed"
}

# Gives child processes the loader, CLBlast and, unless OCL_ICD_VENDORS names other runtimes, PoCL.
use_opencl() {
  local prefix
  prefix=$(environment opencl) || exit 1
  once "$prefix/exposed" link_opencl_libraries "$prefix" || exit 1
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$prefix/exposed
  export OCL_ICD_VENDORS=${OCL_ICD_VENDORS:-$prefix/etc/OpenCL/vendors}
  export POCL_CACHE_DIR=${POCL_CACHE_DIR:-${cache:?}/pocl}
}

# For a user's own program, which would rather have the machine's runtimes than PoCL.
use_opencl_if_chosen() {
  [[ ${TENON_DRIVER:-} == opencl ]] || return 0
  if compgen -G '/etc/OpenCL/vendors/*.icd' >/dev/null; then
    : "${OCL_ICD_VENDORS:=/etc/OpenCL/vendors}"
  fi
  use_opencl
}
