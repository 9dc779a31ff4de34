"""Importing this package registers the `tenon` device with PyTorch."""

from torch_tenon import _loader
from torch_tenon._version import __version__
from torch_tenon_vendor import _started_as_command

__all__ = ["__version__"]

# `python -m torch_tenon` imports this package first, and its doctor has to run when loading fails.
if not _started_as_command(__name__):
    _loader.load()
