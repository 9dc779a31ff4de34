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
  bazel build --skip_incompatible_explicit_targets //tests/cuda/deviceless:dnn_planner
  CUDA_TEST_BUILD=$(cd "$root/bazel-bin" && pwd -P)
  export CUDA_TEST_BUILD
}

# make_gpu_bundle [PYTHON] [ARCHIVE.tar.gz]: packs all that tools/gpu_check/on_gpu.py needs on a machine
# with no Bazel and no network: the wheel for that interpreter, unpacked, and the means to build again.
make_gpu_bundle() (
  archive=$root/dist/tenon-gpu.tar.gz interpreter=$python_env/bin/python
  [[ $# -le 2 ]] || die "usage: ./dev gpu-bundle [PYTHON] [ARCHIVE.tar.gz]"
  for argument; do
    case $argument in
      *.tar.gz | *.tgz) archive=$(realpath -m "$argument") ;;
      *) interpreter=$(type -P "$argument") || die "there is no interpreter $argument" ;;
    esac
  done
  has_cuda_toolkit || exit 1
  stage=$(mktemp -d)
  trap 'rm -rf "$stage"' EXIT
  extra=$stage/tenon-gpu/bundled
  mkdir -p "$extra"/{site,lib,include/portable/source} "${archive%/*}"
  # With the checkout's own libraries, it finds most of its work in the action cache.
  [[ $interpreter != "$python_env/bin/python" ]] || export TENON_BUILD_PREFIX=$python_env
  wheel=$("$interpreter" -B "$root/bazel/wheel/tenon_backend.py" "$stage") || exit 1
  cd "$root" || exit 1
  "$python_env/bin/python" -m zipfile --extract "$wheel" "$extra/site"
  chmod +x "$extra"/site/torch_tenon/sdk/bin/*
  files | xargs -d '\n' cp --parents -t "$stage/tenon-gpu"
  cp -rL "$python_env"/lib/python3.??/site-packages/expecttest "$extra/site"
  opencl=$(environment opencl) || exit 1
  cp -L "$opencl/lib/libOpenCL.so.1" "$extra/lib"
  quietly "gathering the sources" bazel build //portable/source:embed @cudnn_frontend
  cp -L bazel-bin/portable/source/sources.inc "$extra/include/portable/source"
  cp -rL "$(bazel info output_base 2>/dev/null)/external/cudnn_frontend/include" "$extra"
  for target in //python:_C.so //drivers/cuda:libtenon_cuda.so //sdk/conformance:tenon-conformance; do
    bazel aquery --noimplicit_deps --noinclude_artifacts --output=jsonproto --noshow_progress \
      --ui_event_filters=-info "mnemonic(CppCompile, deps($target))" >"$extra/${target#*:}.json"
  done
  tar -czf "$archive" -C "$stage" --mode=u+w --exclude=__pycache__ tenon-gpu
  echo "$archive"
)
