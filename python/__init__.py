"""Importing this package registers the `tenon` device with PyTorch."""

from torch_tenon import _loader

__all__ = ["__version__"]
__version__ = "0.1.0"

# `python -m torch_tenon` imports this package first, and its doctor has to run when loading fails.
if not _loader.started_as_command():
    _loader.load()
