"""The `torch.backends` entry point, which every `import torch` runs.

It is outside the package because importing that registers the device, and a registered device
changes programs that never use it.
"""

import importlib
import os
import sys


def load_if_asked() -> None:
    # If the package is there already, it is what is importing torch, and it loads itself.
    if os.environ.get("TENON_DRIVER") and "torch_tenon" not in sys.modules:
        importlib.import_module("torch_tenon")
