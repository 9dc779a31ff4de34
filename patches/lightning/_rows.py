"""The table's rows for Lightning."""

from .._patch import Patch

ROWS: tuple[Patch, ...] = ()
