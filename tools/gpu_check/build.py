"""Builds Tenon and its CUDA driver from the bundle, with only g++, nvcc and this Python's torch."""

import concurrent.futures
import hashlib
import json
import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

from tools.gpu_check.toolkit import Toolkit

ROOT = Path(__file__).resolve().parents[2]
BUNDLED = ROOT / "bundled"
PACKAGE = BUNDLED / "site/torch_tenon"
BUILT = ROOT / "built"
DRIVER = PACKAGE / "drivers/libtenon_cuda.so"
CONFORMANCE = BUILT / "tenon-conformance"

_CXX = os.environ.get("CXX", "g++")
# What //sdk:driver gives its dependents.
_SDK_FLAGS = ["-Isdk/include", "-DTENON_ABI_MINOR=TENON_ABI_LATEST_MINOR"]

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
        _run([*command, "-I.", *_SDK_FLAGS, *listing, "-c", source, "-o", str(partial)])
        partial.rename(output)
    return str(output)


def _build(output: Path, sources: Sources, link: list[str], nvcc: list[str] | None = None) -> None:
    cxx = [_CXX, "-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"]
    cxx += shlex.split(os.environ.get("CXXFLAGS", ""))
    commands = [
        [*(nvcc if nvcc and source.endswith(".cu") else cxx), *flags]
        for source, flags in sources.items()
    ]
    for folder in (BUILT, output.parent):
        folder.mkdir(exist_ok=True)
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(_compile, sources, commands))
    _run([_CXX, *objects, *link, "-ldl", "-pthread", "-o", str(output)])


def _as_in_bazel(target: str, *flags: str) -> Sources:
    """The bundle holds Bazel's commands for the target. Their paths are of no use here."""
    sources = {}
    for action in json.loads((BUNDLED / f"{target}.json").read_text())["actions"]:
        arguments = action["arguments"]
        own = [each for each in arguments if re.match("-D[A-Z]|-fopenmp", each)]
        sources[arguments[arguments.index("-c") + 1]] = [*own, *flags]
    return sources


def build_driver(toolkit: Toolkit) -> None:
    folder = ROOT / "drivers/cuda"
    files = [*folder.rglob("*.cc"), *folder.rglob("*.cu"), *ROOT.glob("drivers/common/*.cc")]
    on_nccl = {file.name for file in folder.glob("collectives/*.cc")} - {"no_nccl.cc"}
    unwanted = {"no_cudnn.cc" if toolkit.has_cudnn else "cudnn.cc"}
    unwanted |= {"no_nccl.cc"} if toolkit.has_nccl else on_nccl
    includes = [f"-isystem{each}" for each in [*toolkit.includes, BUNDLED / "include"]]
    sources = {
        str(file.relative_to(ROOT)): includes if file.suffix == ".cc" else []
        for file in files
        if file.name not in unwanted
    }
    link = ["-shared", "-Wl,--no-undefined,--version-script=drivers/cuda/exports.lds"]
    _build(DRIVER, sources, link + toolkit.linkopts, [toolkit.nvcc, *toolkit.nvcc_flags])


def build_conformance() -> None:
    _build(CONFORMANCE, _as_in_bazel("tenon-conformance"), ["-static-libstdc++"])


def build_plugin() -> None:
    """With the sim driver, which some tests compare with."""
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
    sources = _as_in_bazel("_C.so", *flags)
    sources["profiler/kineto.cc"].append(f"-isystem{torch.__path__[0]}/include/kineto")
    _build(PACKAGE / "_C.so", sources, link)
    _build(PACKAGE / "drivers/libtenon_sim.so", _as_in_bazel("libtenon_sim.so"), ["-shared"])
    with (PACKAGE / "_build.py").open("a") as file:
        print(f"TORCH_VERSION = {str(torch.__version__)!r}", file=file)
