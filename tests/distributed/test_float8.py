"""FSDP2 gathers a weight in float8 when its tensor subclass asks for that, as torchao's does."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

from tests import ranks
from tests.amp.float8 import E4M3, HAS_CASTS, on_the_device
from tests.distributed.training import whole


class GatheredInFloat8(torch.Tensor):
    """Wraps a shard through all that FSDP does to it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))

    def fsdp_pre_all_gather(self, mesh):
        return (self.inner.to(E4M3),), None

    def fsdp_post_all_gather(self, gathered, metadata, dtype, *, out=None):
        if out is None:
            wide = gathered[0].to(dtype)
            return wide, (wide,)
        with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(out):
            out.untyped_storage().resize_(out.nbytes)
            out.copy_(gathered[0])


def build(biased):
    torch.manual_seed(0)
    return nn.Linear(6, 8, bias=biased), torch.randn(3, 6)


def two_passes(rank, world, biased):
    layer, x = build(biased)
    layer.to("tenon")
    layer.weight = nn.Parameter(GatheredInFloat8(layer.weight.detach()))
    fully_shard(layer, mesh=init_device_mesh("tenon", (world,)))
    x = x.to("tenon").requires_grad_()
    with on_the_device(HAS_CASTS):
        for _ in range(2):
            y = layer(x)
            y.square().sum().backward()
    return whole(y), whole(x.grad), whole(layer.weight.grad)


def test_a_weight_is_gathered_in_float8():
    """With a float32 bias beside it, FSDP gathers bytes instead."""
    for biased in (False, True):
        layer, x = build(biased)
        layer.weight.data = layer.weight.data.to(E4M3).float()
        y = layer(x.requires_grad_())
        (2 * y.square().sum()).backward()
        for got in ranks.run(two_passes, biased):
            torch.testing.assert_close(got, (y.detach(), x.grad, layer.weight.grad))
