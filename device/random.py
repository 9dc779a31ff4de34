"""The devices' default generators. A state is 16 bytes: the seed, then the offset."""

import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.types import Device

from torch_tenon._C import device as _native
from torch_tenon._name import DEVICE

from ._devices import device_count, is_available
from ._utils import _get_device_index

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]

# Also of devices that may not exist, so that a seed need not start the driver or choose devices.
_POSSIBLE: tuple[torch.Generator, ...] = tuple(
    map(_native.default_generator, range(_native.MAX_DEVICES))
)


def _visible_generators() -> tuple[torch.Generator, ...]:
    return _POSSIBLE[: device_count()]


def _late_attribute(name: str) -> Any:
    """`default_generators` is made when asked for, since the devices may be chosen late."""
    if name != "default_generators":
        raise AttributeError(f"torch.{DEVICE} has no attribute {name!r}")
    return _visible_generators()


# Hidden from the type checker, which would otherwise accept any name.
if TYPE_CHECKING:
    default_generators: tuple[torch.Generator, ...]
else:
    __getattr__ = _late_attribute


def _generator(device: Device = None) -> torch.Generator:
    return _POSSIBLE[_get_device_index(device)]


def get_rng_state(device: Device = DEVICE) -> torch.Tensor:
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in _visible_generators()]


def set_rng_state(new_state: torch.Tensor, device: Device = DEVICE) -> None:
    # A state loaded with map_location="tenon" arrives on the device.
    with torch._C._DisableFuncTorch():
        _generator(device).set_state(new_state.cpu().contiguous())


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    states = list(new_states)
    if len(states) > device_count():
        raise ValueError(f"Got {len(states)} RNG states for {device_count()} {DEVICE} devices")
    for index, state in enumerate(states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    """Seeds the current device, if there is one."""
    if not _native.devices_are_chosen():
        # Making any other device current would have ended the choice.
        _POSSIBLE[0].manual_seed(int(seed))
    elif is_available():
        _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in _visible_generators() if _native.devices_are_chosen() else _POSSIBLE:
        generator.manual_seed(int(seed))


def seed() -> None:
    manual_seed(secrets.randbits(63))


def seed_all() -> None:
    manual_seed_all(secrets.randbits(63))


def initial_seed() -> int:
    return _generator().initial_seed()
