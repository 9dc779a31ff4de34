"""Compiled training steps on a driver with a compiler, beside eager ones."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F

from tests.ops.compare import needs_compiler, only_on_the_driver
from tests.support import ON_CUDA, assert_matches, put
from torch_tenon import _C

pytestmark = needs_compiler

sweep = pytest.mark.sweep


def launches():
    return _C.ops.portable_counts()["launches"]


def language_model(name, kind, layers, **options):
    import transformers

    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256}
    config = getattr(transformers, f"{name}Config")(
        **sizes, num_hidden_layers=layers, num_attention_heads=4, use_cache=False, **options
    )
    model = getattr(transformers, f"{name}For{kind}")(config)
    ids = torch.randint(3, 512, (2, 64))
    ids[1, 50:] = 0
    return model, lambda model, ids: model(ids, (ids > 0).long(), labels=ids).loss, ids


def llama(layers=4):
    return language_model("Llama", "CausalLM", layers)


def short_llama():
    return llama(1)


def bert():
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return language_model("Bert", "MaskedLM", 4, **rates)


def resnet():
    import transformers

    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10
    )

    def loss_of(model, images):
        return F.cross_entropy(model(images).logits, torch.arange(4, device=images.device))

    return transformers.ResNetForImageClassification(config), loss_of, torch.randn(4, 3, 64, 64)


def train(model, loss_of, batch, wrap):
    """Three losses, and the launches of the last step."""
    model, batch = copy.deepcopy(model).to("tenon"), put(batch)
    # A large epsilon keeps Adam from magnifying the rounding in gradients that should be zero.
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-4)
    loss_of, update, losses = wrap(loss_of), wrap(optimizer.step), []
    for _ in range(3):
        before = launches()
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        update()
        losses.append(loss.item())
    return losses, launches() - before


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "make", [short_llama, *(pytest.param(make, marks=sweep) for make in (llama, bert, resnet))]
)
def test_a_step_has_eagers_losses_in_half_the_launches(make, record_property):
    job = make()
    with only_on_the_driver():
        want, eager = train(*job, lambda function: function)
        got, compiled = train(*job, torch.compile)
    record_property("launches", f"{compiled} of {eager}")
    assert got == pytest.approx(want, rel=1e-4)
    in_groups = ON_CUDA or os.environ.get("TENON_OPENCL_GROUP_SIZE", "1") != "1"
    if make is bert and in_groups and compiled > eager / 2:
        pytest.xfail("a known miss: reductions that have barriers cannot share launches")
    assert compiled <= eager / 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        *(
            pytest.param(name, options, marks=sweep)
            for name, options in (
                ("AdamW", {"amsgrad": True}),
                ("Adam", {"foreach": False}),
                ("Adam", {"fused": True}),
                ("Adagrad", {}),
                ("NAdam", {}),
                ("RMSprop", {"centered": True}),
            )
        ),
    ],
)
def test_a_compiled_optimizer_follows_its_schedule_as_float64_does(name, options):
    def run(device, dtype, wrap):
        weights = [each.to(device, dtype, copy=True).requires_grad_() for each in start]
        optimizer = getattr(torch.optim, name)(weights, torch.tensor(0.05), **options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        update = wrap(optimizer.step)
        for _ in range(4):
            for weight in weights:
                weight.grad = weight.detach().cos() + 2
            before = launches()
            update()
            schedule.step()
        return weights, launches() - before

    start = [torch.randn(size, 3) for size in (*range(1, 24), 20_000)] + [torch.randn(5, 7).T]
    got, count = run("tenon", torch.float32, torch.compile)
    for ours, theirs in zip(got, run("cpu", torch.float64, lambda step: step)[0], strict=True):
        assert_matches(ours, theirs.float())
    assert count <= len(start) / 4
