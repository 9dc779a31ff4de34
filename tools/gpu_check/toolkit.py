"""Finds the CUDA toolkit and NVIDIA's libraries, for Bazel and for the build without it.

Run as a script, it prints what it found as JSON, or fails and says why.
"""

import dataclasses
import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

NONE_FOUND = (
    "there is no CUDA toolkit: no nvcc with the CUDA runtime and cuBLASLt beside it. Install one, "
    "and set CUDA_HOME to its folder"
)


@dataclasses.dataclass
class Toolkit:
    nvcc: str
    includes: list[str]
    linkopts: list[str]
    has_cudnn: bool
    has_nccl: bool
    major: int


def _first(folders: list[Path], pattern: str) -> Path | None:
    return next((path for folder in folders for path in sorted(folder.glob(pattern))), None)


def find() -> Toolkit | None:
    """CUDA_HOME, where it is set, is the only place where nvcc is looked for."""
    chosen = os.environ.get("CUDA_HOME")
    search = f"{chosen}/bin" if chosen else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin"
    nvcc = shutil.which("nvcc", path=search)
    if nvcc is None:
        return None
    home = Path(chosen) if chosen else Path(nvcc).resolve().parents[1]
    own = [home, *home.glob("targets/*")]
    # A CUDA build of torch brings its cuDNN and NCCL, and those are the ones that get loaded.
    wheels = sorted(Path(sysconfig.get_path("purelib"), "nvidia").glob("*"))
    system = sysconfig.get_config_var("MULTIARCH") or ""

    def locate(roots: list[Path], header: str, library: str) -> tuple[Path, Path] | None:
        for root in [*roots, Path("/usr")]:
            head = _first([root / "include", root / "include" / system], header)
            body = _first([root / "lib64", root / "lib", root / "lib" / system], library)
            if head and body:
                return head.parent, body
        return None

    runtime = locate(own, "cuda_runtime_api.h", "libcudart_static.a")
    blas = locate(own + wheels, "cublasLt.h", "libcublasLt.so.[0-9][0-9]")
    cudnn = locate(wheels + own, "cudnn_graph.h", "libcudnn.so.9")
    nccl = locate(wheels + own, "nccl.h", "libnccl.so.2")
    if runtime is None or blas is None:
        return None
    found = [each for each in (runtime, blas, cudnn, nccl) if each]
    includes = [str(folder) for folder, _ in found if folder != Path("/usr/include")]
    # The others are loaded by name when they are first needed.
    linkopts = [str(runtime[1])]
    linkopts += dict.fromkeys(f"-Wl,-rpath,{library.parent}" for _, library in found[1:])
    return Toolkit(
        nvcc=nvcc,
        includes=list(dict.fromkeys(includes)),
        linkopts=[*linkopts, "-ldl", "-lrt", "-pthread"],
        has_cudnn=cudnn is not None,
        has_nccl=nccl is not None,
        major=int(blas[1].suffix[1:]),
    )


if __name__ == "__main__":
    toolkit = find()
    if toolkit is None:
        sys.exit(NONE_FOUND)
    json.dump(dataclasses.asdict(toolkit), sys.stdout)
