"""Whole training steps run on the driver's kernels alone, and match the CPU."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples import train_fsdp
from tests import ranks
from tests.ops.compare import PORTABLE, needs_kernels, only_on_the_driver
from tests.support import ON_CUDA

pytestmark = needs_kernels

VOCABULARY, WIDTH, LENGTH = 32, 16, 8


class Decoder(nn.Module):
    """One Llama-style block, with tied embeddings."""

    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(3))
        self.mix, self.widen = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, input_ids, labels, attention_mask=None):
        x = self.embedding(input_ids)
        heads = self.mix(self.norms[0](x)).unflatten(-1, (3, 2, -1)).movedim((2, 3), (0, 2))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, dropout_p=self.dropout)
        x = x + F.dropout(mixed.transpose(1, 2).flatten(2), self.dropout)
        gate, up = self.widen(self.norms[1](x)).chunk(2, -1)
        logits = F.linear(self.norms[2](x + F.silu(gate) * up), self.embedding.weight)
        return (F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),)


def llama(dropout):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_dropout=dropout,
        use_cache=dropout > 0,
    )
    return transformers.LlamaForCausalLM(config)


def gpt2(dropout):
    import transformers

    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": VOCABULARY, "n_embd": WIDTH, "n_positions": LENGTH}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=2, n_head=2, **sizes, **rates)
    )


# A large epsilon keeps Adam from magnifying the rounding in gradients that should be zero.
adam = functools.partial(torch.optim.Adam, lr=1e-2, eps=1e-4, weight_decay=0.1)
adamw = functools.partial(torch.optim.AdamW, lr=1e-2, eps=1e-4)
OPTIMIZERS = {
    "plain": functools.partial(adamw, foreach=False),
    "foreach": functools.partial(adamw, foreach=True),
    "fused": functools.partial(adamw, fused=True),
    "fused adam": functools.partial(adam, fused=True, amsgrad=True),
    "fused sgd": functools.partial(
        torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, fused=True
    ),
}
MODELS = [Decoder, llama, gpt2]


def train(model, device, optimizer="fused", autocast=None, first_scale=2.0**8):
    """The losses, scales and weights of three steps, of which one has padding."""
    model = copy.deepcopy(model).to(device)
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    scaler = torch.amp.GradScaler(device, init_scale=first_scale, growth_interval=2)
    batches = torch.randint(VOCABULARY, (3, 2, LENGTH), generator=torch.Generator().manual_seed(1))
    padded = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [5]])).long().to(device)
    losses, scales = [], []
    for tokens, mask in zip(batches.to(device), [None, padded, None], strict=True):
        with torch.autocast(device, dtype=autocast, enabled=autocast is not None):
            loss = model(input_ids=tokens, labels=tokens, attention_mask=mask)[0]
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
        scales.append(scaler.get_scale())
    return losses, scales, [weight.detach().cpu() for weight in model.parameters()]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("make", MODELS)
def test_float32_steps_match_the_cpu(make, optimizer):
    model = make(dropout=0.0)
    with only_on_the_driver():
        got = train(model, "tenon", optimizer)
    torch.testing.assert_close(got, train(model, "cpu", optimizer), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("make", MODELS)
def test_autocast_steps_stay_near_the_cpus_float32(make, dtype):
    model = make(dropout=0.0)
    with only_on_the_driver():
        got = train(model, "tenon", autocast=dtype)
    torch.testing.assert_close(got[:2], train(model, "cpu")[:2], rtol=2e-2, atol=0)


@pytest.mark.parametrize("optimizer", ["foreach", "fused"])
def test_a_step_that_overflows_is_skipped(optimizer):
    model = Decoder(dropout=0.0)
    with only_on_the_driver():
        _, scales, weights = train(model, "tenon", optimizer, torch.float16, first_scale=2.0**40)
    assert scales == [2.0**39, 2.0**38, 2.0**37]
    torch.testing.assert_close(weights, list(model.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("make", MODELS)
def test_steps_with_dropout_follow_the_seed(make):
    model = make(dropout=0.25)

    def losses(seed):
        torch.manual_seed(seed)
        return train(model, "tenon")[0]

    with only_on_the_driver():
        assert losses(1) == losses(1) != losses(2)


def test_the_copies_of_fsdp_match_the_cpu():
    def copy_in_and_out(device):
        grads = [torch.arange(n * 3.0).view(n, 3).to(device, torch.bfloat16) for n in (4, 3, 1)]
        packed = torch.empty(2, 15, device=device)
        torch._chunk_cat(grads, dim=0, num_chunks=2, out=packed)
        parts = [torch.empty(2, n, device=device) for n in (6, 6, 3)]
        torch.split_with_sizes_copy(packed, [6, 6, 3], dim=1, out=parts)
        gathered = torch.empty(15, dtype=torch.bfloat16, device=device)
        torch._foreach_copy_(gathered.split([6, 6, 3]), [part[1] for part in parts])
        return [tensor.cpu() for tensor in (packed, *parts, gathered)]

    with only_on_the_driver():
        torch.testing.assert_close(copy_in_and_out("tenon"), copy_in_and_out("cpu"))


def run_the_demo(rank, world, *options):
    tiny = ["--width=32", "--layers=1", "--context=8", "--batch=4", "--steps=4", "--sample=2"]
    args = train_fsdp.parse_arguments([*tiny, *options])
    with only_on_the_driver():
        return train_fsdp.run(args, train_fsdp.load_text(args))


def test_the_demo_trains_with_fsdp_on_two_ranks(tmp_path):
    driver = None if ON_CUDA else "opencl" if PORTABLE else "sim3"

    def loss(*options):
        folder = f"--checkpoint-dir={tmp_path}"
        return ranks.run(run_the_demo, folder, *options, world=2, driver=driver)[0]

    want = loss("--device=cpu")
    assert loss() == pytest.approx(want, rel=1e-5)
    for precision in ("bf16", "fp16"):
        assert loss(f"--precision={precision}", "--dropout=0.1") == pytest.approx(want, rel=0.05)
