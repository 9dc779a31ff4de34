"""The table's rows for the helpers of PyTorch's distributed tests.

The helpers hear that there are CUDA and NCCL, and so choose the device and its backend. These rows
keep them from skipping, falling back to the CPU, or waiting for ever.
"""

import contextlib
import functools
import re
import sys
import threading
import unittest
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torch_tenon import _device, patches
from torch_tenon._name import DEVICE
from torch_tenon.patches._substitutes import Overlay

from . import _ranks
from ._change import HELPERS, Change, constant

_Function = Callable[..., Any]

_COMMON = f"{HELPERS}.common_distributed"
_FSDP = f"{HELPERS}.common_fsdp"
_DTENSOR = f"{HELPERS}.distributed._tensor.common_dtensor"
_USE = "The test's process cannot see whether its ranks used the device."
_STOCK_OPERATORS = {
    "allgather_into_tensor_coalesced_": "_allgather_base_",
    "reduce_scatter_tensor_coalesced_": "_reduce_scatter_base_",
}


def _skipping_early(stock: _Function) -> _Function:
    def skip_if_lt_x_gpu(x: int, **options: Any) -> _Function:
        skip = unittest.skipIf(_device.device_count() < x, f"It needs {x} devices.")
        return lambda test: skip(test if isinstance(test, type) else stock(x, **options)(test))

    return skip_if_lt_x_gpu


def _with_stock_collectives(stock: _Function) -> _Function:
    @contextlib.contextmanager
    def intercept(*args: Any, **kwargs: Any) -> Iterator[None]:
        with patches.disabled("fsdp_copies"), stock(*args, **kwargs):
            yield

    return intercept


def _counted_as_stock(stock: _Function) -> _Function:
    def as_batch(call: Callable[[], Any]) -> Any:
        modes: list[Any] = _get_current_dispatch_mode_stack()
        tallies = [
            (m.comm_counts, Counter(m.comm_counts)) for m in modes if hasattr(m, "comm_counts")
        ]
        work = stock(call)
        for counts, before in tallies:
            for op, calls in (Counter(counts) - before).items():
                counts[op] -= calls
                counts[getattr(torch.ops.c10d, _STOCK_OPERATORS[op.__name__])] += calls
                if not counts[op]:
                    del counts[op]
        return work

    return as_batch


def _taking_either_name(stock: _Function) -> _Function:
    def assertRaisesRegex(self: Any, kind: Any, regex: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(regex, str):
            regex = re.sub(r"\bcuda\b", f"(?:cuda|{DEVICE})", regex)
        return stock(self, kind, regex, *args, **kwargs)

    return assertRaisesRegex


def _renamed(module: str, name: str) -> Callable[[Any], Any]:
    return lambda stock: getattr(sys.modules[module], name)


CHANGES = (
    Change(f"{_COMMON}:MultiProcessTestCase.run_test", _ranks.running_once, _USE),
    Change(
        f"{_COMMON}:MultiProcessTestCase._join_processes",
        _ranks.joining,
        f"{_USE} A rank may also outlive SIGTERM, or crash unnoticed.",
    ),
    Change(f"{_COMMON}:MultiProcContinuousTest._worker_loop", _ranks.serving, _USE),
    Change(f"{_COMMON}:MultiProcContinuousTest._run_test_given_id", _ranks.running_many, _USE),
    Change(
        f"{_COMMON}:MultiProcContinuousTest._worker_run_main_wait",
        _ranks.waiting,
        f"{_USE} After a failure, the rest of the class would be skipped. It gets new ranks.",
    ),
    Change(
        f"{_COMMON}:threading",
        lambda stock: Overlay(stock, Thread=functools.partial(threading.Thread, daemon=True)),
        "A rank that is a thread, and hangs, would keep the process from ending.",
    ),
    Change(
        f"{HELPERS}.distributed.multi_threaded_pg:Collective",
        _ranks.in_stream_order,
        "Before torch 2.16, the collectives of threads ignore the streams of all ranks but one.",
    ),
    *(
        Change(
            f"{_COMMON}:{name}.assertRaisesRegex",
            _taking_either_name,
            "torch's messages give the device's own name, and the rest of the test would not run.",
        )
        for name in ("MultiProcessTestCase", "MultiProcContinuousTest", "MultiThreadedTestCase")
    ),
    Change(
        f"{_COMMON}:skip_if_lt_x_gpu",
        _skipping_early,
        "Before torch 2.16, it starts the ranks only to skip, and hides a class from pytest.",
    ),
    Change(
        f"{_COMMON}:requires_nccl_version",
        constant(lambda version, msg: lambda test: test),
        "The backend has no version of NCCL, and takes the dtypes and reductions that tests mean.",
    ),
    Change(
        f"{_COMMON}:sm_is_or_higher_than",
        constant(lambda device, major, minor: (major, minor) <= (8, 0)),
        "Tests of bfloat16 would be skipped.",
    ),
    Change(
        f"{_COMMON}:PLATFORM_SUPPORTS_SYMM_MEM",
        constant(False),
        "Symmetric memory is CUDA's own.",
    ),
    *(
        Change(
            target,
            constant(lambda: unittest.skip("It needs CUDA's access to the memory of peers.")),
            "It asks CUDA itself, which would fail the import of the whole file.",
            optional=True,
        )
        for target in (
            f"{_COMMON}:requires_multicast_support",
            f"{HELPERS}.common_utils:requires_cuda_p2p_access",
        )
    ),
    *(
        Change(
            f"{_DTENSOR}:{name}.setUp",
            _ranks.on_the_device_only,
            "With more ranks than devices, it chooses the CPU and Gloo.",
        )
        for name in ("DTensorTestBase", "DTensorContinuousTestBase")
    ),
    *(
        Change(
            f"{_FSDP}:{name}",
            _with_stock_collectives,
            "FSDP's batches would bypass the function with which the test checks or delays a call.",
        )
        for name in ("patch_all_gather", "patch_reduce_scatter")
    ),
    Change(
        "torch_tenon._C:distributed.as_batch",
        _counted_as_stock,
        "CommDebugMode would count FSDP's batches under other names than the test looks for.",
    ),
    *(
        Change(target, constant(value), "Inductor compiles for the device without Triton.")
        for target, value in (
            (f"{_FSDP}:has_triton", lambda: True),
            (f"{HELPERS}.inductor_utils:HAS_GPU", True),
        )
    ),
    *(
        Change(f"{module}:{old}", _renamed(module, new), "Older tests import this name.", adds=True)
        for module, old, new in (
            (_FSDP, "test_compiled_fsdp", "compiled_fsdp_test"),
            (f"{HELPERS}.inductor_utils", "HAS_CUDA", "HAS_GPU"),
        )
    ),
)
