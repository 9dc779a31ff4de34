"""Importing this module registers the `TENON` backend of `torch.distributed.rpc`."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed import rpc
from torch.distributed.rpc import _utils, api, backend_registry, constants

from torch_tenon import _device
from torch_tenon._C import rpc as _native
from torch_tenon._name import DEVICE

from ._maps import Device, Plan, check_plans, devices_of, to_device, to_device_map

__all__ = ["TenonRpcBackendOptions"]


class TenonRpcBackendOptions(rpc.TensorPipeRpcBackendOptions):
    """TensorPipe's options, with tenon devices in `devices` and `device_maps`.

    An integer is the index of a tenon device. A map may also have "cpu" on either side.
    """

    _backend = DEVICE.upper()

    def __init__(
        self,
        *,
        num_worker_threads: int = constants.DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        device_maps: Mapping[str, Mapping[Any, Any]] | None = None,
        devices: Iterable[Device] | None = None,
        **transport: Any,
    ) -> None:
        super().__init__(
            num_worker_threads=num_worker_threads,
            rpc_timeout=rpc_timeout,
            init_method=init_method,
            **transport,
        )
        for to, device_map in (device_maps or {}).items():
            self.set_device_map(to, device_map)
        self.set_devices(devices or ())

    def set_device_map(self, to: str, device_map: Mapping[Any, Any]) -> None:
        """Adds to the map from this worker's devices to those of `to`. Results come back by it."""
        pairs = [*self.device_maps.get(to, {}).items(), *device_map.items()]
        self._set_device_map(to, to_device_map(pairs))

    def set_devices(self, devices: Iterable[Device]) -> None:
        """Sets the devices that calls may use here. By default, those in the group's maps."""
        chosen = [to_device(device) for device in devices]
        if any(device.type == "cpu" for device in chosen) or len(set(chosen)) < len(chosen):
            raise ValueError(f"`devices` must be distinct {DEVICE} devices, but got {chosen}.")
        self.devices = chosen


def _construct_options(
    rpc_timeout: float, init_method: str, **options: Any
) -> TenonRpcBackendOptions:
    return TenonRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **options)


def _init_backend(
    store: dist.Store, name: str, rank: int, world_size: int | None, rpc_backend_options: Any
) -> Any:
    options = rpc_backend_options
    if not isinstance(options, rpc.TensorPipeRpcBackendOptions):
        raise TypeError(
            f"The {DEVICE.upper()} backend takes TenonRpcBackendOptions, but got {options!r}."
        )
    maps = {to: to_device_map(pairs.items()) for to, pairs in options.device_maps.items()}
    own = Plan(name, _device.device_count(), maps, [to_device(each) for each in options.devices])

    def start(plans: list[Plan]) -> Any:
        agent = _native.make_agent(store, name, rank, world_size, options, devices_of(own, plans))
        api._init_rpc_states(agent)
        return agent

    if not world_size:
        check_plans([own], complete=False)
        with _utils._group_membership_management(store, name, True):
            agent = start([own])
            try:
                # TensorPipe's part of the agent has no maps, so this only introduces the worker.
                backend_registry._set_devices_and_reverse_device_map(agent)
            except Exception:
                api.shutdown()
                raise
        return agent

    group = backend_registry._init_process_group(store, rank, world_size)
    plans: list[Any] = [None] * world_size
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using a Backend")
        dist.all_gather_object(plans, own, group)
    check_plans(plans, complete=True)
    agent = start(plans)
    # Opens the connections now, or a shutdown with no call before it could time out.
    api._all_gather(None, timeout=options.rpc_timeout)
    group.barrier().wait()
    return agent


backend_registry.register_backend(
    TenonRpcBackendOptions._backend, _construct_options, _init_backend
)
