"""A tiny GPT-2, and runs of the Trainer with it."""

import os
from pathlib import Path
from unittest import mock

import torch

TEXT = "A tenon is cut on the end of a rail, and fits the mortise in the post.\n" * 40


def tiny_model(dropout=0.0, **sizes):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(1)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2, **sizes}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))


def save_pretrained(folder):
    """A model and a tokenizer, in the form of the Hub's."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<end>", *sorted(set(TEXT.split()))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    model = tiny_model(0.1, vocab_size=len(words), n_positions=128, initializer_range=0.3)
    model.save_pretrained(folder)


def forget_state():
    """Accelerate keeps its choice of device and precision for the life of the process."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def as_rank(rank, world, body, *args):
    """With the variables by which Accelerate knows torchrun."""
    with mock.patch.dict(os.environ, LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(world)):
        forget_state()
        return body(*args)


def train(folder, options, dropout=0.0, resume=None):
    """Four steps of eight sequences, however many ranks share them, with a checkpoint halfway."""
    from safetensors.torch import load_file
    from transformers import Trainer, TrainingArguments

    world = torch.distributed.get_world_size() if "LOCAL_RANK" in os.environ else 1
    settings = TrainingArguments(
        str(folder),
        max_steps=4,
        learning_rate=0.01,
        # Some gradients are zero but for rounding, which the default would blow up.
        adam_epsilon=1e-4,
        per_device_train_batch_size=8 // world,
        logging_steps=1,
        save_steps=2,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    rows = torch.randint(8, (48, 12), generator=torch.Generator().manual_seed(2))
    data = [{"input_ids": row, "labels": row} for row in rows]
    model, seen = tiny_model(dropout), set()
    model.transformer.h[0].mlp.c_fc.register_forward_hook(
        lambda module, inputs, output: seen.add((str(output.device), output.dtype))
    )
    trainer = Trainer(model, settings, train_dataset=data)
    if scaler := trainer.accelerator.scaler:
        # FSDP2 gives a float16 loss, whose gradient would overflow at the default scale.
        scaler.load_state_dict(scaler.state_dict() | {"scale": 1024.0})
    trainer.train(resume_from_checkpoint=resume and str(resume))
    log = [entry for entry in trainer.state.log_history if "loss" in entry]
    held_out = trainer.evaluate(data[:16])["eval_loss"]
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    ((device, dtype),) = seen
    saved = Path(folder, "model.safetensors")
    return {
        "losses": [entry["loss"] for entry in log],
        "norms": [entry["grad_norm"] for entry in log],
        "held_out": held_out,
        "weights": load_file(saved) if saved.exists() else None,
        "device": device,
        "dtype": dtype,
        "wrapper": type(trainer.model_wrapped).__name__,
        "scaled": scaler is not None and scaler.get_scale() == 1024,
    }
