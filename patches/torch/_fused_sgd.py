"""Fused SGD for FSDP2, whose DTensors have a sharding rule for fused Adam only."""

from typing import Any

import torch

from torch_tenon._name import DEVICE

from .._patch import Stock


def _is_on_tenon_mesh(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh") and tensor.device_mesh.device_type == DEVICE


def _shard_of(tensor: Any, parameter: Any) -> Any:
    """The part of `tensor` that goes with this rank's part of the parameter."""
    if tensor is None or not _is_on_tenon_mesh(parameter):
        return tensor
    if tensor.placements != parameter.placements:
        tensor = tensor.redistribute(placements=parameter.placements)
    return tensor._local_tensor


def _fused_sgd(
    stock: Stock,
    params: list[Any],
    grads: list[Any],
    momentum_buffer_list: list[Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    """The step is elementwise, so each rank takes it on its shards."""
    if not any(map(_is_on_tenon_mesh, params)):
        stock(params, grads, momentum_buffer_list, *args, **kwargs)
        return
    lists = (params, grads, momentum_buffer_list)
    shards, grad_shards, buffers = (list(map(_shard_of, each, params)) for each in lists)
    stock(shards, grad_shards, buffers, *args, **kwargs)
    # The first step creates the buffers, which checkpoints need laid out as their parameters are.
    for index, (like, buffer) in enumerate(zip(params, buffers, strict=False)):
        if momentum_buffer_list[index] is None and buffer is not None:
            momentum_buffer_list[index] = torch.empty_like(like)
            _shard_of(momentum_buffer_list[index], like).copy_(buffer)
