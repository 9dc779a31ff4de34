"""The device's RNG state in a Hugging Face checkpoint: a file for each rank, beside theirs."""

import warnings
from os import PathLike
from pathlib import Path

import torch

from torch_tenon import _device
from torch_tenon._name import DEVICE


def _path(folder: str | PathLike[str], rank: int) -> Path:
    return Path(folder, f"tenon_rng_state_{rank}.pt")


def save(folder: str | PathLike[str], rank: int) -> None:
    states = {"current": _device.get_rng_state(), "all": _device.get_rng_state_all()}
    torch.save(states, _path(folder, rank))


def load(folder: str | PathLike[str], rank: int) -> None:
    if not _path(folder, rank).is_file():
        warnings.warn(
            f"The checkpoint {folder} has no {DEVICE} RNG state for rank {rank}, so dropout will "
            "differ from that of the run that saved it.",
            RuntimeWarning,
            stacklevel=2,
        )
        return
    states = torch.load(_path(folder, rank), weights_only=True)
    # The rank may now be on a machine with fewer devices, or have another of them.
    _device.set_rng_state_all(states["all"][: _device.device_count()])
    _device.set_rng_state(states["current"])
