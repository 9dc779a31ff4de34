"""PYTORCH_ALLOC_CONF."""

import json
import re

import pytest
import torch

from tests.support import once, run_python

pytestmark = once

# torch reads the variable once in a process. The children are forked when torch is in.
EACH = """
    import json, os, warnings, torch

    MIB = 1 << 20

    def block(size):
        return torch.empty(int(size * MIB), dtype=torch.uint8, device="tenon")

    def mib(name):
        return torch.tenon.memory_stats()[f"{name}_bytes.all.current"] / MIB

    def pinned(size):
        held = torch.empty(int(size * MIB), dtype=torch.uint8).pin_memory()
        during = torch_tenon._C.device.pinned_bytes()["current"] / MIB
        del held
        return during, torch_tenon._C.device.pinned_bytes()["current"] / MIB

    for settings, expression in json.loads(os.environ["CASES"]):
        if os.fork() != 0:
            assert os.wait()[1] == 0
            continue
        os.environ.update(settings)
        import torch_tenon

        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                value = eval(expression)
            except RuntimeError as error:
                value = str(error)
        print(json.dumps([value, [str(each.message) for each in caught]]), flush=True)
        os._exit(0)
"""


def outcomes(*cases):
    """For each setting and expression, the value or the error's text, and the warnings."""
    cases = [(s if isinstance(s, dict) else {"PYTORCH_ALLOC_CONF": s}, code) for s, code in cases]
    done = run_python(EACH, CASES=json.dumps(cases))
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_each_key_has_its_effect():
    reuse = "block(100) is None or [block({}), mib('allocated'), mib('reserved')][1:]"
    total = torch.tenon.mem_get_info()[1] / 2**20
    expected = {
        ("", reuse.format(30)): [30, 100],
        ("max_split_size_mb:64", reuse.format(30)): [30, 130],
        ("max_split_size_mb:64", reuse.format(90)): [100, 100],
        ("max_split_size_mb:64", reuse.format(70)): [70, 170],
        ("max_split_size_mb:64,max_non_split_rounding_mb:40", reuse.format(70)): [100, 100],
        ("max_split_size_mb:64", "torch.tenon.memory_stats()['max_split_size']"): 64 << 20,
        ("", reuse.format(110)): [110, 210],
        (f"garbage_collection_threshold:{150 / total:.9f}", reuse.format(110)): [110, 110],
        ("roundup_power2_divisions:4", "[block(33), mib('allocated')][1]"): 40,
        (
            "roundup_power2_divisions:[32:2,>:8]",
            "[block(33), block(129), mib('allocated')][2]",
        ): 192,
        ("large_segment_size_mb:64", "[block(2), mib('reserved')][1]"): 64,
        ("per_process_memory_fraction:0.25", "torch.tenon.get_per_process_memory_fraction()"): 0.25,
    }
    assert outcomes(*expected) == [[value, []] for value in expected.values()]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch may lack the pinned keys")
def test_the_pinned_keys():
    expected = {
        ("", "pinned(17)"): [18, 18],
        ("pinned_max_round_threshold_mb:16", "pinned(17)"): [17, 17],
        ("pinned_max_cached_size_mb:16", "pinned(17)"): [17, 0],
        ("pinned_max_cached_size_mb:16", "pinned(15)"): [15, 15],
    }
    assert outcomes(*expected) == [[value, []] for value in expected.values()]


def test_the_variable_may_be_set_after_the_import_or_under_cudas_name():
    use = "[block(2), mib('reserved')][1]"
    late = f"os.environ.update(PYTORCH_ALLOC_CONF='large_segment_size_mb:64') or {use}"
    cuda = {"PYTORCH_CUDA_ALLOC_CONF": "large_segment_size_mb:32"}
    both = {**cuda, "PYTORCH_ALLOC_CONF": "large_segment_size_mb:64"}
    *plain, (value, [warning]) = outcomes(({}, late), (cuda, use), (both, use))
    assert (plain, value) == ([[64, []], [32, []]], 32)
    assert "PYTORCH_ALLOC_CONF has no effect, since torch reads PYTORCH_CUDA_ALLOC_CONF" in warning


def test_a_value_that_replaces_the_one_read_at_import_gets_a_warning():
    late = "os.environ.update(PYTORCH_ALLOC_CONF='large_segment_size_mb:64') or len(block(1))"
    [(_, [warning])] = outcomes(("large_segment_size_mb:32", late))
    assert "has no effect, since torch had taken 'large_segment_size_mb:32' before" in warning


def test_one_warning_names_the_keys_that_have_no_effect():
    keys, named = "expandable_segments:True,max_split_size_mb:64,backend:native", ""
    if not torch.version.cuda:  # That build refuses a key that it does not know.
        keys, named = f"{keys},misspelt:[1:2,3:4]", ", misspelt"
    use = "len([block(1), block(1).to('tenon:1'), pinned(1)])"
    [(value, [warning])] = outcomes((keys, use))
    assert value == 3
    assert warning.startswith(
        "These keys of PYTORCH_ALLOC_CONF have no effect on the tenon device: "
        f"backend, expandable_segments{named}."
    )


def test_a_malformed_value_leaves_the_device_unavailable_and_is_named():
    no_list = "(a list of KEY:VALUE|Unrecognized key)"  # A torch for CUDA says the second first.
    expected = {
        "max_split_size_mb": "a list of KEY:VALUE",
        "max_split_size_mb=128": no_list,
        "max_split_size_mb:lots": "a list of KEY:VALUE",
        "max_split_size_mb:128;expandable_segments:True": no_list,
        "roundup_power2_divisions:[32:2": "a list of KEY:VALUE",
        "max_split_size_mb:1": "too small",
        "expandable_segments:yes": "'True' or 'False'",
        "per_process_memory_fraction:2": "between 0 and 1",
    }
    got = outcomes(*((text, "torch.tenon.is_available() or block(1)") for text in expected))
    for (text, fault), (message, _) in zip(expected.items(), got, strict=True):
        start = f"The tenon device is not available: PYTORCH_ALLOC_CONF='{text}' is malformed: "
        assert re.fullmatch(f"{re.escape(start)}.*{fault}.*", message)
    [(late, _)] = outcomes(({}, "os.environ.update(PYTORCH_ALLOC_CONF='x') or block(1)"))
    assert late.startswith("PYTORCH_ALLOC_CONF='x' is malformed")
