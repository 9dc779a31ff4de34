"""Replacements for the checks of DistributedDataParallel."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from torch_tenon._name import DEVICE

from .._patch import Stock
from ._call_checks import describe, tenon_group


def _check_comm_hook(stock: Stock, self: Any, hook: Any) -> None:
    """Stock knows the bfloat16 hooks by their names. Its other checks still apply."""
    if self.device_type == DEVICE and getattr(hook, "__name__", "").startswith("bf16_compress"):
        hook = functools.update_wrapper(functools.partial(hook), hook)
        hook.__name__ = "hook"
    stock(self, hook)


def _verify_params_across_processes(
    stock: Stock, process_group: Any, params: Sequence[torch.Tensor], logger: Any = None
) -> None:
    """Stock raises only on ranks that differ from rank 0, which goes on to wait for them."""
    if tenon_group(process_group, DEVICE) is not None:
        models: list[Any] = [None] * process_group.size()
        mine = [(describe(each), f"laid out with strides {each.stride()}") for each in params]
        dist.all_gather_object(models, mine, process_group)
        ranks = dist.get_process_group_ranks(process_group)
        for index, row in enumerate(itertools.zip_longest(*models, fillvalue=("absent", ""))):
            for versions in zip(*row, strict=True):
                if len(set(versions)) > 1:
                    sides = _name_sides(ranks, versions)
                    raise RuntimeError(
                        f"DDP needs the same model on every rank, but parameter {index} is {sides}."
                    )
    stock(process_group, params, logger)


def _name_sides(ranks: list[int], versions: Sequence[str]) -> str:
    holders: dict[str, list[str]] = {}
    for rank, version in zip(ranks, versions, strict=True):
        holders.setdefault(version, []).append(f"rank {rank}")
    return " and ".join(f"{version} ({', '.join(names)})" for version, names in holders.items())
