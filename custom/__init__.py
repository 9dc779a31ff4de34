"""Code of the user's own on the device: portable kernels, and the handles that a library needs."""

from ._handles import Buffer, Queue, buffer_of, external_work, include_paths
from ._kernel import Kernel

__all__ = ["Buffer", "Kernel", "Queue", "buffer_of", "external_work", "include_paths"]
