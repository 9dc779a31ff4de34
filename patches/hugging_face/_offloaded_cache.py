"""Transformers' offloaded cache on the device.

Stock's order of copies cannot be kept. Its side stream fetches a layer without waiting for the copy
that offloaded it, and reuses memory that attention has yet to read. Beam search and `reset` touch
layers that are still on their way. Here the side stream only offloads, so it owns no memory of the
device, and the current stream joins it before `update` returns. The two directions still overlap.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_tenon import _device
from torch_tenon._name import DEVICE

from .._patch import Stock


def _update_and_swap(
    stock: Stock, cache: Any, keys: Any, values: Any, index: int, *args: Any, **kwargs: Any
) -> Any:
    if index < len(cache.layers):
        # A cache's only offloaded layer has no other to fetch it.
        cache.layers[index].prefetch()
    cache.offloading = False
    try:
        result = stock(cache, keys, values, index, *args, **kwargs)
    finally:
        cache.offloading = True
    current, side = _device.current_stream(keys.device), _device.Stream(keys.device)
    side.wait_stream(current)
    cache.prefetch_stream = current
    cache.prefetch(index + 1, cache.only_non_sliding)
    # Until the join, another thread must not be given the memory that the side stream reads.
    sources = tree_leaves(vars(cache.layers[index]))
    with _device.stream(side):
        cache.offload(index, cache.only_non_sliding)
    current.wait_stream(side)
    del sources
    later = zip(cache.layers[index + 1 :], cache.is_linear[index + 1 :], strict=True)
    if all(is_linear or not layer.is_initialized for layer, is_linear in later):
        # After the model's last update, the host may read or change any layer. A model may leave
        # its last layers unused, so in the first pass any update may be the last.
        for device in {getattr(layer, "device", None) for layer in cache.layers}:
            if device is not None and device.type == DEVICE:
                _device.current_stream(device).synchronize()
    return result


def _update(
    stock: Stock,
    self: Any,
    key_states: Any,
    value_states: Any,
    layer_idx: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = (self, key_states, value_states, layer_idx, *args)
    if not (self.offloading and key_states.device.type == DEVICE):
        return stock(*call, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        # A graph would be free to reorder the copies.
        return torch.compiler.disable(_update_and_swap)(stock, *call, **kwargs)
    return _update_and_swap(stock, *call, **kwargs)
