"""Importing this package registers the `tenon` device with PyTorch."""

from torch_tenon import _loader
from torch_tenon._version import __version__

__all__ = ["__version__"]

# `python -m torch_tenon` imports this package first, and its doctor has to run when loading fails.
if not _loader.started_as_command():
    _loader.load()
