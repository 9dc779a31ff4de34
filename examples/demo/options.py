"""The command line."""

import argparse
import os
from pathlib import Path
from typing import NoReturn

import torch

from demo.model import HEAD_SIZE

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DESCRIPTION = """
Trains a small Llama-style language model with FSDP2, and ends with a sample of its text. Run it
with `python`, which starts the ranks for you, or under `torchrun`. Halfway through it throws its
state away and resumes from the checkpoint, as a restarted job would.
"""


class UsageError(Exception):
    """A mistake that one line can explain."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (--help lists the options)")


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = Parser(description=DESCRIPTION, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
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
