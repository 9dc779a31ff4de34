from typing import Any

device: Any
ops: Any
