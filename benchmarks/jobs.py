"""The work that is timed. Each job runs the same code on every device."""

import collections
import dataclasses
import re
import timeit
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F

from benchmarks.turns import Work
from demo.model import Llama
from demo.text import python_manual

RATE = 3e-4
# The first pattern that matches an operator's name gives its part of a step.
STEP_PARTS = {
    "Matrix products": r"^aten::(add|b)?mm$",
    "Collectives": r"^(c10d::|tenon:)",
    "Copies, mostly FSDP's": r"^aten::.*(copy|cat)",
    "Attention": r"^aten::.*attention",
    "AdamW": r"^aten::_fused_adam",
    "Other operators": r"^aten::",
}


@dataclasses.dataclass(frozen=True)
class Training:
    width: int = 384
    layers: int = 6
    batch: int = 2
    length: int = 128
    dtype: torch.dtype = torch.float32
    compiled: bool = False

    def product_operations(self) -> int:
        """Of the matrix products in one rank's step. Causal attention needs half of its square."""
        weights = self.layers * 13 * self.width**2 + 256 * self.width
        attention = self.layers * self.length * self.width
        return 6 * self.batch * self.length * (weights + attention)


def best_product_rate() -> float:
    """The CPU's float32 operations a second, on one thread."""
    a, b = torch.randn(512, 1024), torch.randn(1024, 1024)
    return 2 * 512 * 1024**2 / min(timeit.repeat(lambda: a @ b, number=1, repeat=20))


def seconds_by_part(step: Callable[[], Any], steps: int = 5) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        whole = timeit.timeit(step, number=steps) / steps
    parts: dict[str, float] = collections.defaultdict(float)
    for event in profile.key_averages():
        matches = [part for part, pattern in STEP_PARTS.items() if re.search(pattern, event.key)]
        for part in matches[:1]:
            parts[part] += event.self_cpu_time_total * 1e-6 / steps
    return {**parts, "Python, autograd and the profiler": whole - sum(parts.values())}


def losses(model: Llama, device: str, size: Training) -> Callable[[], torch.Tensor]:
    """Each call gives the loss on this rank's next batch of text."""
    windows = torch.tensor(list(python_manual().encode())).unfold(0, size.length + 1, 1)
    picks = torch.Generator().manual_seed(dist.get_rank())

    def next_loss() -> torch.Tensor:
        tokens = windows[torch.randint(len(windows), (size.batch,), generator=picks)].to(device)
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return next_loss


def fsdp(device: str, size: Training) -> Work:
    torch.manual_seed(0)
    model = Llama(size.width, size.layers, size.length).to(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(size.dtype, reduce_dtype=torch.float32)
    for module in (*model.blocks, model):
        if size.compiled and module is not model:
            module.compile()
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    next_loss = losses(model, device, size)

    def backward() -> torch.Tensor:
        loss = next_loss()
        optimizer.zero_grad()
        loss.backward()
        return loss

    def step() -> float:
        loss = backward()
        optimizer.step()
        return loss.item()

    def gradient_norm() -> float:
        backward()
        return torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item()

    return {
        "step": step,
        "gradient norm": gradient_norm,
        "floor": lambda: size.product_operations() / best_product_rate(),
        "parts": lambda: seconds_by_part(step),
    }


def sharded_and_whole(device: str, size: Training) -> Work:
    """FSDP's step, and the same step with no sharding and no communication.

    The second updates only this rank's part of each parameter, as FSDP does, so it is what FSDP
    would take if moving data were free.
    """
    torch.manual_seed(0)
    model = Llama(size.width, size.layers, size.length).to(device)
    ranks, rank = dist.get_world_size(), dist.get_rank()
    parts = {whole: whole.detach().chunk(ranks)[rank] for whole in model.parameters()}
    optimizer = torch.optim.AdamW(parts.values(), RATE, fused=True)
    next_loss = losses(model, device, size)

    def step() -> float:
        loss = next_loss()
        optimizer.zero_grad()
        loss.backward()
        for whole, part in parts.items():
            assert whole.grad is not None
            part.grad, whole.grad = whole.grad.chunk(ranks)[rank], None
        optimizer.step()
        return loss.item()

    return {"sharded": fsdp(device, size)["step"], "unsharded": step}


def published_model(device: str, name: str) -> Work:
    """Hugging Face's model of that name at its published size, with random weights."""
    import transformers as hf

    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    tokens = torch.randint(30_000, (2, 128))
    inputs = {"input_ids": tokens, "labels": tokens}
    model: torch.nn.Module
    if name == "GPT-2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config())
    elif name == "BERT":
        model = hf.BertForMaskedLM(hf.BertConfig())
    else:
        shape = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
        model = hf.ResNetForImageClassification(
            hf.ResNetConfig.from_dict({**shape, "num_labels": 1000})
        )
        inputs = {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.arange(8)}
    torch.nn.Module.to(model, device)
    inputs = {key: value.to(device) for key, value in inputs.items()}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def train() -> None:
        model.train()(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    @torch.inference_mode()
    def infer() -> None:
        model.eval()(**{key: value for key, value in inputs.items() if key != "labels"})

    return {"training": train, "inference": infer}


def tiny_add(device: str) -> Work:
    x = torch.ones(1, device=device)
    timer = timeit.Timer("x + x", globals={"x": x})
    return {"add": lambda: timer.timeit(1000)}
