"""One rank of DeepSpeed jobs, each checked against plain torch on the CPU in float64.

Usage: deepspeed_training.py DEVICE FOLDER JOB... It never imports Tenon, and DEVICE is the kind
that it expects: "tenon", "cuda" for a CUDA script, or "cpu" for stock DeepSpeed.
"""

import functools
import itertools
import os
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import nn

DEVICE, FOLDER, *ASKED = (each for each in sys.argv[1:] if not each.startswith("--local_rank"))
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WORDS, STEPS, MICRO, CLIP = 29, 4, 2, 0.4
ADAMW = {"lr": 0.02, "weight_decay": 0.2, "eps": 1e-5}
BATCHES = torch.randint(WORDS, (STEPS, MICRO, 12, 5), generator=torch.Generator().manual_seed(3))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Model(nn.Module):
    def __init__(self, dropout=0.0, checkpoint=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(5)
        self.checkpoint = checkpoint
        self.embed = nn.Embedding(WORDS, 24)
        self.blocks = nn.ModuleList(
            Residual(nn.Linear(24, 37), nn.Tanh(), nn.Dropout(dropout), nn.Linear(37, 24))
            for _ in range(3)
        )
        # Without a bias the number of parameters is odd, so that ZeRO has to pad its partitions.
        self.head = nn.Linear(24, WORDS, bias=False)

    def forward(self, words):
        x = self.embed(words)
        for block in self.blocks:
            x = self.checkpoint(block, x)
        scores = self.head(x).flatten(0, 1)
        wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
        return nn.functional.cross_entropy(wide, WORDS - 1 - words.flatten())


@functools.cache
def reference(steps=STEPS, clip=CLIP):
    """The losses, and the weights after them."""
    model, losses = Model().double(), []
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for batch in BATCHES[:steps]:
        optimizer.zero_grad()
        loss = model(batch.flatten(0, 1))
        loss.backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), clip) > CLIP
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict()


def start(stage, model=None, config=None, optimizer=None, **zero):
    # Small buckets make many collectives, which overlap the computing.
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, **zero}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 1000}
    config = {
        "train_batch_size": BATCHES[0, :, :, 0].numel(),
        "gradient_accumulation_steps": MICRO,
        "gradient_clipping": CLIP,
        "optimizer": optimizer or {"type": "AdamW", "params": ADAMW},
        "zero_optimization": zero,
        **(config or {}),
    }
    model = model or Model()
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[
        0
    ]
    assert engine.device.type == DEVICE, engine.device
    return engine


def train(engine, batches):
    losses = []
    for batch in batches:
        total = 0
        for words in batch:
            loss = engine(words.chunk(RANKS)[RANK].to(DEVICE))
            assert loss.device.type == DEVICE
            total = total + loss.detach() / (MICRO * RANKS)
            engine.backward(loss)
            engine.step()
        dist.all_reduce(total)
        losses.append(total)
    # Only now, since a wait for the device would hide a race.
    return [loss.item() for loss in losses]


def weights_of(engine):
    read = deepspeed.utils.safe_get_full_fp32_param
    named = engine.module.named_parameters()
    return {
        name: (each if (full := read(each)) is None else full).detach().cpu()
        for name, each in named
    }


def assert_close(got, want, tolerance=1e-5):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, check_dtype=False)


def matches(stage, config=None, tolerance=None, kind="FusedAdam", **zero):
    engine = start(stage, config=config, **zero)
    assert type(engine.basic_optimizer).__name__ == kind
    losses, weights = reference()
    assert_close(train(engine, BATCHES), losses, tolerance or 1e-5)
    if not tolerance:
        assert_close(weights_of(engine), weights, 1e-4)
    return engine


def fp16_skips_overflows(stage, **zero):
    """The scale starts too high. Steps that overflow must change nothing."""
    fp16 = {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}
    engine, losses = start(stage, config={"fp16": fp16}, **zero), []
    while len(losses) < STEPS:
        skipped = engine.skipped_steps
        loss = train(engine, BATCHES[len(losses)][None])
        losses += loss if engine.skipped_steps == skipped else []
        assert engine.skipped_steps < 20
    assert engine.skipped_steps > 0
    assert_close(losses, reference()[0], 2e-3)


def resumes(stage, **zero):
    """DeepSpeed leaves the RNG's state to its client."""
    tag = f"resume{stage}{len(zero)}"
    engine = start(stage, Model(dropout=0.3), **zero)
    train(engine, BATCHES[:2])
    states = [None] * RANKS
    dist.all_gather_object(states, get_accelerator().get_rng_state())
    engine.save_checkpoint(FOLDER, tag, client_state={"rng": states})
    want = train(engine, BATCHES[2:]), weights_of(engine)
    assert abs(want[0][0] - reference()[0][2]) > 1e-3
    engine = start(stage, Model(dropout=0.3), **zero)
    get_accelerator().set_rng_state(engine.load_checkpoint(FOLDER, tag)[1]["rng"][RANK])
    assert_close((train(engine, BATCHES[2:]), weights_of(engine)), want, 0)


