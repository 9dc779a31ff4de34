"""A real job: fine-tunes a pretrained GPT-2 on Python's manual, under FSDP2 on two ranks."""

import argparse
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.report import Row, errors, milliseconds
from benchmarks.sides import Setup, once, race, running
from benchmarks.turns import Work
from demo.text import python_manual

MODEL = "openai-community/gpt2"
FILES = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
BATCH, LENGTH, STEPS = 2, 128, 8


def job(device: str, folder: str) -> Work:
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokens = torch.tensor(hf.AutoTokenizer.from_pretrained(folder)(python_manual())["input_ids"])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out, *batches = rows[rank::ranks].to(device).split(BATCH)[:-1]
    upcoming = itertools.cycle(batches)

    # The devices draw different masks, so with dropout their losses could not be compared.
    model = hf.GPT2LMHeadModel.from_pretrained(folder, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    torch.nn.Module.to(model.train(), device)
    mesh = init_device_mesh(device, (ranks,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)

    def loss_on(batch: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(input_ids=batch, labels=batch, use_cache=False).loss
        return loss

    def step() -> tuple[float, float]:
        loss = loss_on(next(upcoming))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm.item(), loss.item()

    @torch.no_grad()
    def evaluate() -> float:
        loss = loss_on(held_out)
        dist.all_reduce(loss)
        return loss.item() / ranks

    return {"step": step, "evaluate": evaluate}


def fetch(model: str) -> str:
    """The model's folder. It is fetched once, before any rank starts."""
    from huggingface_hub import snapshot_download

    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=FILES)
    for name in FILES[:2]:
        if not Path(folder, name).is_file():
            raise FileNotFoundError(f"it has no {name}")
    return str(folder)


def finetune(options: argparse.Namespace) -> Iterator[Row]:
    name = "Fine-tuning GPT-2 with FSDP"
    try:
        folder = fetch(options.gpt2)
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        reason = str(error).strip().partition("\n")[0]
        advice = "Connect to the Hugging Face Hub, or pass --gpt2 a folder that holds the model."
        yield Row(name, math.nan, ">= 1", f"Cannot fetch {options.gpt2} ({reason}). {advice}")
        return
    setups = {"stock": Setup("cpu", job, (folder,)), "tenon": Setup("tenon", job, (folder,))}
    with running(setups) as sides:
        once(sides, "evaluate")
        times = race(sides, "step", STEPS - 1)
        once(sides, "evaluate")
    yield Row(name, times["stock"] / times["tenon"], ">= 1", milliseconds(times), charted=True)
    ours, stock = sides["tenon"].peak_bytes, sides["stock"].peak_bytes
    detail = f"stock {stock >> 20} MiB, tenon {ours >> 20} MiB"
    yield Row(f"{name}: peak memory", ours / stock, "<= 1", detail)
    results = {}
    for side, each in sides.items():
        before, *steps, after = each.results
        results[side] = [steps[0][0], before, *(loss for _, loss in steps), after]
    yield from errors(name, results["tenon"], results["stock"], "<= 1e-3")
    detail = ", ".join(f"{side} {each[1]:.4f} to {each[-1]:.4f}" for side, each in results.items())
    fall = results["tenon"][1] - results["tenon"][-1]
    yield Row(f"{name}: fall of the held-out loss in {STEPS} steps", fall, ">= 0.1", detail)
