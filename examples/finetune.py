"""Fine-tunes a pretrained language model on a text file with the Transformers Trainer.

Run it with `python` for one rank, or under `torchrun` for DDP, or FSDP with --fsdp. The only line
that is about Tenon is its import.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)
from transformers.trainer_utils import get_last_checkpoint

import torch_tenon  # noqa: F401

HELD_OUT = 10  # The last tenth of the text is never trained on.


class UsageError(Exception):
    """A mistake that one line can explain."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file")
    add("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    add("--output", type=Path, default=Path("finetuned"), help="for the model and checkpoints")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output")
    add("--fsdp", action="store_true", help="shard the model over the ranks")
    add("--precision", choices=["fp32", "bf16", "fp16"], default="fp32", help="of the products")
    add("--steps", type=positive, default=100, help="optimizer steps")
    add("--save-every", type=positive, default=50, help="steps between checkpoints")
    add("--batch", type=positive, default=4, help="sequences for each rank and step")
    add("--context", type=positive, default=128, help="tokens in a sequence")
    add("--lr", type=float, default=5e-5, help="the first step's learning rate")
    return parser.parse_args(arguments)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path} as UTF-8 text: {error}") from None


def find_checkpoint(args: argparse.Namespace) -> str | None:
    if args.output.exists() and not args.output.is_dir():
        raise UsageError(f"--output {args.output} is not a folder")
    last: str | None = get_last_checkpoint(args.output) if args.output.is_dir() else None
    if args.resume and last is None:
        raise UsageError(f"there is no checkpoint in {args.output} to resume from")
    if not args.resume and (last or (args.output / "config.json").exists()):
        raise UsageError(f"{args.output} holds another run. Pass --resume, or another --output.")
    return last


def load(args: argparse.Namespace) -> tuple[Any, Any]:
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load the model {args.model}: {error}") from None
    longest = getattr(model.config, "max_position_embeddings", args.context)
    if not 2 <= args.context <= longest:
        raise UsageError(f"--context must be between 2 and {longest} for {args.model}")
    return tokenizer, model


def split(tokens: list[int], context: int) -> tuple[list[Any], list[Any]]:
    """Sequences to train on, and to evaluate with."""
    if len(tokens) < 2 * context:
        raise UsageError(
            f"the text has {len(tokens)} tokens, and needs twice --context ({context})"
        )
    rows = torch.tensor(tokens).unfold(0, context, context)
    sequences = [{"input_ids": row, "labels": row} for row in rows]
    held_out = max(1, len(sequences) // HELD_OUT)
    return sequences[:-held_out], sequences[-held_out:]


def run(args: argparse.Namespace) -> tuple[float, float]:
    """The held-out loss of the pretrained model, and of the fine-tuned one."""
    text, checkpoint = read_text(args.text), find_checkpoint(args)
    settings = TrainingArguments(
        str(args.output),
        max_steps=args.steps,
        learning_rate=args.lr,
        per_device_train_batch_size=args.batch,
        per_device_eval_batch_size=args.batch,
        bf16=args.precision == "bf16",
        fp16=args.precision == "fp16",
        fsdp=args.fsdp or None,
        ddp_find_unused_parameters=False,
        eval_on_start=True,
        logging_steps=10,
        save_steps=args.save_every,
        save_total_limit=2,
        prediction_loss_only=True,
        report_to="none",
    )
    if args.fsdp and settings.world_size == 1:
        raise UsageError("--fsdp needs several ranks. Start this with torchrun.")
    tokenizer, model = load(args)
    train, held_out = split(tokenizer(text, verbose=False)["input_ids"], args.context)

    trainer = Trainer(
        model, settings, default_data_collator, train, held_out, processing_class=tokenizer
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.evaluate()
    before, *_, after = (
        log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log
    )
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(
            f"Held-out perplexity on {settings.device}: {math.exp(before):.1f} before, "
            f"{math.exp(after):.1f} after. The model is in {args.output}."
        )
    return before, after


if __name__ == "__main__":
    try:
        run(parse_arguments(sys.argv[1:]))
    except UsageError as mistake:
        sys.exit(f"finetune.py: {mistake}")
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
