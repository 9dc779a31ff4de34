"""The Trainer on the device, against the Trainer in one CPU process."""

import pytest
import torch

from tests.hugging_face.models import forget_state, train
from tests.support import once

pytestmark = once

STRATEGIES = {
    "ddp": ({"ddp_find_unused_parameters": False}, "DistributedDataParallel"),
    "fsdp2": ({"fsdp": True}, "FSDPGPT2LMHeadModel"),
    "fsdp1": ({"fsdp": True, "fsdp_config": {"version": 1}}, "FullyShardedDataParallel"),
}
PRECISIONS = {
    "fp32": ({}, torch.float32, 1e-5),
    "bf16": ({"bf16": True}, torch.bfloat16, 2e-2),
    "fp16": ({"fp16": True}, torch.float16, 5e-3),
}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    result = train(tmp_path_factory.mktemp("cpu"), {"use_cpu": True})
    forget_state()
    assert result["device"] == "cpu"
    assert result["losses"][-1] < result["losses"][0] - 0.3
    return result


def assert_trained_alike(got, want, precision):
    _, dtype, tolerance = PRECISIONS[precision]
    assert (got["dtype"], got["scaled"]) == (dtype, precision == "fp16")
    # FSDP saves a tied weight under both of its names.
    got["weights"].pop("lm_head.weight", None)
    for key in ("losses", "norms", "held_out", "weights"):
        torch.testing.assert_close(got[key], want[key], atol=tolerance, rtol=tolerance)


def assert_same_ending(resumed, whole):
    assert resumed["losses"] == whole["losses"]
    torch.testing.assert_close(resumed["weights"], whole["weights"], atol=0, rtol=0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_one_rank_matches_the_cpu_and_resumes_with_its_dropout(on_cpu, tmp_path, precision):
    options = PRECISIONS[precision][0]
    result = train(tmp_path / "plain", options)
    assert result["device"] == "tenon:0"
    assert_trained_alike(result, on_cpu, precision)
    whole = train(tmp_path / "whole", options, 0.3)
    resumed = train(tmp_path / "resumed", options, 0.3, tmp_path / "whole/checkpoint-2")
    assert_same_ending(resumed, whole)


def test_a_checkpoint_without_the_devices_state_resumes_with_a_warning(tmp_path):
    whole = train(tmp_path / "whole", {}, 0.3)
    (tmp_path / "whole/checkpoint-2/tenon_rng_state_0.pt").unlink()
    with pytest.warns(RuntimeWarning, match="no tenon RNG state for rank 0"):
        resumed = train(tmp_path / "resumed", {}, 0.3, tmp_path / "whole/checkpoint-2")
    assert resumed["losses"][2] != whole["losses"][2]


def cases():
    quick = {
        "host": {("fsdp2", "fp32"), ("ddp", "bf16"), ("fsdp1", "fp16")},
        "sim3": {("fsdp2", "fp16"), ("ddp", "fp32")},
    }
    for driver in ("host", "sim3", "sim1"):
        for strategy in STRATEGIES:
            for precision in PRECISIONS:
                marks = () if (strategy, precision) in quick.get(driver, ()) else pytest.mark.sweep
                yield pytest.param(driver, strategy, precision, marks=marks)


@pytest.mark.parametrize(("driver", "strategy", "precision"), list(cases()))
def test_two_ranks_match_one_cpu_process_and_resume_with_their_dropout(
    on_two_ranks, on_cpu, tmp_path, driver, strategy, precision
):
    options = STRATEGIES[strategy][0] | PRECISIONS[precision][0]
    for rank, result in enumerate(on_two_ranks(driver, train, tmp_path / "plain", options)):
        assert (result["device"], result["wrapper"]) == (f"tenon:{rank}", STRATEGIES[strategy][1])
        assert_trained_alike(result, on_cpu, precision)
    whole, _ = on_two_ranks(driver, train, tmp_path / "whole", options, 0.3)
    checkpoint = tmp_path / "whole/checkpoint-2"
    resumed, _ = on_two_ranks(driver, train, tmp_path / "resumed", options, 0.3, checkpoint)
    assert_same_ending(resumed, whole)


@pytest.mark.parametrize(
    "config",
    [
        {},
        pytest.param(
            {"state_dict_type": "SHARDED_STATE_DICT", "activation_checkpointing": True},
            marks=pytest.mark.sweep,
        ),
        pytest.param({"cpu_offload": True}, marks=pytest.mark.sweep),
    ],
    ids=["default", "sharded checkpoint", "offload"],
)
def test_fsdp_resumes_to_the_loss_of_one_cpu_process(on_two_ranks, on_cpu, tmp_path, config):
    options = {"fsdp": True, "fsdp_config": config}
    whole, _ = on_two_ranks("host", train, tmp_path / "whole", options)
    checkpoint = tmp_path / "whole/checkpoint-2"
    resumed, _ = on_two_ranks("host", train, tmp_path / "resumed", options, 0.0, checkpoint)
    assert resumed["losses"] == whole["losses"] == pytest.approx(on_cpu["losses"], abs=1e-5)
