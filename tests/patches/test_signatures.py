"""A replacement takes every call that its original takes."""

import inspect

import pytest
import torch

from tests.docs import ROOT
from tests.frameworks.packages import settings_for
from tests.patches.signatures import fault_in, faults, signatures_of
from tests.support import once, run_python


def test_every_replacement_takes_its_originals_arguments():
    found = faults("torch", "multiprocessing", "accelerate", "transformers", "safetensors")
    assert {"cuda_amp: torch:is_autocast_enabled", "cuda_module: torch.cuda:Event"} < found.keys()
    assert {name: fault for name, fault in found.items() if fault} == {}


@once
@pytest.mark.sweep
@pytest.mark.parametrize("framework", ["deepspeed", "lightning", "torchtitan"])
def test_so_do_those_of_the_frameworks(framework):
    code = f"""
        import sys
        sys.path.append({str(ROOT)!r})
        from tests.patches.signatures import faults

        found = faults({framework!r})
        assert found and not any(found.values()), [each for each in found.items() if each[1]]
    """
    run_python(code, **settings_for(framework))


@pytest.mark.parametrize(
    ("replacement", "fault"),
    [
        (lambda a, b=0, *, c=0: None, None),
        (lambda *args, **kwargs: None, None),
        (lambda *args: None, "unexpected keyword argument 'c'"),
        (lambda a, b, *, c=0: None, "missing a required argument: 'b'"),
        (lambda a, other=0, *, c=0: None, "unexpected keyword argument 'b'"),
        (lambda b, a=0, *, c=0: None, "takes a for b"),
    ],
)
def test_the_check_can_fail(replacement, fault):
    found = fault_in(replacement, inspect.signature(lambda a, b=1, *, c=2: None))
    assert found is None if fault is None else fault in found


def test_it_knows_the_keywords_of_builtins():
    overloads = signatures_of(torch._C.is_autocast_enabled)
    assert any(fault_in(lambda *args: None, each) for each in overloads)
