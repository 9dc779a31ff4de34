"""What Tenon changes in other packages and in the process, where torch has no extension point.

`status()` lists the patches. `revert()` takes off all that can safely come off, and `apply()` puts
them back.
"""

import os

from ._registry import REGISTRY as _REGISTRY
from ._registry import PatchStatus
from ._table import TABLE

__all__ = ["PatchStatus", "apply", "disabled", "revert", "status"]

_REGISTRY.load(TABLE, os.environ.get("TENON_DISABLE_PATCHES", ""))

apply = _REGISTRY.apply
disabled = _REGISTRY.disabled
revert = _REGISTRY.revert
status = _REGISTRY.status
