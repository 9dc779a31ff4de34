"""The table's rows for the helpers of PyTorch's distributed tests."""

from ._change import Change

CHANGES: tuple[Change, ...] = ()
