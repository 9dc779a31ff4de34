"""The work that times the portable kernels on OpenCL, and the same step in tinygrad."""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from benchmarks.jobs import Training
from benchmarks.sides import Work
from demo.model import HEAD_SIZE, Llama

RATE = 3e-4


def _start(size: Training) -> tuple[Llama, torch.Tensor]:
    torch.manual_seed(0)
    model = Llama(size.width, size.layers, size.length)
    return model, torch.randint(256, (size.batch, size.length + 1))


def tenon_step(device: str, size: Training) -> Work:
    model, tokens = _start(size)
    model, tokens = model.to(device), tokens.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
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
