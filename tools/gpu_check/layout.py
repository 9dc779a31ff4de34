"""Where the check finds Tenon: in the bundle, or else wherever this Python would import it from."""

import importlib.util
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUNDLED = ROOT / "bundled"


def _package() -> Path:
    installed = None if BUNDLED.is_dir() else importlib.util.find_spec("torch_tenon")
    if installed and installed.origin:
        return Path(installed.origin).parent
    return BUNDLED / "site/torch_tenon"


PACKAGE = _package()
PLUGIN = PACKAGE / "_C.so"
DRIVER = PACKAGE / "drivers/libtenon_cuda.so"
OPENCL_DRIVER = PACKAGE / "drivers/libtenon_opencl.so"
CONFORMANCE = PACKAGE / "sdk/bin/tenon-conformance"
