"""The rows of the table of results, and the machine that they describe."""

import dataclasses
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

# The instructions that decide how fast products are, as /proc/cpuinfo names them.
INSTRUCTIONS = ("avx2", "avx512f", "avx512_bf16", "avx512_fp16", "amx_bf16", "sve", "bf16")


@dataclasses.dataclass
class Row:
    measure: str
    value: float
    target: str
    detail: str = ""
    charted: bool = False

    def met(self) -> bool:
        if not self.target:
            return True
        bound = float(self.target[3:])
        return self.value >= bound if self.target.startswith(">=") else self.value <= bound


def milliseconds(times: dict[str, float]) -> str:
    return ", ".join(f"{side} {seconds * 1e3:,.0f} ms" for side, seconds in times.items())


def largest_error(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Relative. A NaN is kept, where Python's `max` might drop it."""
    return torch.tensor([abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)]).max().item()


def errors(name: str, ours: list[float], stock: list[float], target: str) -> Iterator[Row]:
    """The first result is a gradient norm, since AdamW hides gradients' scale from the loss."""
    gradient, loss = largest_error(ours[:1], stock[:1]), largest_error(ours[1:], stock[1:])
    yield Row(f"{name}: relative error of the gradient norm", gradient, target)
    yield Row(f"{name}: largest relative error of the loss", loss, target)


def machine() -> str:
    """A virtual machine often hides the processor's name, so its numbers are given too."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    info = {key.strip(): value.strip() for key, _, value in lines}
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    flags = info.get("flags", info.get("Features", "")).split()
    facts = [f"{key} {info[key]}" for key in keys if key in info]
    facts += [flag for flag in INSTRUCTIONS if flag in flags]
    return (
        f"{info.get('model name', platform.machine())} ({', '.join(facts)}), "
        f"{len(os.sched_getaffinity(0))} CPUs, torch {torch.__version__}"
    )
