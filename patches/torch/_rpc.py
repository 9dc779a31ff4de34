"""Keeps `init_rpc` working once a second backend is registered.

`register_backend` makes a new `BackendType`, but `torch.distributed.rpc` goes on using the old one,
whose members it then refuses.
"""

from enum import Enum
from typing import Any

from torch.distributed import rpc

from torch_tenon._name import DEVICE

from .._patch import Stock


def _current(backend: Any) -> Any:
    stale = isinstance(backend, Enum) and type(backend).__name__ == "BackendType"
    return rpc.backend_registry.BackendType[backend.name] if stale else backend


def _init_rpc(stock: Stock, name: str, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
    return stock(name, _current(backend), *args, **kwargs)


def _init_rpc_backend(
    stock: Stock,
    backend: Any = None,
    store: Any = None,
    name: str | None = None,
    rank: int = -1,
    world_size: Any = None,
    rpc_backend_options: Any = None,
) -> Any:
    backend, options = (
        backend or rpc.backend_registry.BackendType["TENSORPIPE"],
        rpc_backend_options,
    )
    # Tenon's options are a kind of TensorPipe's, so that is the backend that stock infers.
    if backend.name == "TENSORPIPE" and hasattr(options, "_backend"):
        backend = rpc.backend_registry.BackendType[options._backend]
    elif backend.name == "TENSORPIPE":
        for pairs in getattr(options, "device_maps", {}).values():
            if any(device.type == DEVICE for device in (*pairs, *pairs.values())):
                raise ValueError(
                    f"The TENSORPIPE backend cannot map {DEVICE} devices. Give every worker "
                    "torch_tenon.rpc.TenonRpcBackendOptions instead."
                )
    return stock(_current(backend), store, name, rank, world_size, options)