def recomputes_dropout(stage, function="checkpoint", **options):
    engine = start(stage, Model(dropout=0.3))
    want = train(engine, BATCHES), weights_of(engine)
    deepspeed.checkpointing.configure(None, **options)
    engine = start(stage, Model(0.3, getattr(deepspeed.checkpointing, function)))
    assert_close((train(engine, BATCHES), weights_of(engine)), want)
    deepspeed.checkpointing.configure(None, **dict.fromkeys(options, False))


def partitions_at_construction(**options):
    with deepspeed.zero.Init(dtype=torch.float32, **options):
        model = Model()
    assert model.head.weight.numel() == 0
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        if RANK == 0:
            model.load_state_dict(Model().state_dict())
    assert_close(train(start(3, model), BATCHES), reference()[0])


def offloads_states():
    engine, losses = start(3), []
    for batch in BATCHES:
        losses += train(engine, batch[None])
        before = get_accelerator().memory_allocated()
        engine.offload_states(pin_memory=True, non_blocking=True)
        assert get_accelerator().memory_allocated() < before
        engine.reload_states(non_blocking=True)
    assert_close(losses, reference()[0])


def pipeline():
    model = Model()
    module = deepspeed.PipelineModule(
        [model.embed, *model.blocks, model.head],
        num_stages=RANKS,
        loss_fn=lambda scores, words: nn.functional.cross_entropy(scores.mT, WORDS - 1 - words),
    )
    # In float32, DeepSpeed's clipping would leave later stages out of the norm.
    engine = start(0, module, {"gradient_clipping": 0})
    losses = [engine.train_batch((words, words) for words in batch).item() for batch in BATCHES]
    assert_close(losses, reference(clip=1e9)[0])


def compiled():
    engine = start(2)
    engine.compile()
    assert_close(train(engine, BATCHES), reference()[0])


def infers():
    loss = deepspeed.init_inference(Model(), dtype=torch.float32)(
        BATCHES[0].flatten(0, 1).to(DEVICE)
    )
    assert loss.device.type == DEVICE
    assert_close(loss.item(), reference()[0][0])


def other_optimizer(name, stage, kind, config=None, **zero):
    """deepspeed_parts.py checks their numbers. This checks that the engine can use them."""
    optimizer = {"type": name, "params": {"lr": 0.05 if name == "Lamb" else 0.01}}
    engine = start(stage, config=config, optimizer=optimizer, **zero)
    assert type(engine.basic_optimizer).__name__ == kind
    losses = train(engine, BATCHES[[0] * 5])
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] - 0.1


HOST = {"device": "cpu", "pin_memory": True}
OFFLOAD = {"offload_optimizer": HOST}
OFFLOAD_ALL = {"offload_optimizer": HOST, "offload_param": HOST}
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 8}}
BF16_THROUGHOUT = {
    "bf16": dict.fromkeys(
        ("enabled", "bf16_master_weights_and_grads", "bf16_optimizer_states"), True
    )
}
EXCHANGED = {
    "zero0_bf16": (0, {"config": BF16}),
    "zero0_fp16": (0, {"config": FP16}),
    "zero1": (1, {}),
    "zero2_bf16": (2, {"config": BF16}),
    "zero2_fp16": (2, {"config": FP16}),
    "zero2_offload": (2, OFFLOAD),
    "zero3": (3, {}),
    "zero3_offload": (3, OFFLOAD_ALL),
}


def saves():
    for tag, (stage, options) in EXCHANGED.items():
        engine = start(stage, **options)
        train(engine, BATCHES[:2])
        engine.save_checkpoint(f"{FOLDER}/{DEVICE}", tag)
        losses = train(engine, BATCHES[2:])
        if RANK == 0:
            torch.save((losses, reference(2)[1]), f"{FOLDER}/{DEVICE}/{tag}.expected")


def continues():
    """From what each other kind of device has saved, as the job that saved it did."""
    sources = sorted(set(os.listdir(FOLDER)) & {"tenon", "cuda", "cpu"} - {DEVICE})
    assert sources
    for source, (tag, (stage, options)) in itertools.product(sources, EXCHANGED.items()):
        engine = start(stage, **options)
        assert engine.load_checkpoint(f"{FOLDER}/{source}", tag)[0]
        losses, _ = torch.load(f"{FOLDER}/{source}/{tag}.expected")
        assert_close(train(engine, BATCHES[2:]), losses, 3e-3 if "config" in options else 1e-5)


