"""The offloaded cache against the CPU's plain one, with the host far ahead of the device."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.ranks import Ranks
from tests.support import assert_matches, once, put, ramp

pytestmark = once

PROMPT = torch.randint(2, 64, (2, 6), generator=torch.Generator().manual_seed(1))
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
MIXED = ["full_attention", "sliding_attention", "full_attention", "sliding_attention"]


@pytest.fixture(scope="module")
def on_sim():
    pool = Ranks(1, "sim3", TENON_STAGING="quiet", TENON_SIM_SLOW_PRIORITY_MS="3")
    yield pool.run
    pool.close()


@contextlib.contextmanager
def slowed(which):
    """Delays all work on the stream that computes, or on any that the cache makes."""
    slow = torch.tenon.Stream(priority=-3)
    torch.tenon.synchronize()
    if which == "current":
        with torch.tenon.stream(slow):
            yield
    else:
        with mock.patch.object(torch.tenon, "Stream", return_value=slow):
            yield
    torch.tenon.synchronize()


def make_model(layers):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    window = {"use_sliding_window": True, "sliding_window": 4}
    kinds = {"num_hidden_layers": len(layers), "layer_types": layers}
    return Qwen3ForCausalLM(Qwen3Config(**SIZES, **HEADS, **window, **kinds)).eval()


def generates(rank, world, layers, kind, search):
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True} | search
    prompt = PROMPT[:1].repeat(1, 2) if "prompt_lookup_num_tokens" in search else PROMPT
    model = make_model(layers)
    want = model.generate(prompt, **options)
    with slowed("side"):
        got = model.tenon().generate(put(prompt), cache_implementation=kind, **options)
    assert_matches(got.sequences, want.sequences)
    assert_matches(torch.stack(got.logits), torch.stack(want.logits), rtol=1e-4, atol=1e-4)
    return [layer.keys.device.type for layer in got.past_key_values.layers]


@pytest.mark.parametrize(
    ("layers", "kind", "search", "places"),
    [
        (MIXED, "offloaded", {}, ["tenon", "cpu", "cpu", "cpu"]),
        (MIXED, "offloaded", {"num_beams": 3}, ["tenon", "cpu", "cpu", "cpu"]),
        (MIXED[::2], "offloaded", {"prompt_lookup_num_tokens": 2}, ["tenon", "cpu"]),
        (MIXED[:1], "offloaded", {}, ["cpu"]),
        (MIXED, "offloaded_static", {}, ["tenon", "tenon", "cpu", "tenon"]),
        (MIXED[::2], "offloaded_static", {"num_beams": 3}, ["tenon", "cpu"]),
    ],
    ids=["greedy", "beams", "prompt lookup", "one layer", "static", "static beams"],
)
def test_it_generates_as_the_cpu(on_sim, layers, kind, search, places):
    assert on_sim(generates, layers, kind, search) == [places]


def fills(rank, world, static, slow):
    """A model's forward pass may wait for the device by itself, so this drives the cache alone."""
    from transformers import DynamicCache, StaticCache

    config = make_model(["full_attention"] * 3).config
    make = (lambda **each: StaticCache(max_cache_len=3, **each)) if static else DynamicCache
    states = ramp(3, 3, 2, 2, 1, 8)

    def fill(cache, states):
        seen, at_rest = [], []
        for step in states:
            for index, new in enumerate(step):
                seen += [each * 1 for each in cache.update(new, -new, index)]
            at_rest.append(cache.layers[-1].values.clone())
            cache.reorder_cache(torch.tensor([1, 0]))
        return seen, at_rest

    want, on_device = fill(make(config=config), states), put(states)
    with slowed(slow):
        got = fill(make(config=config, offloading=True), on_device)
    assert {each.device.type for each in got[1]} == {"cpu"}
    torch.testing.assert_close(got, want, check_device=False, rtol=0, atol=0)


@pytest.mark.parametrize("slow", ["current", "side"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_no_copy_overtakes_another_or_the_host(on_sim, static, slow):
    on_sim(fills, static, slow)


def skips_its_last_layer(rank, world):
    from transformers import DynamicCache

    cache = DynamicCache(config=make_model(["full_attention"] * 3).config, offloading=True)
    new = put(ramp(1, 2, 6, 8))
    with slowed("current"):
        cache.update(new, new, 0)
        cache.update(new, new, 1)
        assert torch.equal(cache.layers[1].values, ramp(1, 2, 6, 8))


def test_the_host_waits_for_a_model_that_leaves_layers_unused(on_sim):
    on_sim(skips_its_last_layer)


def peak_in_layers(rank, world):
    from transformers import DynamicCache

    cache = DynamicCache(config=make_model(["full_attention"] * 24).config, offloading=True)
    prompt = torch.ones(1, 2, 4096, 8, device="tenon")
    with slowed("current"):
        torch.tenon.reset_peak_memory_stats()
        before = torch.tenon.memory_stats()["active_bytes.all.current"]
        for new in (prompt, prompt[:, :, :1]):
            for index in range(24):
                cache.update(new, new, index)
    return (torch.tenon.memory_stats()["active_bytes.all.peak"] - before) / (2 * prompt.nbytes)


def test_the_device_holds_about_two_layers(on_sim):
    assert 2 <= on_sim(peak_in_layers)[0] < 3


@pytest.mark.parametrize("offloading", [False, True])
def test_a_compiled_model_takes_a_cache(offloading):
    from transformers import StaticCache

    model = make_model(MIXED[::2]).requires_grad_(False)
    want = model(PROMPT).logits
    cache = StaticCache(model.config, 6, offloading=offloading)
    compiled = torch.compile(model.tenon(), backend="eager", fullgraph=not offloading)
    got = [compiled(part, past_key_values=cache).logits for part in put(PROMPT).split(3, 1)]
    assert_matches(torch.cat(got, 1), want, rtol=1e-4, atol=1e-4)


def test_layers_on_two_devices_keep_their_own():
    from transformers import DynamicCache

    cache, new = DynamicCache(offloading=True), ramp(1, 2, 1, 8)
    for step in (1, 2, 3):
        for index in range(4):
            mine = (new + index).to(f"tenon:{index // 2}")
            keys, _ = cache.update(mine, mine, index)
            assert keys.device == mine.device
            assert_matches(keys, (new + index).repeat(1, 1, step, 1))
