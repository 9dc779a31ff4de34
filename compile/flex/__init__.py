"""`flex_attention`, by tiles of scores. docs/flex-attention.md has the design.

It is imported with the plugin, so it imports torch's compiler only inside its functions.
"""

from ._dispatch import register
from ._operators import rewrite

__all__ = ["register", "rewrite"]
