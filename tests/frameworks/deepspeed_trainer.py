"""One rank of Hugging Face's Trainer, with a DeepSpeed configuration or on the CPU without one.

Usage: deepspeed_trainer.py DEVICE FOLDER JOB... A job is a stage, then any of ",bf16", ",fp16",
",offload" and ",resume". The job "reference" makes the model, and must have run before the others.
"""

import sys

import torch
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

DEVICE, FOLDER, *ASKED = (each for each in sys.argv[1:] if not each.startswith("--local_rank"))
ROWS = torch.randint(8, (32, 10), generator=torch.Generator().manual_seed(2))


def train(name, batch, *, dropout=0.0, resume=None, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    settings = TrainingArguments(
        f"{FOLDER}/{name}",
        max_steps=4,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        adam_epsilon=1e-4,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_steps=2,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    # Once there are such settings, stage 3 makes the model inside zero.Init.
    model = LlamaForCausalLM.from_pretrained(f"{FOLDER}/model", attention_dropout=dropout)
    stage = options.get("deepspeed", {}).get("zero_optimization", {}).get("stage")
    assert (model.lm_head.weight.numel() == 0) == (stage == 3)
    seen = set()
    model.lm_head.register_forward_hook(
        lambda *call: seen.add((call[2].device.type, call[2].dtype))
    )
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": r, "labels": r} for r in ROWS])
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    dtype = torch.bfloat16 if settings.bf16 else torch.float16 if settings.fp16 else torch.float32
    assert seen == {(DEVICE, dtype)}, seen
    assert (type(trainer.model_wrapped).__name__ == "DeepSpeedEngine") == (stage is not None)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, load_file(f"{FOLDER}/{name}/model.safetensors")


def make_reference():
    set_seed(1)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
    model.save_pretrained(f"{FOLDER}/model")
    losses, weights = train("reference", 4, use_cpu=True)
    assert losses[-1] < losses[0] - 0.2
    torch.save((losses, weights), f"{FOLDER}/reference.pt")


def run(job):
    stage, *flags = job.split(",")
    zero = {"stage": int(stage), "stage3_gather_16bit_weights_on_model_save": True}
    zero |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero |= {"stage3_param_persistence_threshold": 0}
    if "offload" in flags:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    config = {
        **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
        **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto", "initial_scale_power": 8},
        "optimizer": {
            "type": "AdamW",
            "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
        },
        "zero_optimization": zero,
    }
    options = {"deepspeed": config, "bf16": "bf16" in flags, "fp16": "fp16" in flags}
    want = torch.load(f"{FOLDER}/reference.pt")
    if "resume" in flags:
        whole = train(job, 2, dropout=0.5, **options)
        assert whole[0] != want[0]
        resumed = train(f"{job}2", 2, dropout=0.5, resume=f"{FOLDER}/{job}/checkpoint-2", **options)
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
        return
    tolerance = 2e-2 if options["bf16"] else 5e-3 if options["fp16"] else 2e-5
    got = train(job, 2, **options)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, check_dtype=False)


if __name__ == "__main__":
    for job in ASKED:
        print(f"started {job}", flush=True)
        make_reference() if job == "reference" else run(job)
    print("finished", flush=True)
