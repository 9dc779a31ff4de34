"""Builds a binary of the bundle again, with only g++ and the sources that the bundle holds.

The driver needs a CUDA toolkit too, and the plugin this Python's torch.
"""

import argparse
import concurrent.futures
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from tools.gpu_check import toolkit
from tools.gpu_check.layout import BUNDLED, CONFORMANCE, DRIVER, PLUGIN, ROOT

BUILT = ROOT / "built"

_CXX = os.environ.get("CXX", "g++")

Sources = dict[str, list[str]]  # Each file's own flags.


class BuildError(Exception):
    pass


def _run(command: list[str]) -> None:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode != 0:
        raise BuildError(f"{shlex.join(command)}\n{done.stdout}{done.stderr}")


def _is_fresh(output: Path) -> bool:
    listing = output.with_suffix(".d")
    if not (output.exists() and listing.exists()):
        return False
    names = listing.read_text().replace("\\\n", " ").partition(":")[2]
    inputs = [ROOT / name for name in shlex.split(names)]
    return all(each.exists() and each.stat().st_mtime <= output.stat().st_mtime for each in inputs)


def _compile(source: str, command: list[str]) -> str:
    digest = hashlib.sha256(repr([source, command]).encode()).hexdigest()[:12]
    output = BUILT / f"{Path(source).stem}-{digest}.o"
    if not _is_fresh(output):
        partial = output.with_suffix(".part")
        listing = ["-MMD", "-MF", str(output.with_suffix(".d"))]
        _run([*command, "-I.", "-Isdk/include", *listing, "-c", source, "-o", str(partial)])
        partial.rename(output)
    return str(output)


def _build(output: Path, sources: Sources, link: list[str]) -> None:
    cxx = [_CXX, "-std=c++20", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"]
    cxx.append(f"-I{BUNDLED / 'include'}")
    chosen = shlex.split(os.environ.get("CXXFLAGS", ""))
    commands = [[*cxx, *flags, *chosen] for flags in sources.values()]
    BUILT.mkdir(exist_ok=True)
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(_compile, sources, commands))
    partial = BUILT / output.name
    # cuDNN's frontend has functions that nothing calls, and that name cuDNN's own.
    _run([_CXX, *objects, *link, "-Wl,--gc-sections", "-ldl", "-pthread", "-o", str(partial)])
    partial.replace(output)


def _as_in_bazel(target: Path, *flags: str) -> Sources:
    """The bundle holds Bazel's commands for the target. Their paths are of no use here."""
    sources = {}
    for action in json.loads((BUNDLED / f"{target.name}.json").read_text())["actions"]:
        arguments = action["arguments"]
        own = [
            each for each in arguments if re.match(r"-D[A-Z]|-fopenmp|-f\w+-sections|-O\d", each)
        ]
        sources[arguments[arguments.index("-c") + 1]] = [*own, *flags]
    return sources


def build_driver() -> None:
    found = toolkit.find()
    sources = _as_in_bazel(DRIVER, *(f"-isystem{each}" for each in found.includes))
    link = ["-shared", "-Wl,--no-undefined,--version-script=drivers/cuda/exports.lds"]
    _build(DRIVER, sources, link + found.linkopts)


def build_conformance() -> None:
    _build(CONFORMANCE, _as_in_bazel(CONFORMANCE), ["-static-libstdc++"])


def build_plugin() -> None:
    import torch
    from torch.utils import cpp_extension

    folders = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    flags = [f"-isystem{folder}" for folder in folders]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}")
    library = Path(cpp_extension.library_paths()[0])
    link = ["-shared"]
    for folder in (library, (library / "libtorch_cpu.so").resolve().parent):
        link += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    link += ["-ltorch_python", "-ltorch", "-ltorch_cpu", "-lc10", "-lgomp"]
    sources = _as_in_bazel(PLUGIN, *flags)
    sources["profiler/kineto.cc"].append(f"-isystem{torch.__path__[0]}/include/kineto")
    _build(PLUGIN, sources, link)
    PLUGIN.with_name("_build.py").write_text(f"TORCH_VERSION = {str(torch.__version__)!r}\n")


BUILDS = {"driver": build_driver, "conformance": build_conformance, "plugin": build_plugin}

if __name__ == "__main__":
    _parser = argparse.ArgumentParser(description=__doc__)
    _parser.add_argument("binary", choices=BUILDS)
    try:
        BUILDS[_parser.parse_args().binary]()
    except (BuildError, toolkit.NoToolkitError) as error:
        sys.exit(str(error))
