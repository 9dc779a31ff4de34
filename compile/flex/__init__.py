"""`flex_attention`, by tiles of scores. docs/flex-attention.md has the design."""

from ._dispatch import register
from ._operators import rewrite

__all__ = ["register", "rewrite"]
