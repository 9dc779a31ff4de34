"""Finds the headers and the static runtime that the CUDA driver is built from.

Run as a script, it prints what it found as JSON, or fails and says why.
"""

import dataclasses
import json
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

OLDEST = 12080  # The first runtime that has cudaLibraryLoadData.
_CURE = "Install one, and set CUDA_HOME to its folder"


class NoToolkitError(Exception):
    pass


@dataclasses.dataclass
class Toolkit:
    home: str
    includes: list[str]
    linkopts: list[str]
    has_cudnn: bool
    has_nccl: bool
    major: int


def _first(roots: list[Path], folders: list[str], name: str) -> Path | None:
    system = sysconfig.get_config_var("MULTIARCH") or ""
    paths = (
        root / folder / part / name for root in roots for folder in folders for part in ("", system)
    )
    return next((path for path in paths if path.is_file()), None)


def _in(home: Path) -> Toolkit:
    own = [home, *sorted(home.glob("targets/*"))]
    wheels = sorted(Path(sysconfig.get_path("purelib"), "nvidia").glob("*"))
    header = _first(own, ["include"], "cuda_runtime_api.h")
    runtime = _first(own, ["lib64", "lib"], "libcudart_static.a")
    if header is None or runtime is None:
        raise NoToolkitError(f"there is no CUDA toolkit in {home}. {_CURE}")
    stated = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", header.read_text(errors="replace"))
    version = int(stated[1]) if stated else 0
    if version < OLDEST:
        raise NoToolkitError(
            f"the CUDA toolkit in {home} is {version // 1000}.{version % 1000 // 10}, and 12.8 or "
            f"newer is needed. {_CURE}"
        )
    found = {
        name: _first([*own, *wheels, Path("/usr")], ["include"], name)
        for name in ("cublasLt.h", "nvrtc.h", "cudnn_graph.h", "nccl.h")
    }
    lacking = [name for name in ("cublasLt.h", "nvrtc.h") if found[name] is None]
    lacking += ["crt/host_defines.h"] * (not (header.parent / "crt/host_defines.h").is_file())
    if lacking:
        raise NoToolkitError(
            f"the CUDA toolkit in {home} lacks {' and '.join(lacking)}. Install the whole toolkit"
        )
    folders = [str(each.parent) for each in (header, *found.values()) if each]
    return Toolkit(
        home=str(home),
        includes=[folder for folder in dict.fromkeys(folders) if folder != "/usr/include"],
        # The driver finds all the other libraries when it runs.
        linkopts=[str(runtime), "-ldl", "-lrt", "-pthread"],
        has_cudnn=found["cudnn_graph.h"] is not None,
        has_nccl=found["nccl.h"] is not None,
        major=version // 1000,
    )


def find() -> Toolkit:
    """CUDA_HOME, where it is set, is the only place where the toolkit is looked for."""
    if chosen := os.environ.get("CUDA_HOME"):
        return _in(Path(chosen).absolute())
    homes = [Path("/usr/local/cuda")]
    if nvcc := shutil.which("nvcc"):
        homes.insert(0, Path(nvcc).resolve().parents[1])
    refusals = []
    for home in homes:
        try:
            return _in(home)
        except NoToolkitError as refusal:
            refusals.append(refusal)
    raise refusals[0]


if __name__ == "__main__":
    try:
        json.dump(dataclasses.asdict(find()), sys.stdout)
    except NoToolkitError as error:
        sys.exit(str(error))
