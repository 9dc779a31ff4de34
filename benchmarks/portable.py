"""The portable kernels on OpenCL, beside the same step in tinygrad and under torch.compile."""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from benchmarks.jobs import RATE, Training
from benchmarks.report import Row, largest_error, milliseconds
from benchmarks.sides import Job, Setup, race, running
from benchmarks.turns import Work
from demo.model import HEAD_SIZE, Llama


def _start(size: Training) -> tuple[Llama, torch.Tensor]:
    torch.manual_seed(0)
    model = Llama(size.width, size.layers, size.length)
    return model, torch.randint(256, (size.batch, size.length + 1))


def tenon_step(device: str, size: Training, fused: bool = True) -> Work:
    """Without `fused`, AdamW is torch's default one, and is compiled if the model is."""
    model, tokens = _start(size)
    model, tokens = model.to(device), tokens.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=fused or None)

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    forward = torch.compile(loss_of, disable=not size.compiled)
    update = torch.compile(optimizer.step, disable=fused or not size.compiled)

    def step() -> float:
        optimizer.zero_grad()
        loss = forward(tokens)
        loss.backward()
        update()
        return loss.item()

    return {"step": step}


def tinygrad_step(_device: str, size: Training, tools: Path) -> Work:
    """The demo's Llama from the same weights, under TinyJit, as tinygrad's own examples train."""
    sys.path += map(str, tools.glob("lib/python3.??/site-packages"))
    from tinygrad import Context, Tensor, TinyJit, nn

    model, all_tokens = _start(size)
    weights = {name: Tensor(p.detach().numpy()).realize() for name, p in model.named_parameters()}
    cos, sin = (Tensor(table.numpy()).realize() for table in (model.cos, model.sin))
    inputs, targets = (
        Tensor(t.int().numpy()).realize() for t in (all_tokens[:, :-1], all_tokens[:, 1:])
    )
    embedding = nn.Embedding(256, size.width)
    embedding.weight = weights["embedding.weight"]
    optimizer = nn.optim.AdamW(list(weights.values()), RATE)

    def norm(x: Any, name: str) -> Any:
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weights[f"{name}.weight"]

    def linear(x: Any, name: str) -> Any:
        return x.linear(weights[f"{name}.weight"].T)

    def rotate(x: Any) -> Any:
        a, b = x.chunk(2, dim=-1)
        return x * cos + (-b).cat(a, dim=-1) * sin

    def block(x: Any, name: str) -> Any:
        qkv = linear(norm(x, f"{name}.attention_norm"), f"{name}.qkv")
        qkv = qkv.reshape(size.batch, size.length, 3, -1, HEAD_SIZE)
        q, k, v = (qkv[:, :, part].transpose(1, 2) for part in range(3))
        heads = rotate(q).scaled_dot_product_attention(rotate(k), v, is_causal=True)
        x = x + linear(heads.transpose(1, 2).flatten(2), f"{name}.out")
        h = norm(x, f"{name}.mlp_norm")
        return x + linear(
            linear(h, f"{name}.gate").silu() * linear(h, f"{name}.up"), f"{name}.down"
        )

    def train(tokens: Any, following: Any) -> Any:
        with Context(TRAINING=1):
            optimizer.zero_grad()
            x = embedding(tokens)
            for layer in range(size.layers):
                x = block(x, f"blocks.{layer}")
            loss = linear(norm(x, "norm"), "head").sparse_categorical_crossentropy(following)
            loss.backward()
            return loss.realize(*optimizer.schedule_step())

    jitted = TinyJit(train)
    return {"step": lambda: float(jitted(inputs, targets).item())}


def launches(device: str) -> Work:
    """The caller's seconds for one of many small kernels, without the wait for their end."""
    x = torch.ones(16, device=device)

    def queue(count: int = 200) -> float:
        torch.accelerator.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            _ = x + x
        return (time.perf_counter() - start) / count

    return {"launch": queue}


def opencl(options: argparse.Namespace) -> Iterator[Row]:
    def tenon(job: Job, *arguments: object, blas: bool = False) -> Setup:
        settings = {"TENON_DRIVER": "opencl", "TENON_STAGING": "error"}
        settings["TENON_OPENCL_BLAS"] = str(int(blas))
        return Setup("tenon", job, arguments, ranks=1, environment=settings)

    size = Training()
    on_opencl = {"DEV": "CL", "OPENCL_PATH": str(options.opencl)}
    setups = {
        "tinygrad": Setup(
            "cpu", tinygrad_step, (size, options.tools), ranks=1, environment=on_opencl
        ),
        "portable": tenon(tenon_step, size),
        "CLBlast": tenon(tenon_step, size, blas=True),
    }
    with running(setups) as sides:
        race(sides, "step", 2)  # TinyJit replays from its third call on.
        times = race(sides, "step", 7)
        name = "Training step on OpenCL, against tinygrad"
        speed = {side: times["tinygrad"] / seconds for side, seconds in times.items()}
        yield Row(f"{name}: portable kernels", speed["portable"], ">= 1.5", milliseconds(times))
        yield Row(f"{name}: with CLBlast", speed["CLBlast"], "")
        error = largest_error(sides["portable"].results, sides["tinygrad"].results)
        yield Row(f"{name}: largest relative error of the loss", error, "<= 1e-3")
    for optimizer, fused in (("torch's default AdamW", False), ("fused AdamW", True)):
        eager, compiled = (tenon(tenon_step, Training(compiled=on), fused) for on in (False, True))
        with running({"eager": eager, "compiled": compiled}) as sides:
            race(sides, "step", 2)
            times = race(sides, "step", 15)
            name = f"Compiled step on OpenCL, with {optimizer}"
            gain = times["eager"] / times["compiled"]
            yield Row(f"{name}: against eager", gain, ">= 1.2", milliseconds(times))
            error = largest_error(sides["compiled"].results, sides["eager"].results)
            yield Row(f"{name}: largest relative error of the loss", error, "<= 1e-3")
    with running({"tenon": tenon(launches)}) as sides:
        race(sides, "launch", 25)
        seconds = statistics.median(sides["tenon"].results[1:])
        yield Row("A cached launch on OpenCL: the caller's time in us", seconds * 1e6, "<= 20")
