"""The demo: trains a small language model with FSDP2, mixed precision and checkpoints.

This file has the training. The model, the text, the options and the checkpoints' files are in
demo/, so copy that folder with it. fsdp_minimal.py is a shorter start, in one file.
"""

import argparse
import math
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.run as torchrun
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn import functional as F

from demo.checkpoints import Checkpoints
from demo.model import Llama
from demo.options import DTYPES, UsageError, parse_arguments
from demo.text import HELD_OUT, load_text


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def mean_over_ranks(value: torch.Tensor) -> float:
    dist.all_reduce(value)
    return value.item() / dist.get_world_size()


class Trainer:
    """All the state of a run. It starts from the latest checkpoint, if there is one."""

    def __init__(self, args: argparse.Namespace, text: bytes, mesh: DeviceMesh) -> None:
        self.args, self.checkpoints = args, Checkpoints(args, text)
        tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        split = len(tokens) - len(tokens) // HELD_OUT
        self.windows = tokens[:split].unfold(0, args.context + 1, 1)
        self.held_out = tokens[split:].unfold(0, args.context + 1, args.context)

        torch.manual_seed(args.seed)
        self.model = Llama(args.width, args.layers, args.context, args.dropout).to(args.device)
        policy = MixedPrecisionPolicy(DTYPES[args.precision], reduce_dtype=torch.float32)
        for module in (*self.model.blocks, self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), args.lr, betas=(0.9, 0.95), fused=args.device != "cpu"
        )
        self.scaler = ShardedGradScaler(args.device, enabled=args.precision == "fp16")
        # Every rank draws the same batch and takes its share, but has dropout masks of its own.
        self.sampler = torch.Generator().manual_seed(args.seed)
        torch.manual_seed(args.seed + 1 + dist.get_rank())
        self.rng = torch if args.device == "cpu" else torch.get_device_module(args.device)
        self.step = 0
        for path in self.checkpoints.all()[-1:]:
            self.load(path)

    def state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {
            "step": self.step,
            "model": model,
            "optimizer": optimizer,
            "scaler": self.scaler.state_dict(),
            "sampler": self.sampler.get_state(),
            f"rng{dist.get_rank()}": self.rng.get_rng_state(),
        }

    def load(self, path: Path) -> None:
        state, rng = self.state(), f"rng{dist.get_rank()}"
        saved = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        # A rank that the saving run did not have keeps its own RNG state.
        fresh = None if rng in saved else state.pop(rng)
        dcp.load(state, checkpoint_id=path)
        model, optimizer = state["model"], state["optimizer"]
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )
        self.scaler.load_state_dict(state["scaler"])
        self.sampler.set_state(state["sampler"])
        self.rng.set_rng_state(state.get(rng, fresh))
        self.step = state["step"]
        say(f"Resumed from {path}")

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        """On this rank's share of the batch."""
        share = batch.chunk(dist.get_world_size())[dist.get_rank()].long().to(self.args.device)
        return F.cross_entropy(self.model(share[:, :-1]).flatten(0, 1), share[:, 1:].flatten())

    def train_step(self) -> torch.Tensor:
        self.step += 1
        progress = self.step / self.args.steps
        warm_up, decay = min(1, 20 * progress), 0.55 + 0.45 * math.cos(math.pi * progress)
        self.optimizer.param_groups[0]["lr"] = self.args.lr * warm_up * decay
        starts = torch.randint(len(self.windows), (self.args.batch,), generator=self.sampler)
        loss = self.loss(self.windows[starts])
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()

    def train(self, until: int) -> None:
        args, losses, start = self.args, [], time.perf_counter()
        self.model.train()
        while self.step < until:
            losses.append(self.train_step())
            saving = self.step % args.save_every == 0 or self.step == until
            if saving or self.step == 1 or self.step % args.log_every == 0:
                loss = mean_over_ranks(torch.stack(losses).mean())
                speed = len(losses) * args.batch * args.context / (time.perf_counter() - start)
                scale = f"  scale {self.scaler.get_scale():g}" if self.scaler.is_enabled() else ""
                say(
                    f"step {self.step:4}/{args.steps}  loss {loss:.4f}  {speed:7,.0f} tokens/s  "
                    f"{args.device} memory {self.peak_memory() / 2**20:.0f} MiB{scale}"
                )
                if saving:
                    say(f"Saved {self.checkpoints.save(self.state())}")
                losses, start = [], time.perf_counter()

    def peak_memory(self) -> int:
        if self.args.device == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return torch.accelerator.max_memory_allocated()

    @torch.no_grad()
    def evaluate(self) -> float:
        self.model.eval()
        spread = torch.linspace(0, len(self.held_out) - 1, 8 * self.args.batch).long()
        losses = [self.loss(batch) for batch in self.held_out[spread].split(self.args.batch)]
        return mean_over_ranks(torch.stack(losses).mean())

    @torch.no_grad()
    def generate(self, prompt: str) -> str:
        """Every rank holds part of the model, so all of them write the same text."""
        self.model.eval()
        tokens, dice = list(prompt.encode()), torch.Generator().manual_seed(self.args.seed)
        for _ in range(self.args.sample):
            recent = torch.tensor([tokens[-self.args.context :]], device=self.args.device)
            chances = (self.model(recent)[0, -1].cpu() / 0.6).softmax(0)
            tokens.append(int(torch.multinomial(chances, 1, generator=dice)))
        text = bytes(tokens).decode(errors="replace")
        return "".join(each for each in text if each.isprintable() or each == "\n")


