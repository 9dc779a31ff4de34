# shellcheck shell=bash
# Sourced by ./dev: the CUDA driver, which is built only where it is asked for.

# Succeeds if there is a toolkit, and otherwise says why not.
has_cuda_toolkit() {
  "${python_env:?}/bin/python" -B "${root:?}/tools/gpu_check/toolkit.py" >/dev/null
}

# Prints the target of the folder that goes on PYTHONPATH.
site_target() {
  if [[ ${TENON_DRIVER:-} == cuda ]] && has_cuda_toolkit; then
    echo cuda_site
  else
    echo site
  fi
}

# Builds what the Python tests in tests/cuda need, and tells them where it is.
use_cuda_tests() {
  has_cuda_toolkit || return 0
  bazel build //python:cuda_site //tests/cuda/emulated:libtenon_cuda.so
  CUDA_TEST_BUILD=$(cd "$root/bazel-bin" && pwd -P)
  export CUDA_TEST_BUILD
}

# Packs all that tools/gpu_check/on_gpu.py needs on a machine with no Bazel and no network.
make_gpu_bundle() (
  archive=$(realpath -m "$1")
  cd "$root" || exit 1
  stage=$(mktemp -d)
  trap 'rm -rf "$stage"' EXIT
  extra=$stage/tenon-gpu/bundled
  mkdir -p "$extra/site" "${archive%/*}"
  files | xargs -d '\n' cp --parents -t "$stage/tenon-gpu"
  quietly "assembling the package" bazel build //python:sources @cudnn_frontend
  drop_stale_links sources
  cp -rL bazel-bin/python/sources/torch_tenon "$python_env"/lib/python3.??/site-packages/expecttest \
    "$extra/site"
  cp -rL "$(bazel info output_base 2>/dev/null)/external/cudnn_frontend/include" "$extra"
  for target in //python:_C.so //drivers/sim:libtenon_sim.so //sdk/conformance:tenon-conformance; do
    bazel aquery --noimplicit_deps --noinclude_artifacts --output=jsonproto --noshow_progress \
      --ui_event_filters=-info "mnemonic(CppCompile, deps($target))" >"$extra/${target#*:}.json"
  done
  tar -czf "$archive" -C "$stage" --mode=u+w --exclude=__pycache__ tenon-gpu
  echo "$archive"
)