def layout(value):
    """A checkpoint without its numbers."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape
    if isinstance(value, dict):
        return {key: layout(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [layout(each) for each in value]
    return type(value).__module__, type(value).__name__


def has_same_layout():
    def read(device):
        top = Path(FOLDER, device)
        paths = top.glob("*/*.pt")
        return {p.relative_to(top): layout(torch.load(p, "cpu", weights_only=False)) for p in paths}

    stock = read("cpu")
    assert len(stock) >= 2 * len(EXCHANGED)
    for saved in map(read, ("tenon", "cuda")):
        for name in stock.keys() | saved.keys():
            assert saved[name] == stock[name], (name, saved[name], stock[name])


job, ON_CPU = functools.partial, {"kind": "DeepSpeedCPUAdam"}
PRECISIONS = {"": (None, None), "_bf16": (BF16, 1e-2), "_fp16": (FP16, 2e-3)}
LAYOUTS = {
    "zero1": (1, {}),
    "zero1_offload": (1, OFFLOAD | ON_CPU),
    "zero2": (2, {"overlap_comm": False}),
    "zero2_overlap": (2, {"overlap_comm": True}),
    "zero2_scattered": (2, {"overlap_comm": True, "contiguous_gradients": False}),
    "zero2_offload": (2, OFFLOAD | ON_CPU | {"overlap_comm": True}),
    "zero2_pageable": (2, {"offload_optimizer": {"device": "cpu", "pin_memory": False}} | ON_CPU),
    "zero3": (3, {}),
    "zero3_serial": (3, {"overlap_comm": False}),
    "zero3_offload": (3, OFFLOAD | ON_CPU | {"sub_group_size": 2000}),
    "zero3_offload_all": (3, OFFLOAD_ALL | ON_CPU),
    "zero3_offload_half": (
        3,
        {"offload_optimizer": HOST | {"ratio": 0.5}, "sub_group_size": 500} | ON_CPU,
    ),
}
JOBS = {
    **{
        layout + precision: job(matches, stage, *PRECISIONS[precision], **zero)
        for layout, (stage, zero) in LAYOUTS.items()
        for precision in PRECISIONS
    },
    "zero0": job(matches, 0),
    "zero2_overflow": job(fp16_skips_overflows, 2),
    "zero3_overflow": job(fp16_skips_overflows, 3, **OFFLOAD),
    "zero2_resume": job(resumes, 2),
    "zero3_resume": job(resumes, 3),
    "zero2_offload_resume": job(resumes, 2, **OFFLOAD),
    "zero3_offload_resume": job(resumes, 3, **OFFLOAD_ALL),
    "zero2_recompute": job(recomputes_dropout, 2),
    "zero3_recompute": job(recomputes_dropout, 3),
    "recompute_non_reentrant": job(recomputes_dropout, 2, "non_reentrant_checkpoint"),
    "recompute_from_host": job(recomputes_dropout, 2, checkpoint_in_cpu=True),
    "init": partitions_at_construction,
    "init_on_device": job(partitions_at_construction, remote_device=DEVICE),
    "offload_states": offloads_states,
    "timers": job(matches, 2, {"wall_clock_breakdown": True}),
    "autocast": job(matches, 3, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, 1e-2),
    "bf16_states": job(matches, 2, BF16_THROUGHOUT, 1e-2, **OFFLOAD, **ON_CPU),
    "inference": infers,
    "lion": job(other_optimizer, "Lion", 2, "FusedLion"),
    "lion_offload": job(other_optimizer, "Lion", 3, "DeepSpeedCPULion", **OFFLOAD),
    "adagrad_offload": job(other_optimizer, "Adagrad", 2, "DeepSpeedCPUAdagrad", **OFFLOAD),
    "lamb": job(other_optimizer, "Lamb", 0, "FusedLamb"),
    "lamb_fp16": job(other_optimizer, "Lamb", 0, "FusedLamb", FP16),
}
# These need a process or a folder of their own.
APART = {each.__name__: each for each in (pipeline, compiled, saves, continues, has_same_layout)}

if __name__ == "__main__":
    assert ("torch_tenon" in sys.modules) == (DEVICE != "cpu")
    assert get_accelerator()._name == DEVICE.replace("cuda", "tenon")
    assert get_accelerator().device_name() == DEVICE
    if DEVICE != "cpu":
        assert get_accelerator().communication_backend_name() == DEVICE.replace("cuda", "nccl")
    if DEVICE == "cpu":
        # Gloo serves, and this would take a minute to compile.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # torch has float16 on any CPU, but DeepSpeed asks for fast instructions.
        get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(dist_backend="nccl" if DEVICE == "cuda" else None)
    for name in JOBS if ASKED == ["all"] else ASKED:
        print(f"started {name}", flush=True)
        (JOBS | APART)[name]()
    print(f"rank {RANK} finished among {os.environ.get('TENON_VISIBLE_DEVICES')}.", flush=True)
