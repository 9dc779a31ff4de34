"""Models that need more than the table's kernels stay on a device that has only a compiler."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.ops.compare import PORTABLE, only_on_the_driver

pytestmark = pytest.mark.skipif(
    not PORTABLE, reason="needs a driver that compiles; test_other_drivers.py runs it on OpenCL"
)

VOCABULARY = 64
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tokens():
    return torch.randint(3, VOCABULARY, (2, 12))


def language_model(name, **options):
    import transformers

    config = getattr(transformers, f"{name}Config")(**SIZES, **options)
    kind = "MaskedLM" if name == "Bert" else "CausalLM"
    return getattr(transformers, f"{name}For{kind}")(config)


def token_loss(model, ids):
    mask = torch.arange(12, device=ids.device) < ids.new_tensor([[12], [9]])
    return model(ids, mask.long(), labels=ids).loss


def bert():
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return language_model("Bert", **rates), token_loss, tokens()


def mixture_of_experts():
    # With so many experts, some get no token.
    options = {"num_key_value_heads": 1, "num_local_experts": 32, "output_router_logits": True}
    return (
        language_model("Mixtral", **options, experts_implementation="eager"),
        token_loss,
        tokens(),
    )


def segmenter():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, 2, 1, groups=8),
        nn.GroupNorm(2, 8),
        nn.Hardswish(),
        nn.ConvTranspose2d(8, 4, 4, 2, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    )
    return model, lambda model, x: F.cross_entropy(model(x), x.argmax(1)), torch.randn(4, 3, 16, 16)


def recurrent():
    return nn.LSTM(8, 8, 2), lambda model, x: F.mse_loss(model(x)[0], x), torch.randn(5, 2, 8)


def train(model, loss_of, batch, device, dtype):
    model = copy.deepcopy(model).to(device, dtype)
    batch = batch.to(device, dtype if batch.is_floating_point() else None)
    # A large epsilon keeps Adam from magnifying the rounding in gradients that should be zero.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    return losses, [value.cpu().double() for value in model.state_dict().values()]


@pytest.mark.parametrize("make", [bert, mixture_of_experts, segmenter, recurrent])
def test_training_matches_float64(make):
    job = make()
    with only_on_the_driver():
        got = train(*job, "tenon", torch.float32)
    torch.testing.assert_close(got, train(*job, "cpu", torch.float64), rtol=1e-4, atol=1e-5)


def test_generation_stays_on_the_device():
    model, prompt = language_model("Llama").eval(), tokens()
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": 0}
    want = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    model, prompt = model.to("tenon"), prompt.to("tenon")
    options["attention_mask"] = torch.ones_like(prompt)
    with only_on_the_driver():
        assert torch.equal(model.generate(prompt, **options).cpu(), want)
        # So small a nucleus holds only the likeliest token.
        sampled = model.generate(prompt, **options, do_sample=True, top_k=5, top_p=1e-3)
        assert torch.equal(sampled.cpu(), want)
