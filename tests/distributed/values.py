"""Tensors that every rank can work out for every other, and the reductions of them on the CPU."""

import functools

import torch
import torch.distributed as dist

Op = dist.ReduceOp
# Older versions of torch have only the second names, and newer ones warn of those.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [*FLOATS, *INTEGERS, *UNSIGNED, *COMPLEX, torch.bool]


def values(seed, *shape, dtype=torch.float32):
    """Small whole numbers, so that every order of reducing them gives one result."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_complex:
        return torch.view_as_complex(values(seed, *shape, 2, dtype=dtype.to_real()))
    if dtype == torch.bool:
        return torch.randint(2, shape, generator=generator).bool()
    return torch.randint(-3 if dtype.is_signed else 0, 4, shape, generator=generator).to(dtype)


def reductions_of(dtype):
    if dtype.is_complex:
        return ["SUM", "AVG"]
    if dtype.is_floating_point:
        return ["SUM", "AVG", "PRODUCT", "MIN", "MAX", "PREMUL_SUM"]
    mean = [] if dtype in (torch.bool, torch.uint64) else ["AVG"]
    return ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", *mean]


def reduce_op(name, rank):
    return dist._make_nccl_premul_sum(0.5 + rank) if name == "PREMUL_SUM" else getattr(Op, name)


def reduced(name, parts):
    """`parts` has each rank's tensor."""
    dtype = parts[0].dtype
    exact = dtype.is_floating_point or dtype.is_complex
    wide = torch.complex128 if dtype.is_complex else torch.float64 if exact else torch.int64
    parts = [part.to(wide) for part in parts]
    if name == "PREMUL_SUM":
        parts = [part * (0.5 + rank) for rank, part in enumerate(parts)]
    combine = {
        "PRODUCT": torch.mul,
        "MIN": torch.minimum,
        "MAX": torch.maximum,
        "BAND": torch.bitwise_and,
        "BOR": torch.bitwise_or,
        "BXOR": torch.bitwise_xor,
    }
    total = functools.reduce(combine.get(name, torch.add), parts)
    if name == "AVG":
        total = total / len(parts) if exact else total.div(len(parts), rounding_mode="trunc")
    return total.to(dtype)


def dense(tensor):
    return tensor.to("tenon", copy=True)


def strided(tensor):
    """On the device, with a gap after each element."""
    return torch.stack([tensor, tensor], -1).to("tenon")[..., 0]


def on_cpu(tensor):
    return tensor.clone()


PLACES = [dense, strided, on_cpu]


def blank(place, *shape, dtype=torch.float32):
    return place(torch.full(shape, 77).to(dtype))


def check(got, want, note="", exact=True):
    if isinstance(want, list):
        assert len(got) == len(want), note
        for each, wanted in zip(got, want, strict=True):
            check(each, wanted, note, exact)
        return
    tolerance = {"rtol": 0, "atol": 0} if exact or want.itemsize == 1 else {}
    torch.testing.assert_close(got.cpu(), want, msg=lambda text: f"{note}: {text}", **tolerance)


def call(collective, *args, asynchronously, **kwargs):
    work = collective(*args, async_op=asynchronously, **kwargs)
    if asynchronously:
        work.wait()
