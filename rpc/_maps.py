"""Device maps, and whether the workers' fit together."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch

from torch_tenon._name import DEVICE

Device = int | str | torch.device
DeviceMap = dict[torch.device, torch.device]


@dataclasses.dataclass(frozen=True)
class Plan:
    """What one worker has, and what its options ask for."""

    name: str
    device_count: int
    maps: dict[str, DeviceMap]
    devices: list[torch.device]


def to_device(given: Device) -> torch.device:
    device = torch.device(DEVICE, given) if isinstance(given, int) else torch.device(given)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != DEVICE or device.index is None:
        raise ValueError(f"Expected 'cpu' or a {DEVICE} device with an index, but got '{device}'.")
    return device


def to_device_map(pairs: Iterable[tuple[Device, Device]]) -> DeviceMap:
    forth: DeviceMap = {}
    back: DeviceMap = {}
    for source, target in [map(to_device, pair) for pair in pairs]:
        if forth.setdefault(source, target) != target:
            clash = f"{source} is mapped to both {forth[source]} and {target}"
        elif back.setdefault(target, source) != source:
            clash = f"both {back[target]} and {source} are mapped to {target}"
        else:
            continue
        raise ValueError(f"A device map must be one-to-one, but {clash}.")
    return forth


def _check_has(plan: Plan, devices: Iterable[torch.device], asker: str) -> None:
    for device in devices:
        if device.type == "cpu":
            continue
        if device.index >= plan.device_count:
            raise ValueError(
                f"{asker} names {device}, but {plan.name} has {plan.device_count} {DEVICE} devices."
            )
        if plan.devices and device not in plan.devices:
            raise ValueError(f"{asker} names {device}, which the `devices` of {plan.name} lack.")


def check_plans(plans: Sequence[Plan], *, complete: bool) -> None:
    """Unless the group is `complete`, a map may be for a worker that has yet to join."""
    strangers = [rank for rank, plan in enumerate(plans) if not isinstance(plan, Plan)]
    if strangers:
        raise ValueError(
            f"Every worker must use the {DEVICE.upper()} backend, but ranks {strangers} do not."
        )
    by_name = {plan.name: plan for plan in plans}
    for plan in plans:
        _check_has(plan, plan.devices, f"The `devices` option of {plan.name}")
        for to, pairs in plan.maps.items():
            asker = f"The device map from {plan.name} to {to}"
            _check_has(plan, pairs.keys(), asker)
            if to in by_name:
                _check_has(by_name[to], pairs.values(), asker)
            elif complete:
                raise ValueError(f"{asker} names no worker. The workers are {sorted(by_name)}.")


def devices_of(own: Plan, plans: Iterable[Plan]) -> list[torch.device]:
    devices = set(own.devices).union(
        *own.maps.values(), *(plan.maps.get(own.name, {}).values() for plan in plans)
    )
    return sorted(devices - {torch.device("cpu")}, key=lambda device: device.index)
