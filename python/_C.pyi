from typing import Any

device: Any
distributed: Any
ops: Any
