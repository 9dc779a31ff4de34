"""The one table of patches, joined from the rows of each subject."""

from ._cuda_scripts import _rows as cuda_scripts
from ._hugging_face import _rows as hugging_face
from ._torch import _rows as torch

TABLE = (*torch.ROWS, *hugging_face.ROWS, *cuda_scripts.ROWS)
