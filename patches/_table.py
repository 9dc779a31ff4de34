"""The one table of patches, joined from the rows of each subject."""

from . import _process
from ._cuda_scripts import _rows as cuda_scripts
from ._deepspeed import _rows as deepspeed
from ._hugging_face import _rows as hugging_face
from ._lightning import _rows as lightning
from ._registry import REGISTRY
from ._torch import _flex_attention
from ._torch import _rows as torch
from ._torchtitan import _rows as torchtitan

# docs/patches.md has a table for each of these.
SECTIONS = {
    "process": (REGISTRY.import_hook_row, *_process.ROWS),
    "torch": (*torch.ROWS, *_flex_attention.ROWS),
    "hugging_face": hugging_face.ROWS,
    "deepspeed": deepspeed.ROWS,
    "lightning": lightning.ROWS,
    "torchtitan": torchtitan.ROWS,
    "cuda_scripts": cuda_scripts.ROWS,
}
TABLE = tuple(row for rows in SECTIONS.values() for row in rows)
