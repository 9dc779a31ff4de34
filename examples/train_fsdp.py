"""Trains a small Llama-style language model with FSDP2, and ends with a sample of its text.

Run it with `python`, which starts the ranks for you, or under `torchrun`. Halfway through it throws
its state away and resumes from the checkpoint, as a restarted job would.
"""

import argparse
import fcntl
import hashlib
import json
import math
import os
import resource
import shutil
import signal
import sys
import time
import unicodedata
from pathlib import Path
from typing import Any, NoReturn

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

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HEAD_SIZE = 32
HELD_OUT = 10  # The last tenth of the text is never trained on.


class UsageError(Exception):
    """A mistake that one line can explain."""


# ---- The model. Its tokens are the bytes of UTF-8.


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-b, a], dim=-1) * sin


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-5)
        self.gate = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(width, 3 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE))
        q, k, v = (each.transpose(1, 2) for each in qkv.unbind(2))
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(heads.transpose(1, 2).flatten(2)))
        h = self.mlp_norm(x)
        x = x + self.dropout(self.down(F.silu(self.gate(h)) * self.up(h)))
        return x


class Llama(nn.Module):
    cos: torch.Tensor
    sin: torch.Tensor

    def __init__(self, width: int, layers: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.head = nn.Linear(width, 256, bias=False)
        frequencies = 10_000 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.outer(torch.arange(context), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The float32 logits [batch, length, 256] of the token after each of [batch, length]."""
        x = self.embedding(tokens)
        cos, sin = (table[: tokens.shape[1]].to(x.dtype) for table in (self.cos, self.sin))
        for block in self.blocks:
            x = block(x, cos, sin)
        logits: torch.Tensor = self.head(self.norm(x))
        return logits.float()


# ---- The text.


def python_manual() -> str:
    """The prose of Python's help topics. Many repeat a paragraph, which would flatter the loss."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n"))
    prose = (each for each in paragraphs if each.endswith(".") and ">>>" not in each)
    return "\n".join(dict.fromkeys(prose))


def read_text(path: Path, encoding: str | None = None) -> str:
    """The same text whatever the file's byte order mark, Unicode encoding and line endings."""
    if not path.is_file():
        raise UsageError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    data = path.read_bytes()
    encoding = encoding or json.detect_encoding(data)
    fix = "Save it as UTF-8, or name its encoding, as in --encoding cp1252"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not {encoding} text (at byte {error.start}). {fix}") from None
    except LookupError:
        raise UsageError(f"--encoding: there is no text encoding {encoding!r}") from None
    if "\0" in text:
        raise UsageError(f"{path} is not {encoding} text (it has NUL characters). {fix}")
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").strip()
    if not text:
        raise UsageError(f"{path} is empty")
    return unicodedata.normalize("NFC", text)


def load_text(args: argparse.Namespace) -> bytes:
    text = (read_text(args.text, args.encoding) if args.text else python_manual()).encode()
    needed = HELD_OUT * (args.context + 1)
    if len(text) < needed:
        raise UsageError(
            f"{args.text or 'the built-in text'} is too short: it has {len(text)} bytes, and "
            f"--context {args.context} needs {needed}"
        )
    return text


# ---- Checkpoints.


class Checkpoints:
    """A folder of `step-N` folders. Each gets its name only once it is whole."""

    def __init__(self, args: argparse.Namespace, text: bytes) -> None:
        self.folder: Path = args.checkpoint_dir / f"{args.device}-{args.precision}"
        self.identity = {
            "model": f"--width {args.width} --layers {args.layers} --context {args.context}",
            "text": f"{len(text)} bytes, SHA-256 {hashlib.sha256(text).hexdigest()[:16]}",
        }

    def all(self) -> list[Path]:
        """Oldest first."""
        whole = [path for path in self.folder.glob("step-*") if path.name[5:].isdecimal()]
        return sorted(whole, key=lambda path: int(path.name[5:]))

    def check(self) -> None:
        """Finds out before training whether this run can resume from the folder and save in it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        fix = "Choose another --checkpoint-dir"
        if not os.access(self.folder, os.W_OK):
            raise UsageError(f"cannot write to {self.folder}. {fix}")
        for path in self.all()[-1:]:
            try:
                saved = json.loads((path / "run.json").read_text())
                intact = all((path / name).stat().st_size == n for name, n in saved["files"])
            except (OSError, ValueError, KeyError):
                intact = False
            if not intact:
                raise UsageError(f"{path} is damaged, or is not this script's. {fix}, or delete it")
            for key, ours in self.identity.items():
                if saved[key] != ours:
                    raise UsageError(
                        f"{path} is for another {key} ({saved[key]}; this run has {ours}). "
                        f"{fix}, or delete it"
                    )

    def claim(self) -> int:
        """Keeps other runs out until the descriptor closes: two would mix their shards."""
        lock = os.open(self.folder / ".lock", os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another run is using {self.folder}. Stop it, or choose another --checkpoint-dir"
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        return lock

    def save(self, state: dict[str, Any]) -> Path:
        partial, path = self.folder / "partial", self.folder / f"step-{state['step']}"
        if dist.get_rank() == 0:
            shutil.rmtree(partial, ignore_errors=True)
        dist.barrier()
        dcp.save(state, checkpoint_id=partial)
        if dist.get_rank() == 0:
            files = [(file.name, file.stat().st_size) for file in partial.iterdir()]
            with (partial / "run.json").open("w") as file:
                print(json.dumps({**self.identity, "files": files}), file=file, flush=True)
                os.fsync(file.fileno())
            partial.rename(path)
            for older in self.all()[:-1]:
                shutil.rmtree(older)
        dist.barrier()
        return path


# ---- Training.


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


# ---- The command line.


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (--help lists the options)")


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="train on this file, not on Python's manual")
    add("--encoding", metavar="NAME", help="the file's encoding, if it is not Unicode")
    add("--precision", choices=DTYPES, default="fp32", help="fp16 adds loss scaling")
    add("--device", choices=["tenon", "cpu"], default="tenon", help="cpu is stock torch with Gloo")
    add("--checkpoint-dir", type=Path, default="checkpoints", metavar="DIR", help="for resuming")
    numbers = [  # The option, its default, its least value and its meaning.
        ("--steps", 400, 1, "optimizer steps in all"),
        ("--ranks", 2, 1, "processes to start, when not under torchrun"),
        ("--batch", 16, 1, "sequences a step, over all ranks"),
        ("--context", 128, 1, "bytes in a sequence"),
        ("--width", 128, 1, f"the model's width, a multiple of {HEAD_SIZE}"),
        ("--layers", 4, 1, "the model's depth"),
        ("--lr", 5e-3, 0, "the highest learning rate"),
        ("--dropout", 0.0, 0, "the chance of dropping an activation"),
        ("--seed", 0, 0, "of the weights, the batches and the sample"),
        ("--log-every", 25, 1, "steps between progress lines"),
        ("--save-every", 200, 1, "steps between checkpoints"),
        ("--sample", 240, 0, "bytes to generate at the end"),
    ]
    for option, default, _, meaning in numbers:
        add(option, type=type(default), default=default, metavar="N", help=meaning)
    args = parser.parse_args(argv)
    args.ranks = int(os.environ.get("WORLD_SIZE", args.ranks))
    for option, _, least, _ in numbers:
        value, limit = getattr(args, option[2:].replace("-", "_")), 2**32
        limit = 1 if option == "--dropout" else limit
        if not least <= value < limit:
            parser.error(f"{option} must be at least {least} and below {limit}, not {value}")
    if args.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}, not {args.width}")
    if args.batch % args.ranks:
        parser.error(f"--batch {args.batch} cannot be shared equally among {args.ranks} ranks")
    return args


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
    dist.init_process_group("tenon" if args.device == "tenon" else "gloo")
    run(args, text)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
