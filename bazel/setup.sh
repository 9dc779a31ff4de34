# shellcheck shell=bash
# Sourced by ./dev and the wheel's build: makes the environments and runs Bazel. Nothing here needs
# root or writes to the checkout, and clones share all of it.

cache=${TENON_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/tenon}
[[ $cache == /* ]] || cache=$PWD/$cache

die() {
  echo "dev: $*" >&2
  exit 1
}

# shellcheck source=bazel/progress.sh
source "${root:?}/bazel/progress.sh"

# once FOLDER COMMAND...: runs the command unless it has filled FOLDER before. The lock and the
# stamp make concurrent and interrupted runs safe.
once() {
  local folder=$1
  shift
  [[ ! -e $folder/.complete ]] || return 0
  mkdir -p "${folder%/*}" || die "cannot write to $cache; set TENON_CACHE_DIR to another folder"
  (
    flock 9
    [[ ! -e $folder/.complete ]] || exit 0
    rm -rf "$folder"
    "$@" && touch "$folder/.complete"
  ) 9>"$folder.lock"
}

create_environment() {
  local prefix=$1 list=$2 tool packages wheels
  tool=$(type -P micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}" | head -n 1) || true
  [[ -n $tool ]] ||
    die "install micromamba (or mamba or conda) and run this again: https://mamba.readthedocs.io"
  mapfile -t packages < <(grep -vE '^(#|pip:)' "$list")
  mapfile -t wheels < <(sed -n 's/^pip://p' "$list")
  quietly "installing ${packages[0]%%=*} and its companions in $prefix" \
    "$tool" create --yes --prefix "$prefix" --override-channels -c conda-forge "${packages[@]}"
  [[ ${#wheels[@]} == 0 ]] ||
    quietly "installing ${wheels[*]}" "$prefix/bin/python" -m pip install --no-deps "${wheels[@]}"
}

# Prints the prefix of the environment that bazel/env/NAME.txt lists. The name holds the list's
# checksum, so a changed list gets a new environment and older checkouts keep theirs.
prefix_of() {
  echo "$cache/env/$1-$(grep -v '^#' "${root:?}/bazel/env/$1.txt" | cksum | cut -d' ' -f1)"
}

# The same, and creates the environment if need be.
environment() {
  local prefix
  prefix=$(prefix_of "$1")
  once "$prefix" create_environment "$prefix" "$root/bazel/env/$1.txt" || exit 1
  echo "$prefix"
}

# Unpacks Debian's copies of rules_cc and Skylib, with package lists of its own so as not to need
# root. Where there are none to be had it leaves the folder empty, and Bazel downloads them.
fetch_debian_rules() {
  local folder=$1 package
  mkdir -p "$folder/apt/lists/partial"
  local apt=(apt-get -o "Dir::State::Lists=$folder/apt/lists" -o "Dir::Cache=$folder/apt")
  if (cd "$folder/apt" && { "${apt[@]}" update || true; } &&
    "${apt[@]}" download bazel-rules-cc bazel-skylib) >/dev/null 2>&1; then
    for package in "$folder"/apt/*.deb; do dpkg -x "$package" "$folder" || return 1; done
  fi
  rm -rf "$folder/apt"
  # With apt present, an empty result may be a passing fault, so the next run tries again.
  [[ -d $folder/usr ]] || ! type -P apt-get >/dev/null
}

check_machine() {
  [[ $(uname) == Linux ]] || die "Tenon builds on Linux only"
  type -P "${CC:-gcc}" >/dev/null || type -P clang >/dev/null ||
    die "install a C++20 compiler (g++ 12 or newer) and run this again"
}

# Makes `bazel` run the given program.
use_bazel_at() {
  local prefix=${1%/bin/*}
  bazel_command=("$1")
  # conda's `bazel` wrapper splits arguments at spaces, and its binary runs only from the install
  # base that it came with.
  if [[ -x $prefix/bin/bazel-real && -d $prefix/share/bazel/install ]]; then
    bazel_command=(env JAVA_HOME="$prefix/lib/jvm" "$prefix/bin/bazel-real"
      --install_base="$(echo "$prefix"/share/bazel/install/*/)")
    # conda's JDK is newer than Bazel. It warns of Bazel's native code and of sun.misc.Unsafe unless
    # they are allowed. It also warns of Bazel's -Xverify:none, which only a flags file precedes.
    bazel_command+=(--host_jvm_args=--enable-native-access=ALL-UNNAMED
      --host_jvm_args=-Dsun.misc.unsafe.memory.access=allow
      --host_jvm_args=-XX:Flags="$root/bazel/jvm_flags")
  fi
  bazel_command+=(--output_user_root="$cache/bazel")
  once "$cache/debian" fetch_debian_rules "$cache/debian" || true
}

# Sets python_env and makes `bazel` usable, against that environment's torch and libraries.
use_bazel() {
  local bazel_env
  check_machine
  bazel_env=$(environment bazel) || exit 1
  python_env=$(environment python) || exit 1
  build_python=$python_env/bin/python
  build_prefix=$python_env
  headers_prefix=$(environment headers) || exit 1
  use_bazel_at "$bazel_env/bin/bazel"
}

bazel() {
  local rules=$cache/debian/usr/share/bazel flags
  flags=(--disk_cache="$cache/actions" --repo_env=PYTHON_BIN_PATH="$build_python"
    --repo_env=TENON_BUILD_PREFIX="$build_prefix" --repo_env=TENON_HEADERS_PREFIX="$headers_prefix")
  if [[ -d $rules ]]; then
    flags+=(--override_repository=rules_cc="$rules/rules/cc"
      --override_repository=bazel_skylib="$rules/tools/skylib"
      --override_repository=rules_python="$root/bazel/no_python")
  fi
  case ${1:-help} in
    build | test | run) flags+=(--define=CLANG_TIDY="$(prefix_of lint)/bin/clang-tidy") ;;
    help | version | shutdown) flags=() ;;
  esac
  (
    cd "$root" || exit 1
    type -P "${CC:-gcc}" >/dev/null || export CC=clang
    exec "${bazel_command[@]}" "${1:-help}" "${flags[@]}" "${@:2}"
  )
}
