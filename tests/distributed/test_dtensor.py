"""Attention and random numbers on DTensors."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel, implicit_replication
from torch.distributed.tensor.experimental._attention import context_parallel_unshard

from tests import ranks
from tests.ops.attention import KINDS, attend, attention_inputs
from tests.support import assert_matches, once, put
from torch_tenon import patches

pytestmark = once
each_driver = pytest.mark.parametrize("driver", ["host", "sim1", "sim3"])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def run(body, *args, **options):
    return ranks.run(body, *args, TENON_STAGING="quiet", **options)


def exact_attention(inputs, **options):
    exact = [each.double().requires_grad_() for each in inputs]
    want = attend(*exact, **options)
    return [each.float() for each in (want, *torch.autograd.grad(want.square().sum(), exact))]


def sharded_attention(rank, world, kind, dim):
    mesh = dist.init_device_mesh("tenon", (world,))
    inputs, options = attention_inputs(kind)
    wanted = exact_attention(inputs, **options)
    ours = [distribute_tensor(put(x), mesh, [Shard(dim)]).requires_grad_() for x in inputs]
    if "attn_mask" in options:
        options["attn_mask"] = distribute_tensor(put(options["attn_mask"]), mesh, [Replicate()])
    out = F.scaled_dot_product_attention(*ours, **options)
    assert out.placements == (Shard(dim),)
    grads = torch.autograd.grad(out.square().sum(), ours)
    for got, want in zip((out, *grads), wanted, strict=True):
        assert_matches(got.full_tensor(), want, **CLOSE)


@pytest.mark.parametrize("dim", [0, 1], ids=["batch", "heads"])
@pytest.mark.parametrize("kind", KINDS)
@each_driver
def test_attention_stays_sharded(driver, kind, dim):
    if torch.__version__.startswith("2.11.") and kind not in ("plain", "causal", "grouped"):
        pytest.skip("this DTensor cannot differentiate efficient attention with a bias")
    run(sharded_attention, kind, dim, driver=driver)


def sharded_dropout(rank, world):
    mesh = dist.init_device_mesh("tenon", (world,))

    def step(kind, placement):
        torch.manual_seed(0)
        inputs, options = attention_inputs(kind)
        ours = [distribute_tensor(put(x), mesh, [placement]).requires_grad_() for x in inputs]
        if "attn_mask" in options:
            options["attn_mask"] = distribute_tensor(put(options["attn_mask"]), mesh, [Replicate()])
        torch.tenon.reset_op_stats()
        with implicit_replication():  # The math backend makes a plain causal mask.
            out = F.scaled_dot_product_attention(*ours, dropout_p=0.3, **options)
        grads = torch.autograd.grad(out.square().sum(), ours)
        by_math = any("softmax" in row.op for row in torch.tenon.op_stats())
        return [x.full_tensor().cpu() for x in (out, *grads)], torch.tenon.get_rng_state(), by_math

    kinds = ["causal", "grouped with a mask", "mask for each head"]
    # In older versions, the math backend refuses tensors that are sharded by head.
    placements = [Shard(0), Replicate(), *[Shard(1)] * (torch.__version__ >= "2.13")]
    for kind, placement in itertools.product(kinds, placements):
        *got, by_math = step(kind, placement)
        assert not by_math
        with patches.disabled("dtensor_attention_dropout"):
            *want, by_math = step(kind, placement)
        assert by_math
        torch.testing.assert_close(got[0], want[0], **CLOSE, msg=f"{kind}, {placement}")
        assert torch.equal(got[1], want[1])


@pytest.mark.parametrize("driver", ["host", pytest.param("sim3-1.1", marks=pytest.mark.sweep)])
def test_fused_attention_drops_what_the_math_backend_drops(driver):
    run(sharded_dropout, driver=driver)


def ring_attention(rank, world):
    mesh = dist.init_device_mesh("tenon", (world,))
    inputs, options = attention_inputs("causal")
    ours = [*map(put, inputs)]
    with context_parallel(
        mesh, buffers=ours, buffer_seq_dims=[2] * 3, no_restore_buffers=set(ours)
    ):
        out = F.scaled_dot_product_attention(*[x.requires_grad_() for x in ours], is_causal=True)
        parts = [out.detach(), *torch.autograd.grad(out.square().sum(), ours)]
    assert out.size(2) == inputs[0].size(2) // world
    wholes = context_parallel_unshard(mesh, parts, [2] * 4)
    for got, want in zip(wholes, exact_attention(inputs, **options), strict=True):
        assert_matches(got, want, **CLOSE)


@each_driver
def test_context_parallelism(driver):
    run(ring_attention, driver=driver)


def draw(rank, world, own_generator):
    """Float64, so that no two draws are equal by chance."""
    line, square = (dist.init_device_mesh("tenon", shape) for shape in ((4,), (2, 2)))
    options = {"generator": torch.Generator("tenon").manual_seed(3)} if own_generator else {}
    drawn = []
    for shape in [(5, 7), (4, 1), (2, 3), (8, 3), (10, 5), (16, 4)] * 2:
        for mesh, placements in [
            (line, [Shard(0)]),
            (square, [Shard(0), Shard(1)]),
            (square, [Shard(0), Shard(0)]),
            (square, [Replicate(), Shard(1)]),
        ]:
            x = dtensor.empty(shape, dtype=torch.float64, device_mesh=mesh, placements=placements)
            drawn.append(x.uniform_(**options).full_tensor().cpu().flatten())
    return torch.cat(drawn)


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("driver", ["host", "sim3"])
def test_random_shards_share_no_numbers_and_replicas_agree(driver, own_generator):
    first, *others = run(draw, own_generator, driver=driver, world=4)
    assert first.unique().numel() == first.numel()
    assert all(torch.equal(first, each) for each in others)


def draw_with_and_without_the_patch(rank, world, shapes):
    from torch_tenon import patches

    def numbers():
        torch.manual_seed(1)
        return [
            dtensor.rand(s, device_mesh=mesh, placements=[Shard(0)]).to_local().tolist()
            for s in shapes
        ]

    mesh = dist.init_device_mesh("tenon", (world,))
    with patches.disabled("dtensor_random"):
        stock = numbers()
    assert numbers() == stock


@pytest.mark.parametrize(
    ("driver", "shapes"), [("host", [(5, 7), (9, 3), (4, 4)]), ("sim3", [(5, 8), (4, 4), (7, 4)])]
)
def test_draws_that_were_apart_stay_as_they_were(driver, shapes):
    run(draw_with_and_without_the_patch, shapes, driver=driver)


def initialize_offloaded(rank, world):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(8, 8, dtype=torch.float64) for _ in range(2)))
    mesh = dist.init_device_mesh("tenon", (world,))
    fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    model.to_empty(device="cpu")
    before = torch.get_rng_state()
    for layer in model:
        layer.reset_parameters()
    assert torch.equal(torch.get_rng_state(), before)
    return torch.cat([each.to_local().detach().flatten() for each in model.parameters()])


@each_driver
def test_offloaded_layers_and_shards_start_with_different_weights(driver):
    weights = torch.cat(run(initialize_offloaded, driver=driver))
    assert weights.unique().numel() == weights.numel()
    assert torch.equal(torch.cat(run(initialize_offloaded, driver=driver)), weights)
