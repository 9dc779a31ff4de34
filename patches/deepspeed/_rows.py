"""The table's rows for DeepSpeed."""

from .._patch import Patch

ROWS: tuple[Patch, ...] = ()
