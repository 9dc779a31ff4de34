"""Every change that Tenon makes to another package, and the means to take it back."""

import os

from torch_tenon import __version__

from ._registry import PatchStatus, Registry
from ._table import TABLE

__all__ = ["PatchStatus", "apply", "disabled", "revert", "status"]

_registry = Registry(TABLE, __version__, os.environ.get("TENON_DISABLE_PATCHES", ""))

apply = _registry.apply
disabled = _registry.disabled
revert = _registry.revert
status = _registry.status
