from typing import Any

compile: Any
device: Any
distributed: Any
ops: Any
register_profiler: Any
rpc: Any
