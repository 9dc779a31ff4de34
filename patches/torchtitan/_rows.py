"""The table's rows for torchtitan."""

from .._patch import Patch

ROWS: tuple[Patch, ...] = ()
