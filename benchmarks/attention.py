"""Attention within packed documents, beside stock's attention with a mask."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.attention import flex_attention as flex

from benchmarks.report import Row, milliseconds
from benchmarks.sides import Setup, once, race, running
from benchmarks.turns import Work

# The documents' lengths, in 8,192ths of the whole. None ends where a block of the mask does.
DOCUMENTS = (1400, 600, 1100, 900, 1700, 500, 1200, 792)
THREADS = 2

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes and returns tensors of (tokens, heads, features), as a model's projections give them."""


@dataclasses.dataclass(frozen=True)
class Packed:
    length: int = 8192
    heads: int = 8
    head_size: int = 64

    def lengths(self) -> Tensor:
        return torch.tensor(DOCUMENTS) * self.length // sum(DOCUMENTS)

    def document_of_each_token(self) -> Tensor:
        return torch.repeat_interleave(self.lengths())


def _by_head(attend: Attend) -> Attend:
    return lambda *tensors: attend(*(t.transpose(0, 1)[None] for t in tensors))[0].transpose(0, 1)


def _masked(_device: str, size: Packed) -> Attend:
    document = size.document_of_each_token()
    # torch would convert a boolean mask to this at every call.
    mask = torch.where((document[:, None] == document).tril(), 0.0, -torch.inf)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(query, key, value, mask)

    return _by_head(attend)


def _flexible(device: str, size: Packed) -> Attend:
    document = size.document_of_each_token().to(device)

    def allowed(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (document[query] == document[key])

    create = torch.compile(flex.create_block_mask)
    mask = create(allowed, None, None, size.length, size.length, device)
    compiled = torch.compile(flex.flex_attention)
    return _by_head(lambda query, key, value: compiled(query, key, value, block_mask=mask))


def _variable_length(device: str, size: Packed) -> Attend:
    ends = F.pad(size.lengths().cumsum(0), (1, 0)).to(device, torch.int32)
    longest = int(size.lengths().max())

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out = varlen.varlen_attn(
            query, key, value, ends, ends, longest, longest, window_size=(-1, 0)
        )
        assert isinstance(out, Tensor)
        return out

    return attend


KINDS = {"stock": _masked, "flex_attention": _flexible, "varlen_attn": _variable_length}


def training(device: str, kind: str, size: Packed) -> Work:
    torch.manual_seed(0)
    *inputs, incoming = (
        torch.randn(size.length, size.heads, size.head_size).to(device) for _ in range(4)
    )
    attend = KINDS[kind](device, size)

    def forward_and_backward() -> list[Tensor]:
        out = attend(*(each.requires_grad_() for each in inputs))
        return [out.detach(), *torch.autograd.grad(out, inputs, incoming)]

    def step() -> None:
        forward_and_backward()

    def memory() -> int:
        """The most that a step takes, beyond its inputs."""
        step()
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        step()
        return torch.accelerator.max_memory_allocated() - before

    return {
        "step": step,
        "memory": memory,
        "results": lambda: torch.stack(forward_and_backward()).cpu().numpy(),
    }


def attention(_options: argparse.Namespace) -> Iterator[Row]:
    def setup(kind: str, size: Packed) -> Setup:
        return Setup("cpu" if kind == "stock" else "tenon", training, (kind, size), 1, THREADS)

    size = Packed()
    with running({kind: setup(kind, size) for kind in KINDS}) as sides:
        times = race(sides, "step", 5, pause=0.1)
        once(sides, "results")
        results = {kind: torch.from_numpy(side.results[-1]) for kind, side in sides.items()}
        ours = {kind: side for kind, side in sides.items() if kind != "stock"}
        once(ours, "memory")
    longer = Packed(4 * size.length)
    for kind, side in ours.items():
        name = f"`{kind}`, eight documents in {size.length:,} tokens"
        pair = {"stock": times["stock"], "Tenon": times[kind]}
        speed = times["stock"] / times[kind]
        yield Row(f"{name}: training, against masked attention", speed, ">= 3", milliseconds(pair))
        error = (results[kind] - results["stock"]).abs().amax((1, 2, 3))
        error /= results["stock"].abs().amax((1, 2, 3))
        measure = f"{name}: largest error of the result and gradients, over their largest value"
        yield Row(measure, error.max().item(), "<= 1e-5")
        with running({kind: setup(kind, longer)}) as long_sides:
            once(long_sides, "memory")
        short, long = side.results[-1], long_sides[kind].results[-1]
        detail = f"{short / 2**20:,.0f} MiB, then {long / 2**20:,.0f} MiB"
        yield Row(f"{name}: memory at four times the length", long / short, "<= 5", detail)