def run(args: argparse.Namespace, text: bytes) -> float:
    """One rank's work, in a process group that exists. Returns the held-out loss."""
    mesh = init_device_mesh(args.device, (dist.get_world_size(),))
    trainer = Trainer(args, text, mesh)
    say(
        f"{sum(each.numel() for each in trainer.model.parameters()):,} parameters, "
        f"{len(text):,} bytes of text, {mesh.size()} {args.device} ranks, {args.precision}"
    )
    if trainer.step >= args.steps:
        say(
            f"That run has finished its {trainer.step} steps. Raise --steps to train on, or delete "
            f"{trainer.checkpoints.folder} to start over."
        )
    if trainer.step < args.steps // 2:
        trainer.train(until=args.steps // 2)
        say("Halfway: building a new model and optimizer, as a restarted job would")
        trainer = Trainer(args, text, mesh)
    trainer.train(until=args.steps)
    loss = trainer.evaluate()
    say(f"Held-out loss {loss:.4f} (guessing gives {math.log(256):.4f})")
    say(f"Sample:\n{trainer.generate(text[:80].decode(errors='ignore')[:20])}")
    return loss


def launch(ranks: int) -> None:
    """Runs this script again under torchrun."""
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks)))
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    try:
        torchrun.main([*options, "--", __file__, *sys.argv[1:]])
    except SignalException:
        sys.exit("Stopped. The same command resumes from the last checkpoint.")


def main() -> None:
    try:
        args = parse_arguments(sys.argv[1:])
        text = load_text(args)
        checkpoints = Checkpoints(args, text)
        checkpoints.check()
        if "RANK" not in os.environ:
            os.close(checkpoints.claim())
        elif os.environ["RANK"] == "0":
            checkpoints.claim()  # Not the launcher's, since the ranks outlive one that is killed.
        if args.device == "tenon":
            import torch_tenon  # noqa: F401  (registers the device and its backend)

            torch.get_device_module("tenon").init()
    except (UsageError, OSError, RuntimeError) as error:
        sys.exit(f"{Path(__file__).name}: {error}")
    if "LOCAL_RANK" not in os.environ:
        return launch(args.ranks)

    if args.device == "tenon":
        local_rank = int(os.environ["LOCAL_RANK"])
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
    # Checkpoints survive a kill, so Ctrl-C can end a rank at once, with no traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The sample may hold characters that the locale cannot encode.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    dist.init_process_group("tenon" if args.device == "tenon" else "gloo")
    run(args, text)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
